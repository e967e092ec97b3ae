"""Records which of a row's columns hold what."""

from dataclasses import dataclass, field
from functools import cached_property

ROLES = {
    "messages": "chat",
    "completion": "answer",
    "verdict": "label",
    "system": "system prompt",
    "kwargs": "template variables",
    "labels": "tokens",
}


@dataclass(frozen=True)
class RowShape:
    name: str  # tokenized, text, chat, pair, alpaca or whole (two answers that each begin with the prompt)
    parts: dict[str, str]  # the column of each part, except a prompt or a completion that a template writes
    contexts: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)  # label -> column, if each option has its own column
    templated: list[str] = field(default_factory=list)
    spares: dict[str, list[str]] = field(default_factory=dict)  # the columns to try if a part's column is empty
    questions: list[str] = field(default_factory=list)  # other prompt-like columns, which may just repeat the prompt
    images: list[str] = field(default_factory=list)  # columns and nested fields
    follows_trl: bool = False  # whether the row is read as in TRL, which ignores all other columns

    @cached_property
    def roles(self) -> dict[str, str]:
        """Returns the role of each column that has one, in the words that the user is shown."""
        words = ROLES | ({"completion": "chosen"} if "rejected" in self.parts else {})
        words |= {"completion": "candidate", "rejected": "candidate"} if "winner" in self.parts else {}
        parts = [*((part, column) for part in self.spares for column in self.spares[part]), *self.parts.items()]
        return (
            dict.fromkeys(self.templated, "in a template")
            | dict.fromkeys(self.images, "image")
            | dict.fromkeys(self.contexts, "context")
            | dict.fromkeys(self.questions, "input")
            | dict.fromkeys(self.options.values(), "options")
            | {column: words.get(part, "tokens" if part.endswith(("ids", "mask")) else part) for part, column in parts}
        )
