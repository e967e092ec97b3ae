"""Reads CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import count, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from fsdpqlora.data.readers.column_names import check_width, existing_header
from fsdpqlora.data.readers.header import TOP_ROWS, Records, filled, find_header, rows_under, top_rows, usual_width
from fsdpqlora.data.readers.rows import MAX_CHARACTERS, BadRow, ReadOptions, RowIterator
from fsdpqlora.errors import UserError


class _DelimiterFit(NamedTuple):
    """Ranks a delimiter for a table that has no header. The fields are compared in order."""

    is_tsv_tab: bool
    even_rows: float  # the share of the rows that have the usual width
    splits: bool
    tightness: int  # minus the number of delimiters that a space follows, as happens in prose
    fits_the_names: bool
    width: int


def is_a_table(head: str, options: ReadOptions) -> bool:
    """Returns whether a .txt file is a tab-separated table, which is how Excel saves "Unicode text"."""
    if options.column_names:
        return "\t" in head.lstrip().partition("\n")[0]
    names = filled(head.partition("\n")[0].replace('"', "").split("\t"))
    return len(names) > 1 and options.is_header(names)


def read_csv(lines: Iterator[str], head: str, delimiters: str, path: Path, options: ReadOptions) -> RowIterator:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    if options.column_names:
        lines, ahead = tee(lines)
        delimiter, line, header = _layout_with_column_names(ahead, head, delimiters, path, options)
    else:
        is_header = options.is_header
        guesses = [(each, *find_header(_records(io.StringIO(head), each, 0), is_header)) for each in delimiters]
        delimiter, line, header = max(guesses, key=lambda r: (is_header(filled(r[2])), len(filled(r[2])) > 1, -r[1]))
    # If a space precedes every unquoted cell, as in "a, b", the space is part of the separator and not of the cell.
    table = re.sub(r'"[^"]*"', '""', "\n".join(head.split("\n")[max(line - 1, 0) :]))
    is_spaced = len(header) > 1 and f"{delimiter} " in table and not re.search(rf'{re.escape(delimiter)}[^ \n"]', table)
    header = [name.strip() for name in header] if is_spaced else header
    return rows_under(header, line, _records(lines, delimiter, len(header), skipinitialspace=is_spaced), "line")


def _layout_with_column_names(
    lines: Iterator[str], head: str, delimiters: str, path: Path, options: ReadOptions
) -> tuple[str, int, list[str]]:
    """Returns the delimiter, the header's line and the names under --column_names, judging by the first rows."""
    names = list(options.column_names)
    stated = re.match(r"sep=(.)\n", head)  # Excel's way to declare the delimiter
    fits: dict[str, _DelimiterFit] = {}
    for each, copy in zip(stated[1] if stated else delimiters, tee(lines, len(delimiters)), strict=False):
        records = list(islice(_records(copy, each, len(names)), bool(stated), TOP_ROWS))
        top = top_rows(records)
        if header := existing_header(top, options, path):
            return each, *header
        width = usual_width(top)
        even = sum(len(cells) == width and len(filled(cells)) >= min(2, width) for _, cells in top)
        rows = len(top) + sum(isinstance(row, BadRow) for _, row in records)
        if width > len(names) and not any(filled(cells[len(names) :]) for _, cells in top):
            width = len(names)  # each line ends with a delimiter
        splits = width > 1 and 2 * even >= rows
        spaces = sum(cell.startswith(" ") for _, cells in top for cell in cells[1:])
        share = even / max(rows, 1) if splits or (width == len(names) and not fits) else 0
        is_tsv_tab = splits and each == delimiters[0] == "\t"
        fits[each] = _DelimiterFit(is_tsv_tab, share, splits, -spaces, width == len(names), width)
    best, *others = sorted(fits, key=fits.__getitem__, reverse=True)
    check_width(options, fits[best].width or len(names), path)
    if others and fits[others[0]] == fits[best] and fits[best].splits:
        raise UserError(f"{path} splits into columns at {best!r} as well as at {others[0]!r}.", "Give it a header.")
    return best, int(bool(stated)), names


def _records(lines: Iterator[str], delimiter: str, width: int, **dialect: Any) -> Records:
    """Yields each record with its line. A stray quote spoils only its own line, not the lines that follow."""
    numbers = count(1)
    while True:
        lines, ahead = tee(lines)
        reader = csv.reader(ahead, delimiter=delimiter, strict=True, **dialect)
        try:
            if (row := next(reader, None)) is None:
                return
            record: Any = row
            taken = list(islice(lines, reader.line_num))
            if delimiter == "\t" and taken[1:] and all(line.count("\t") == width - 1 > 0 for line in taken):
                record = BadRow("bad quotes", "a quote here swallows the rows after it. Save the file as JSONL or CSV.")
        except csv.Error:
            taken = [next(lines)]
            record = taken[0].removesuffix("\n").split(delimiter)  # many programs write TSV without any quoting
            if delimiter != "\t" or len(record) != width:
                record = BadRow("bad quotes", 'a quoted cell does not end at its closing quote. Write " in it as "".')
        yield min(islice(numbers, len(taken))), record
