"""The counts of what became of a source's rows, and what the user should be told of them."""

from collections import Counter
from dataclasses import dataclass, field

from ..console import log
from ..errors import some

LOST_TARGETS_WARNING = 0.05


@dataclass
class Summary:
    """Plain JSON, as it is kept beside the cached tokens."""

    rows: int = 0  # that are kept. Each window of a long text is one
    tokens: int = 0
    target_tokens: int = 0
    longest: int = 0
    truncated: int = 0
    lost_targets: int = 0
    formats: dict[str, int] = field(default_factory=Counter)
    skipped: dict[str, int] = field(default_factory=Counter)  # by reason
    first_bad_row: str | None = None
    lengths: dict[str, int] = field(default_factory=Counter)  # before cutting, by the power of two that holds them
    unused_columns: list[str] = field(default_factory=list)
    notes: dict[str, int] = field(default_factory=Counter)  # each with how often it applied
    warnings: dict[str, int] = field(default_factory=Counter)

    @property
    def format(self) -> str:
        return "+".join(sorted(self.formats))

    def note(self, note: str) -> None:
        self.notes[note] += 1

    def report(self, name: str, context_length: int) -> None:
        log.info(
            f"{name}: {self.rows:,} rows ({self.format}), {self.tokens:,} tokens, {self.target_tokens:,} targets"
            + f"; {self.truncated:,} cut to {context_length} tokens" * bool(self.truncated)
            + "".join(f"; {count:,} left out ({reason})" for reason, count in self.skipped.items())
            + f"; columns not used: {some(self.unused_columns, 8)}" * bool(self.unused_columns)
        )
        for note in self.notes:
            log.info(note)
        self.warn(name, context_length)

    def warn(self, name: str, context_length: int) -> None:
        for warning in self.warnings:
            log.warning(warning)
        if self.first_bad_row:
            log.warning(f"Bad rows are skipped. The first is at {self.first_bad_row}")
        if (lost := self.lost_targets / max(1, self.target_tokens + self.lost_targets)) > LOST_TARGETS_WARNING:
            log.warning(f"A --context_length of {context_length} cuts off {lost:.0%} of the targets in {name}.")
