"""Defines what a row may be, and how its cells are read as text or as JSON."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import Any

from fsdpqlora.errors import first_line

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
# The second lines of TRUE and FALSE are what spreadsheets write in other languages.
TRUE = """true 1 1.0 yes good desirable correct chosen accepted
    wahr vrai verdadero vero verdadeiro waar sant sann sand tosi prawda pravda igaz doğru истина істина adevărat"""
FALSE = """false 0 0.0 -1 no bad undesirable incorrect wrong rejected
    falsch faux falso onwaar falskt usann falsk epätosi fałsz nepravda hamis yanliş ложь хибність fals"""
TRUTHS = dict.fromkeys(TRUE.split(), True) | dict.fromkeys(FALSE.split(), False)
QUOTED = r""" '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" """
NUMPY_LIST = re.compile(rf"\[ (?: (?:{QUOTED}) \s+ )+ (?:{QUOTED}) \]", re.VERBOSE)

Row = dict[str, Any]
RowIterator = Iterator[tuple[str, Any]]  # (location such as "a.csv, line 3", the row or a `BadRow`)
IsHeader = Callable[[list[str]], bool]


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


class SpelledNumber(float):
    """Keeps a JSON float's original spelling, because "1.50" and "1.5" are different answers."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


JSON = json.JSONDecoder(parse_float=SpelledNumber, strict=False)


def parse_json(text: str) -> Any:
    try:
        return within_depth(JSON.decode(text), text)
    except (ValueError, RecursionError) as error:
        raise not_json(error) from None


def not_json(error: Exception) -> BadRow:
    if isinstance(error, RecursionError):
        return too_deep()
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
    """Parses a list or an object that comes as text: in JSON, or as pandas writes it to a CSV file."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BadRow as problem:
        try:
            if NUMPY_LIST.fullmatch(value.strip()):  # NumPy omits commas, so Python would read one string
                return list(map(ast.literal_eval, re.findall(QUOTED, value, re.VERBOSE)))
            if problem.reason == "not JSON":
                return json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            pass
        raise BadRow(problem.reason, f"in {name}, {problem}") from None


def parsed_if_structure(cell: Any) -> Any:
    """Parses a list or an object that a table holds as text, and leaves any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(BadRow):
            return as_structure(cell, "a cell")
    return cell


def as_list(value: Any, name: str) -> list[Any]:
    value = None if is_empty(value) else as_structure(value, name)
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def as_object(value: Any, name: str) -> Row:
    """Returns the value as a dict whose keys are normalized by `plain_name`."""
    value = as_structure(value, name)
    if not isinstance(value, dict):
        raise BadRow("bad message", f"{name} is not an object.")
    return {plain_name(key): item for key, item in value.items()}


def first_of(row: Row, *keys: str) -> Any:
    """Returns the first non-empty value among the keys, or else the first value that is not None."""
    values = [row[key] for key in keys if row.get(key) is not None]
    return next((value for value in values if not is_empty(value)), values[0] if values else None)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def as_truth(value: Any) -> bool | None:
    return None if isinstance(value, list | dict) else TRUTHS.get(str(value).strip().lower())


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, SpelledNumber):
        return value.spelling
    if value is None or isinstance(value, list | dict | bytes) or (isinstance(value, float) and math.isnan(value)):
        kind = {"list": "a list", "dict": "an object", "bytes": "binary"}.get(type(value).__name__, "null")
        raise BadRow("missing value" if kind == "null" else "not text", f"{name} is {kind}. It must be text.")
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def as_prose(cell: Any) -> str:
    if is_empty(cell):
        return ""
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return "\n\n".join(cell)
    return as_json(cell) if isinstance(cell, list | dict) else as_text(cell, "a cell")


def check_text(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise too_long()
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("not UTF-8", "it holds half of a surrogate pair, as when an emoji is cut. Remove it.") from None


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


@lru_cache(maxsize=4096)
def plain_name(column: Any) -> str:
    """Normalizes a name: `System Prompt`, `system-prompt` and `systemPrompt` are all `system_prompt`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])", "_", str(column).strip()).lower()
