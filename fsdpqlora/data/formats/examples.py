"""Defines what a row is parsed into."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.document import Side

Answer = TypeVar("Answer")
NO_ANSWER = "zqnoanswer"  # a placeholder for the answer that the parser requires. It is never rendered or tokenized


@dataclass(frozen=True)
class Pair:
    format: str
    prompt: str
    completion: str
    is_ended: bool = False  # whether the completion already has its end token
    is_common_start: bool = False  # whether the prompt is the common prefix of a chosen and a rejected text


@dataclass(frozen=True)
class PlainText:
    """Holds a text in which every token is a target. A long text is split into windows instead of truncated."""

    text: str | Iterator[str]
    is_ended: bool = False


@dataclass(frozen=True)
class Tokens:
    format: str
    input_ids: Sequence[int]
    labels: Sequence[int]  # unshifted, IGNORED where there is no target


@dataclass(frozen=True)
class SkippedRow:
    """Stands for a row that is valid, and has nothing to train."""

    reason: str


@dataclass(frozen=True)
class Preference(Generic[Answer]):
    """Holds the two answers of a preference pair, or one labelled answer. Each answer includes its prompt."""

    answers: dict[Side, Answer]  # the chosen one first


Supervised = Pair | PlainText | Chat | Tokens | SkippedRow
Example = Supervised | Preference[Supervised]
