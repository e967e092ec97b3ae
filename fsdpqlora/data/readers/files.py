"""Opens a data file, and hands it to the reader for its kind."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fsspec.compression import compr

from fsdpqlora.data.readers.arrow import is_columnar, read_columnar
from fsdpqlora.data.readers.column_names import named_lists, warn_unused
from fsdpqlora.data.readers.csv_rows import is_a_table, read_csv
from fsdpqlora.data.readers.file_names import COMPRESSIONS, JSON_FILES, TABLES, WORKBOOKS, inner_suffix, unreadable
from fsdpqlora.data.readers.json_rows import has_a_row_on_each_line, read_json_lines, read_json_values
from fsdpqlora.data.readers.rows import MAX_CHARACTERS, ReadOptions, RowIterator, too_long
from fsdpqlora.errors import UserError

BLOCK = 2**18  # characters
UNDECODED = re.compile("[\udc80-\udcff]")


class _CountedFile(io.FileIO):
    advance: Callable[[int], None]

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self.advance(count)
        return count


def read_file(path: Path, options: ReadOptions, sheets: tuple[str, ...] = ("train",)) -> RowIterator:
    """Yields a file's rows. A long text file's row holds an iterator, which must be consumed before the next row."""
    try:
        with _CountedFile(path) as raw:
            raw.advance = options.advance
            file, suffix = _unpacked(io.BufferedReader(raw), path)
            if file.peek(32).startswith(b"version https://git-lfs"):
                raise UserError(f"{path} is only a pointer to its content.", "Run `git lfs pull`.")
            if suffix in WORKBOOKS:
                from fsdpqlora.data.readers.excel import read_workbook  # openpyxl is slow to import

                raw.advance = lambda amount: None  # the extra pass that finds the layout is not progress
                rows = read_workbook(file, path, sheets, options)
                raw.advance = options.advance
            elif is_columnar(file, suffix):
                warn_unused(options, path, "names its columns")
                rows = read_columnar(file, path)
            else:
                rows = _read_text(file, suffix, path, options)
            yield from ((f"{path}, {place}" if place else str(path), row) for place, row in rows)
    except UserError:
        raise
    except Exception as error:  # each format and each decompressor raises its own exception types
        raise unreadable(path, error) from None


def _unpacked(file: Any, path: Path) -> tuple[io.BufferedReader, str]:
    if path.suffix.lower() != ".zip":
        return io.BufferedReader(compr[COMPRESSIONS.get(path.suffix.lower())](file, mode="rb")), inner_suffix(path.name)
    archive: Any = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)]
    if len(names) != 1:
        raise UserError(f"{path} is an archive of {len(names)} files.", "Unpack it, and pass the folder.")
    return io.BufferedReader(archive.open(names[0])), inner_suffix(names[0])


def _read_text(file: io.BufferedReader, suffix: str, path: Path, options: ReadOptions) -> RowIterator:
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")
    head = text.read(BLOCK)
    text.seek(0)
    # --encoding is skipped for a file that is clearly Unicode, because a run may mix encodings.
    if options.encoding and text.encoding == "utf-8" and (head.isascii() or UNDECODED.search(head)):
        text.reconfigure(encoding=options.encoding, errors="surrogateescape")
        head = text.read(BLOCK)
        text.seek(0)
    if re.search("[\0-\x08]", head[: 8 if suffix in (*JSON_FILES, *TABLES) else 512]):
        raise UserError(
            f"{path} is not text.",
            "Pass JSON, CSV, an .xlsx workbook, Parquet, Arrow or plain text. A compressed file's name must say so.",
        )
    blocks = _checked(partial(text.read, BLOCK), path)
    lines = _checked(partial(text.readline, MAX_CHARACTERS + 1), path)
    if suffix in JSON_FILES or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
        is_one_list = len(options.column_names) > 1 and re.fullmatch(r'\s*\[ *["\d-].*\s*', head)
        rows = read_json_lines(lines) if is_one_list or has_a_row_on_each_line(head) else read_json_values(blocks, path)
        return named_lists(rows, options, path) if options.column_names else rows
    if suffix in TABLES or is_a_table(head, options):
        return read_csv(lines, head, ",\t;|" if suffix == ".csv" else "\t,;|", path, options)
    warn_unused(options, path, "is plain text: its first line has no tab")
    return iter([("", {"text": "".join(blocks) if len(head) < BLOCK else blocks})])


def _checked(read: Callable[[], str], path: Path) -> Iterator[str]:
    line = 1
    for part in iter(read, ""):
        if len(part) > MAX_CHARACTERS:
            raise UserError(f"{path}, line {line}: {too_long()}")
        if undecoded := not part.isascii() and UNDECODED.search(part):
            line += part.count("\n", 0, undecoded.start())
            raise UserError(
                f"{path}, line {line}: this is not UTF-8, nor any --encoding that was given.",
                "Save the file in UTF-8, or name its encoding, such as cp1252 (Western), cp1251 (Cyrillic), gb18030, "
                "cp932 or cp949.",
            )
        line += part.count("\n")
        yield part
