"""Records which of a row's columns hold what."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RowShape:
    name: str  # tokenized, text, chat, pair, alpaca, or whole: two answers that each begin with their prompt
    parts: dict[str, str]  # the column for each. A prompt or a completion that a template writes has none
    contexts: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)  # where each has a column: those, by the options' labels
    templated: list[str] = field(default_factory=list)
    spares: dict[str, list[str]] = field(default_factory=dict)  # further columns for a part, should its own be empty
    questions: list[str] = field(default_factory=list)  # beside the prompt's. They may only repeat it

    @property
    def columns(self) -> set[str]:
        return {*self.parts.values(), *self.contexts, *self.options.values(), *self.templated, *self.questions}
