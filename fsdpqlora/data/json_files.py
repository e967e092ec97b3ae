"""Rows from JSON: one on each line, or in an array, or spread over lines. The content decides, not the file's name."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import UserError
from .decoding import PART, whole_lines
from .rows import JSON, MAX_CHARACTERS, BadRow, Rows, not_json, parse_json, too_deep, too_long, within_depth

BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def read_json(parts: Iterator[str], head: str, path: Path) -> Rows:
    first, second, *_ = [line.rstrip() for line in head.lstrip().split("\n") if line.strip()] + ["", ""]
    if first.startswith("["):
        one_a_line = first.endswith("]") and second.startswith("[")
    else:
        one_a_line = not first.startswith("{") or first.endswith("}") or second.startswith("{") or not second
    return _read_lines(parts) if one_a_line else _read_values(parts, path)


def _read_lines(parts: Iterator[str]) -> Rows:
    for number, line in enumerate(whole_lines(parts), 1):
        try:
            if isinstance(line, BadRow):
                raise line
            if line := line.lstrip("\ufeff").rstrip():  # files that were joined keep their marks
                yield f"line {number}", parse_json(line)
        except BadRow as problem:
            yield f"line {number}", problem


def _read_values(parts: Iterator[str], path: Path) -> Rows:
    """Holds one value at a time. After a mistake in the syntax, nothing says where the next row starts."""
    text, at, line, in_array = "", 0, 1, False

    def read_more() -> bool:
        """Doubles what is held, so that a long value is not parsed again for every part of it."""
        nonlocal text, at
        more, size = [], 0
        while size < max(PART, len(text) - at) and (part := next(parts, "")):
            more.append(part)
            size += len(part)
        if more:
            text, at = text[at:] + "".join(more), 0
        return bool(more)

    def go_to(end: int) -> None:
        nonlocal at, line
        at, line = end, line + text.count("\n", at, end)

    while at < len(text) or read_more():
        if (end := BETWEEN_VALUES.match(text, at).end()) > at:  # type: ignore[union-attr]
            go_to(end)
        elif text[at] == "[]"[in_array]:
            at, in_array = at + 1, not in_array
        else:
            try:
                value, end = JSON.raw_decode(text, at)
            except RecursionError:
                raise UserError(f"{path}, line {line}: {too_deep()}") from None
            except ValueError as error:
                if len(text) - at <= MAX_CHARACTERS and read_more():
                    continue
                mistake, cause = getattr(error, "pos", at), not_json(error)
                if len(text) - at > MAX_CHARACTERS and (mistake > len(text) - 8 or "Unterminated" in str(error)):
                    mistake, cause = at, too_long()
                go_to(mistake)
                raise UserError(f"{path}, line {line}: {cause}") from None
            try:
                yield f"line {line}", within_depth(value, text[at:end])
            except BadRow as problem:
                yield f"line {line}", problem
            go_to(end)
    if in_array:
        raise UserError(f"{path}, line {line}: the file ends before its array does. Check that it is whole.")
