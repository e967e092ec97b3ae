"""Counts what became of a source's rows, and tells the user."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from fsdpqlora.config.objectives import trains_on_prompts
from fsdpqlora.data.images.image import Image
from fsdpqlora.data.readers.rows import Row
from fsdpqlora.errors import counted, short_list
from fsdpqlora.system.logging import log

MODES_COUNTED = 256  # a limit, because every row may have different template kwargs
ROLES_COUNTED = 1024  # a limit, because every row may have different columns
UNUSED = "not used"
NOT_ASKED = "not in the prompt"  # under a reward, whose function may still read the column


@dataclass
class DataStats:
    """Holds only JSON values, because it is stored beside the cached tokens."""

    rows: int = 0  # kept examples. Each sequence of a chat, each pair and each window of a long text counts as one
    tokens: int = 0
    target_tokens: int = 0
    longest: int = 0  # the longest document, with all its sequences
    longest_sequence: int = 0
    most_sequences: int = 1  # in any one document
    shared_tokens: int = 0  # prefix tokens that the previous sequence also has, which are computed once
    objective: str | None = None  # the explicit objective, or the one that the data implies
    labels: dict[str, int] = field(default_factory=Counter)  # the counts of KTO's good and bad answers
    truncated: int = 0
    lost_targets: int = 0
    cut_rows: int = 0  # source rows that lose any target token
    lost_beyond: dict[str, int] = field(default_factory=Counter)  # the targets that longer contexts would lose
    formats: dict[str, int] = field(default_factory=Counter)
    skipped: dict[str, int] = field(default_factory=Counter)  # by reason
    first_bad_row: str | None = None
    lengths: dict[str, int] = field(default_factory=Counter)  # uncut lengths, rounded up to a power of two
    roles: dict[str, int] = field(default_factory=Counter)  # the rows in which a column had a role, by "role: column"
    added_tokens: dict[str, int] = field(default_factory=Counter)  # the rows that have each, by "format id"
    turns: int = 0  # trained chat turns
    modes: dict[str, int] = field(default_factory=Counter)  # the turns that had each of the template's kwargs
    images: int = 0  # each counts once in every document that has it
    image_tokens: int = 0
    most_image_tokens: int = 0
    shrunk_images: int = 0
    image_sizes: dict[str, int] = field(default_factory=Counter)  # by the longer side, rounded up to a power of two
    image_files: dict[str, int] = field(default_factory=Counter)  # the `stamp_of` each file that a row named
    notes: dict[str, int] = field(default_factory=Counter)  # how often each note applied
    warnings: dict[str, int] = field(default_factory=Counter)

    @classmethod
    def total(cls, all_stats: list["DataStats"]) -> "DataStats":
        total: dict[str, Any] = {}
        for name in (each.name for each in fields(cls)):
            values = [getattr(stats, name) for stats in all_stats]
            if isinstance(values[0], dict):
                total[name] = sum(map(Counter, values), Counter())
            elif isinstance(values[0], int):
                total[name] = max(values) if name.startswith(("longest", "most")) else sum(values)
            else:
                total[name] = next(filter(None, values), None)
        return cls(**total)

    @property
    def format(self) -> str:
        return "+".join(sorted(self.formats))

    @property
    def usual_mode(self) -> Row:
        """Returns the template's kwargs that at least half of the trained turns had."""
        return dict(json.loads(mode) for mode, turns in self.modes.items() if 2 * turns >= self.turns)

    @property
    def unused_columns(self) -> list[str]:
        return sorted(column for column, role in self.roles_by_column().items() if role == UNUSED)

    def roles_by_column(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for role, _, column in (key.partition(": ") for key in self.roles):
            if column not in found or (
                role not in (UNUSED, NOT_ASKED) and found[column] in (UNUSED, NOT_ASKED, "filter")
            ):
                found[column] = role
        return found

    def columns_with(self, role: str) -> list[str]:
        return [key.partition(": ")[2] for key in self.roles if key.startswith(f"{role}: ")]

    def lost_share(self, longer_context: int | None = None) -> float:
        lost = self.lost_beyond.get(str(longer_context), 0) if longer_context else self.lost_targets
        return lost / max(1, self.target_tokens + self.lost_targets)

    def added_ids(self, format: str) -> set[int]:
        """Returns the tokenizer's added tokens that occur in examples of this format."""
        return {int(key.split()[1]) for key in self.added_tokens if key.split()[0] == format}

    def note(self, note: str) -> None:
        self.notes[note] += 1

    def warn(self, warning: str) -> None:
        self.warnings[warning] += 1

    def count_skipped(self, reason: str, count: int) -> None:
        if count:
            self.skipped[reason] += count

    def count_roles(self, roles: dict[str, str]) -> None:
        for key in (f"{role}: {column}" for column, role in roles.items()):
            if key in self.roles or len(self.roles) < ROLES_COUNTED:
                self.roles[key] += 1

    def count_tokens(self, format: str, added: Iterable[int]) -> None:
        for token in added:
            self.added_tokens[f"{format} {token}"] += 1

    def count_images(self, images: Iterable[Image]) -> None:
        for image in images:
            self.images += 1
            self.image_tokens += image.expansion.tokens
            self.most_image_tokens = max(self.most_image_tokens, image.expansion.tokens)
            self.shrunk_images += image.expansion.shrinks
            self.image_sizes[str(2 ** (max(image.size) - 1).bit_length())] += 1

    def count_modes(self, modes: list[Row]) -> None:
        self.turns += len(modes)
        for mode in (json.dumps(item, default=str) for kwargs in modes for item in kwargs.items()):
            if mode in self.modes or len(self.modes) < MODES_COUNTED:
                self.modes[mode] += 1

    def count_length(self, length: int, target_places: np.ndarray, context_length: int) -> None:
        if length:
            self.lengths[str(2 ** (length - 1).bit_length())] += 1
        if length > context_length:
            self.lost_targets += int(np.count_nonzero(target_places >= context_length))
        while length > (context_length := 2 * context_length):
            self.lost_beyond[str(context_length)] += int(np.count_nonzero(target_places >= context_length))

    def report(self, name: str, context_length: int, with_roles: bool = False) -> None:
        tokens = counted(self.tokens, "token")
        if not trains_on_prompts(self.objective or "sft"):
            tokens += f", {counted(self.target_tokens, 'target')}"
        parts = [f"{name}: {counted(self.rows, 'row')} ({self.format}), {tokens}"]
        if self.images:
            parts.append(f"{counted(self.images, 'image')} of up to {self.most_image_tokens:,} tokens")
        if self.truncated:
            parts.append(f"{self.truncated:,} cut to {context_length} tokens")
        parts += [f"{count:,} left out ({reason})" for reason, count in self.skipped.items()]
        for role in (UNUSED, NOT_ASKED):
            if columns := sorted(column for column, own in self.roles_by_column().items() if own == role):
                parts.append(f"columns {role}: {short_list(columns, 8)}")
        log.info("; ".join(parts))
        if with_roles and len(roles := self.roles_by_column()) > 1:
            log.info(_table(roles))
        if self.shrunk_images:
            log.info(
                f"The model sees {self.shrunk_images:,} of these images scaled down, by its processor or by "
                "--max_image_tokens. Pixel coordinates in the text are not scaled with them"
            )
        for note in self.notes:
            log.info(note)
        for warning in self.warnings:
            log.warning(warning)
        if self.first_bad_row:
            log.warning(f"Bad rows are skipped. The first is at {self.first_bad_row}")
        if self.cut_rows:
            share = f"{self.lost_share():.0%}" if self.lost_share() >= 0.01 else "under 1%"
            log.warning(
                f"The end of {counted(self.cut_rows, 'row')} of {name} is lost, where the model would learn to stop: "
                f"a --context_length of {context_length} cuts off {share} of the targets."
            )


def _table(roles: dict[str, str]) -> str:
    """Lists the columns of each role, and the unused ones last."""
    order = sorted(dict.fromkeys(roles.values()), key=lambda role: role in (UNUSED, NOT_ASKED))
    width = max(map(len, order))
    lines = (f"  {role:<{width}}  {short_list([c for c in roles if roles[c] == role], 12)}" for role in order)
    return "\n".join([f"  {'Role':<{width}}  Column", *lines])
