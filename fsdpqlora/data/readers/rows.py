"""Defines a row, its limits, and the errors that a bad row raises."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

MAX_CHARACTERS = 2**25
MAX_BYTES = 4 * MAX_CHARACTERS  # UTF-8 needs at most 4 bytes for a character
MAX_DEPTH = 100
MAX_MESSAGES = 2000

# Matches the normalized names of columns and message fields that are metadata, and do not affect any answer.
BOOKKEEPING = re.compile(
    r"""(.*_)?(u?u?ids?|idx|index|identifier|number|hash|urls?|links?|path|file(name)?|source|date|time|timestamp|at
    |created|updated|year|language|lang|model|version|metadata|meta|count|length|len|tokens|score|rank|signature|name)
    |unnamed.*|\#|no|n|key|prefix|title|author|licen[cs]e|split|subset|dataset|origin|domain|dump|page|chunk|turn|type
    |status|usage|finish_reason|stop_reason|annotations|cache_control|logprobs|eot|ipython|temperature|top_p|seed
    |system_fingerprint|token_counter|country|state|hashed_ip|header|redacted|toxic|""",
    re.VERBOSE,
)

Row = dict[str, Any]
RowIterator = Iterator[tuple[str, Any]]  # (location such as "a.csv, line 3", the row or a `BadRow`)
IsHeader = Callable[[list[str]], bool]


class SourceRow(NamedTuple):
    """Holds the dataset's row that a prompt comes from."""

    place: str  # such as `test.csv, line 3`
    columns: Row
    messages: list[Row]  # those before the answer
    is_chat: bool  # whether the row itself holds messages


@dataclass(frozen=True)
class ReadOptions:
    """Holds a reader's settings, and its callbacks for warnings, progress and skipped rows."""

    is_header: IsHeader
    encoding: str | None = None
    warn: Callable[[str], None] = lambda warning: None
    advance: Callable[[int], None] = lambda amount: None  # in the units of the source's size
    count_skipped: Callable[[str, int], None] = lambda reason, rows: None
    column_names: Sequence[str] = ()  # for a table that has no header


class BadRow(Exception):
    """Says what is wrong with a row. The caller adds the file and line, and counts skipped rows by `reason`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class BadColumn(BadRow):
    """Says that a whole column is misread, so that leaving the row out would not help."""

    def __init__(self, message: str) -> None:
        super().__init__("misread column", message)


def or_bad_row(parse: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return parse(*arguments)
    except BadRow as problem:
        return problem


def too_long() -> BadRow:
    return BadRow("too large", f"the row has over {MAX_CHARACTERS:,} characters, which is the limit. Split it.")


def too_deep() -> BadRow:
    return BadRow("too deep", f"the row is nested over {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


class UnsavedFormula(str):
    """Marks, as an empty string, a formula with no saved value. Its row is bad only if its column is used."""


def unsaved_formula() -> BadRow:
    message = "a formula has no saved value, because the program that wrote it does not calculate."
    return BadRow("formula without a value", f"{message} Open the workbook in Excel and save it once.")


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


@lru_cache(maxsize=4096)
def plain_name(column: Any) -> str:
    """Normalizes a name: `System Prompt`, `system-prompt` and `systemPrompt` are all `system_prompt`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])", "_", str(column).strip()).lower()
