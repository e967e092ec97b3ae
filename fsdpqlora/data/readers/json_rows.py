"""Reads JSON Lines, a JSON array or concatenated JSON values. The content decides which, not the file's name."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from fsdpqlora.data.readers.cells import JSON, not_json, parse_json, within_depth
from fsdpqlora.data.readers.rows import MAX_CHARACTERS, RowIterator, or_bad_row, too_long
from fsdpqlora.errors import UserError

NEXT_VALUE = re.compile(r"[^\s,\ufeff]")


def has_a_row_on_each_line(head: str) -> bool:
    first, second, *_ = [*filter(None, map(str.strip, head.split("\n"))), "", ""]
    if first.startswith("["):
        return first.endswith("]") and second.startswith("[")
    return not first.startswith("{") or first.endswith("}") or second.startswith("{") or not second


def read_json_lines(lines: Iterator[str]) -> RowIterator:
    for number, line in enumerate(lines, 1):
        if line := line.lstrip("\ufeff").rstrip():  # concatenated files keep their byte order marks
            yield f"line {number}", or_bad_row(parse_json, line)


def read_json_values(blocks: Iterator[str], path: Path) -> RowIterator:
    """Streams the values. `json.load` holds the whole file, and streaming parsers lack line numbers and NaN."""
    text = ""
    at = 0
    line = 1
    in_array = False
    for block in chain(blocks, [""]):
        text = text[at:] + block
        at = 0
        while found := NEXT_VALUE.search(text, at):
            line += text.count("\n", at, found.start())
            at = found.start()
            if found[0] == ("]" if in_array else "["):
                at += 1
                in_array = not in_array
                continue
            try:
                value, end = JSON.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                if block and len(text) - at <= MAX_CHARACTERS:
                    break  # the next block may complete the value
                stop = getattr(error, "pos", at)
                line += text.count("\n", at, stop)
                is_cut = block and (stop > len(text) - 8 or "Unterminated" in str(error))
                raise UserError(f"{path}, line {line}: {too_long() if is_cut else not_json(error)}") from None
            yield f"line {line}", or_bad_row(within_depth, value, text[at:end])
            line += text.count("\n", at, end)
            at = end
    if in_array:
        raise UserError(f"{path}, line {line}: the file ends before its array does.", "Check that it is complete.")
