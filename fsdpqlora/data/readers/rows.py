"""What a row may be, and how its cells are read as text or as JSON."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from ..errors import first_line

IGNORED = -100
MAX_CHARACTERS, MAX_DEPTH, MAX_MESSAGES = 2**25, 100, 2000

Row = dict[str, Any]
Rows = Iterator[tuple[str, Any]]  # where each is, and the row or the `BadRow` that stands in its place
Warn = Callable[[str], None]


class BadRow(Exception):
    """What is wrong with a row. Skipped rows are counted by `reason`. Whoever knows its file and line adds them."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def too_long() -> BadRow:
    return BadRow("too large", f"the row has over {MAX_CHARACTERS:,} characters, which is the limit. Split it.")


def too_deep() -> BadRow:
    return BadRow("too deep", f"the row is nested over {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


class TypedNumber(float):
    """Remembers its spelling: as an answer, 1.50 is not 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


JSON = json.JSONDecoder(parse_float=TypedNumber, strict=False)


def parse_json(text: str) -> Any:
    try:
        return within_depth(JSON.decode(text), text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise not_json(error) from None


def not_json(error: ValueError) -> BadRow:
    cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
    return BadRow("not JSON", f"not valid JSON ({cause}).")


def within_depth(value: Any, text: str) -> Any:
    level = [value] if text.count("[") + text.count("{") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH + 1):
        if not (level := [item for item in level if isinstance(item, list | dict)]):
            return value
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    raise too_deep()


def as_structure(value: Any, name: str) -> Any:
    """Lists and objects also come as text: in JSON, or as pandas writes them to a CSV file."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BadRow as problem:
        try:
            if problem.reason == "not JSON":
                return json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            pass
        raise BadRow(problem.reason, f"in {name}, {problem}") from None


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, TypedNumber):
        return value.spelling
    if value is None or isinstance(value, list | dict | bytes) or (isinstance(value, float) and math.isnan(value)):
        kind = {"list": "a list", "dict": "an object", "bytes": "binary"}.get(type(value).__name__, "null")
        raise BadRow("missing value" if kind == "null" else "not text", f"{name} is {kind}. It must be text.")
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def check_text(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise too_long()
    try:
        text.encode()
    except UnicodeEncodeError as error:
        if "\udc80" <= text[error.start] <= "\udcff":  # how the readers keep a byte that they cannot decode
            raise BadRow("not UTF-8", "this is not UTF-8 text. Save the file in UTF-8.") from None
        raise BadRow("not UTF-8", "it holds half of a surrogate pair, as when an emoji is cut. Remove it.") from None


def is_empty(value: Any) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def plain_name(column: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(column).strip().lower())
