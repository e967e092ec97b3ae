"""Reads a file with the reader for its kind."""

import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import UserError
from .arrow_files import ARROW_FILE, ARROW_STREAM, PARQUET, read_columnar
from .decoding import PART, decompress, read_parts, unreadable
from .json_files import read_json
from .rows import BadRow, Rows, Warn, check_text
from .tables import DELIMITERS, IsHeader, find_header, read_table

JSON_FILES, TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab")
COLUMNAR, TEXTS = (".parquet", ".arrow", ".feather"), (".txt", ".text", ".md")
SUFFIXES = (*JSON_FILES, *TABLES, *COLUMNAR, *TEXTS)


class _CountedFile(io.FileIO):
    advance: Callable[[int], None]

    def readinto(self, buffer: Any) -> int:
        self.advance(count := super().readinto(buffer))
        return count


def read_file(path: Path, is_header: IsHeader, warn: Warn, advance: Callable[[int], None]) -> Rows:
    """`advance` is told of the bytes that are read. A long text file's row holds an iterator, to be read at once."""
    try:
        with _CountedFile(path) as raw:
            raw.advance = advance
            for place, row in _read(*decompress(io.BufferedReader(raw, PART), path), path, is_header, warn):
                yield f"{path}, {place}" if place else str(path), row
    except UserError:
        raise
    except Exception as error:  # each format and each decompressor has its own
        raise unreadable(path, error) from None


def _read(file: io.BufferedReader, suffix: str, path: Path, is_header: IsHeader, warn: Warn) -> Rows:
    if file.peek(32).startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is only a pointer to its content. Run `git lfs pull`.")
    if suffix in COLUMNAR or re.match(rb"%b[\0-\x1f]|%b\0|%b" % (PARQUET, ARROW_FILE, ARROW_STREAM), file.peek(8)):
        return read_columnar(file)
    parts, top, size = read_parts(file, path, warn), [], 0
    while size < 4 * PART and (part := next(parts, "")):
        top.append(part)
        size += len(part)
    head, parts = "".join(top), chain(top, parts)
    if "\0" in head[:512] and suffix not in (*JSON_FILES, *TABLES):
        raise UserError(
            f"{path} is not text. Give JSON, JSONL, CSV, TSV, Parquet, Arrow or plain text, or their folder."
        )
    if suffix in JSON_FILES or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
        return read_json(parts, head, path)
    if suffix in TABLES:
        return read_table(parts, head, *find_header(head, is_header, DELIMITERS if suffix == ".csv" else "\t,;|")[1:])
    known, delimiter, header = find_header(head.partition("\n")[0], is_header, "\t")
    if known and len(header) > 1:  # Excel saves "Unicode text" so
        return read_table(parts, head, delimiter, header)
    return iter([("", {"text": head if size < 4 * PART else _checked(parts, path)})])


def _checked(parts: Iterator[str], path: Path) -> Iterator[str]:
    line = 1
    for part in parts:
        try:
            check_text(part)
        except BadRow as problem:
            raise UserError(f"{path}, line {line}: {problem}") from None
        line += part.endswith("\n")
        yield part
