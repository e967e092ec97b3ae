"""Reads a cell as text, as JSON, or as true or false."""

import ast
import base64
import json
import math
import re
from contextlib import suppress
from typing import Any

from fsdpqlora.data.readers.rows import MAX_CHARACTERS, MAX_DEPTH, BadRow, Row, plain_name, too_deep, too_long
from fsdpqlora.errors import first_line

# The second lines of TRUE and FALSE are what spreadsheets write in other languages.
TRUE = """true 1 1.0 yes good desirable correct chosen accepted
    wahr vrai verdadero vero verdadeiro waar sant sann sand tosi prawda pravda igaz doğru истина істина adevărat"""
FALSE = """false 0 0.0 -1 no bad undesirable incorrect wrong rejected
    falsch faux falso onwaar falskt usann falsk epätosi fałsz nepravda hamis yanliş ложь хибність fals"""
TRUTHS = dict.fromkeys(TRUE.split(), True) | dict.fromkeys(FALSE.split(), False)
IMAGE_BYTES = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|BM|....ftypavif|RIFF....WEBP|II\*\0|MM\0\*", re.S)
QUOTED = r""" '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" """
NUMPY_LIST = re.compile(rf"\[ (?: (?:{QUOTED}) \s+ )+ (?:{QUOTED}) \]", re.VERBOSE)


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
    return json.dumps(value, ensure_ascii=False, default=as_json_text)


def as_json_text(value: Any) -> str:
    """Returns a value that JSON cannot hold as a text. An image's bytes can be read from it again."""
    is_an_image = isinstance(value, bytes) and IMAGE_BYTES.match(value)
    return f"data:image/*;base64,{base64.b64encode(value).decode()}" if is_an_image else str(value)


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
