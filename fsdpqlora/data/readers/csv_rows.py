"""Reads CSV and TSV as spreadsheets save them, and finds the header of any table. Every cell stays text."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Iterator
from itertools import count, islice, tee
from typing import Any

from fsdpqlora.data.readers.rows import MAX_CHARACTERS, BadRow, IsHeader, RowIterator
from fsdpqlora.errors import counted

TOP_ROWS = 60
Records = Iterable[tuple[int, Any]]  # each with its line: a list of cells, or a `BadRow`


def find_header(records: Records, is_header: IsHeader) -> tuple[int, list[str]]:
    """Returns the header and its line.

    A title is narrower or emptier than the table. Below the first row that is neither, one word proves nothing.
    """
    top = list(islice(((line, row) for line, row in records if isinstance(row, list) and filled(row)), TOP_ROWS))
    width = max(statistics.multimode(len(cells) for _, cells in top), default=0)
    first = None
    for line, cells in top:
        names = filled(cells)
        has_one_telling_word = any(is_header([name]) for name in names)
        if is_header(names) and not (has_one_telling_word and ((first and width > 1) or len(cells) == 1 < width)):
            return line, cells
        if not first and len(cells) == width and len(names) >= max(min(2, width), width - 1):
            first = line, cells
    return first or next(iter(top), (0, []))


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def rows_under(header: list[str], header_line: int, records: Records, unit: str) -> RowIterator:
    # A name that comes twice stays twice, to be refused if it is needed.
    names = [name + " " * header[:index].count(name) for index, name in enumerate(header)]
    width = max((index + 1 for index, name in enumerate(names) if name.strip()), default=0)
    for line, row in records:
        if line <= header_line or (isinstance(row, list) and (not filled(row) or row == header)):
            continue
        if isinstance(row, list) and (len(row) < width or filled(row[len(names) :])):
            cells = counted(len(row), "cell")
            message = f"the row has {cells} and the header {width}. Quote a cell that holds the separator."
            row = BadRow("wrong number of cells", message)
        elif isinstance(row, list):
            row = {name: cell for name, cell in zip(names, row, strict=False) if name.strip()}
        yield f"{unit} {line}", row


def is_a_table(head: str, is_header: IsHeader) -> bool:
    """Returns whether a .txt file is a table, as Excel saves "Unicode text" with tabs."""
    names = filled(head.partition("\n")[0].replace('"', "").split("\t"))
    return len(names) > 1 and is_header(names)


def read_csv(lines: Iterator[str], head: str, delimiters: str, is_header: IsHeader) -> RowIterator:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    readings = [(each, *find_header(_records(io.StringIO(head), each, 0), is_header)) for each in delimiters]
    delimiter, line, header = max(readings, key=lambda r: (is_header(filled(r[2])), len(filled(r[2])) > 1, -r[1]))
    # Typed as "a, b" throughout, the spaces belong to the separator. Anywhere else they are the cell's.
    table = re.sub(r'"[^"]*"', '""', "\n".join(head.split("\n")[line - 1 :]))
    is_spaced = len(header) > 1 and not re.search(rf"{re.escape(delimiter)}[^ \n]", table)
    header = [name.strip() for name in header] if is_spaced else header
    return rows_under(header, line, _records(lines, delimiter, len(header), skipinitialspace=is_spaced), "line")


def _records(lines: Iterator[str], delimiter: str, width: int, **dialect: Any) -> Records:
    """Yields each record with its line. A stray quote spoils its own line, and not those that it would swallow."""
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
