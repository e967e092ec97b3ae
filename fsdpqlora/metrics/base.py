"""Defines a metric, and what it scores."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import regex  # type: ignore[import-untyped]

from fsdpqlora.data.images.image import Image
from fsdpqlora.data.readers.rows import SourceRow

Score = float | None  # None where the metric does not apply
Scores = dict[str, list[Score]]  # by name, with a score for each sample


@dataclass(frozen=True)
class Sample:
    """Holds a prompt and, once the model has been asked, its answer."""

    prompt: str  # as the model sees it
    expected: str | None
    row: SourceRow | None = None  # only read if a metric `needs_rows`
    answer: str = ""
    reasoning: str = ""
    stopped: bool = False
    tokens: list[int] | None = None  # with the end token. None for a server's answer
    written: str = ""  # the tokens' text, with any markup but the end token
    images: tuple[Image, ...] = ()  # of the prompt


@dataclass
class Notes:
    """Collects what a user's function logs beside its scores."""

    step: int = 0  # of the weights that answered
    max_steps: int = 0
    group_size: int = 1  # this many consecutive samples answer one prompt, and a function always gets them together
    values: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)


class Metric(ABC):
    name: str
    needs_rows = False
    fingerprint = ""  # after `prepare`, it differs between two metrics of one name whose scores cannot be compared

    @abstractmethod
    def score(self, samples: Sequence[Sample], notes: Notes) -> list[Score]:
        """Returns a score for each sample. Higher is better."""

    def prepare(self, samples: Sequence[Sample]) -> str | None:
        """Sees all prompts before any is answered. Returns why it could score none of them, or else None."""
        return None


class Comparison(Metric):
    """Compares each answer with the expected one, and gives a share from 0 to 1."""

    needs = ""  # what an expected answer must be, for messages

    def __init__(self, match: regex.Pattern[str] | None = None) -> None:
        self._match = match

    @abstractmethod
    def compare(self, answer: str, expected: str, prompt: str) -> float: ...

    def applies_to(self, expected: str) -> bool:
        return True

    def expected_of(self, sample: Sample) -> str | None:
        """Returns the text to compare with, or None if the sample gets no score."""
        expected = None if sample.expected is None else part_of(sample.expected, self._match)
        return expected if expected is not None and self.applies_to(expected) else None

    def answer_of(self, sample: Sample) -> str | None:
        return part_of(sample.answer, self._match)

    def prepare(self, samples: Sequence[Sample]) -> str | None:
        if any(self.expected_of(sample) is not None for sample in samples):
            return None
        has_answers = any(sample.expected is not None for sample in samples)
        return f"no expected answer {self.needs}" if has_answers and self.needs else "no row has an expected answer"

    def score(self, samples: Sequence[Sample], notes: Notes) -> list[Score]:
        return list(map(self._score, samples))

    def _score(self, sample: Sample) -> Score:
        if (expected := self.expected_of(sample)) is None:
            return None
        answer = self.answer_of(sample)
        return self.compare("" if answer is None else answer, expected, sample.prompt)


def part_of(text: str, match: regex.Pattern[str] | None) -> str | None:
    """Returns the text to compare: all of it, or the pattern's last match (its first group, if it has one)."""
    text = unicodedata.normalize("NFC", text)  # an accent is the same whether it is composed or combining
    if not match:
        return text.strip()
    if not (matches := list(match.finditer(text))):
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()


def code_in(text: str) -> list[str]:
    """Returns the contents of the text's Markdown code blocks, the last first. That one may be cut off."""
    blocks = regex.findall(r"```(?:[\w+-]*[ \t\r]*\n|(?i:json|sql)\s)?(.*?)(?:```|$)", text, regex.S)
    return [block.strip() for block in reversed(blocks)]
