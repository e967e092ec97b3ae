"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import io
import re
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from .decoding import whole_lines
from .rows import MAX_CHARACTERS, BadRow, Rows, too_long

DELIMITERS, TOP_ROWS = ",\t;|", 60
IsHeader = Callable[[list[str]], bool]


def find_header(head: str, is_header: IsHeader, delimiters: str = DELIMITERS) -> tuple[bool, str, list[str]]:
    """Whether its columns are known ones, the delimiter, and the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    readings = []
    for delimiter in delimiters:
        records: list[tuple[int, list[str]]] = []
        with suppress(csv.Error):
            reader = csv.reader(io.StringIO(head), delimiter=delimiter)
            records.extend(islice(((reader.line_num, cells) for cells in reader if _filled(cells)), TOP_ROWS))
        line, header = _header_among(records, is_header) if records else (0, [])
        readings.append(((is_header(_filled(header)), len(_filled(header)) > 1, -line), delimiter, header))
    (known, *_), delimiter, header = max(readings, key=lambda reading: reading[0])
    return known, delimiter, header


def _header_among(records: list[tuple[int, list[str]]], is_header: IsHeader) -> tuple[int, list[str]]:
    """A title is narrower or emptier than the table. Below the first row that is neither, one word proves nothing."""
    width = max(statistics.multimode(len(cells) for _, cells in records))
    first = None
    for line, cells in records:
        names = _filled(cells)
        has_one_telling_word = any(is_header([name]) for name in names)
        if is_header(names) and not (has_one_telling_word and ((first and width > 1) or len(cells) == 1 < width)):
            return line, cells
        if not first and len(cells) == width and len(names) >= max(min(2, width), width - 1):
            first = line, cells
    return first or records[0]


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def read_table(parts: Iterator[str], head: str, delimiter: str, header: list[str]) -> Rows:
    # Typed as "a, b" throughout, the spaces belong to the separator. Anywhere else they are the cell's.
    is_spaced = header == [" " * bool(index) + name.strip() for index, name in enumerate(header)] and len(header) > 1
    unquoted = re.sub(r'"[^"]*"', '""', head.rpartition("\n")[0])
    is_spaced = is_spaced and not re.search(
        rf"{re.escape(delimiter)}[^ \n]", unquoted.partition(delimiter.join(header))[2]
    )
    header = [name.strip() for name in header] if is_spaced else header
    records = _records(whole_lines(parts), delimiter, len(header), is_spaced)
    next((None for _, cells in records if cells == header), None)  # passes over any title
    # A name that comes twice stays twice, to be refused if it is needed.
    names = [name + " " * header[:index].count(name) for index, name in enumerate(header)]
    width = max((index + 1 for index, name in enumerate(names) if name.strip()), default=0)
    for line, cells in records:
        if isinstance(cells, BadRow):
            yield f"line {line}", cells
        elif not "".join(cells).strip() or cells == header:
            continue
        elif len(cells) < width or "".join(cells[len(names) :]).strip():
            message = f"the row has {len(cells)} cell(s) and the header {width}. Quote a cell that holds {delimiter!r}."
            yield f"line {line}", BadRow("wrong number of cells", message)
        else:
            yield f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()}


def _records(
    lines: Iterator[str | BadRow], delimiter: str, width: int, is_spaced: bool
) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Each with the line that it starts on. A stray quote spoils its own line, and not those that it would swallow."""
    again, taken, number = deque[str | BadRow](), list[str | BadRow](), 1

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            if isinstance(line, BadRow):
                raise line
            yield line

    reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    while True:
        cells: list[str] | BadRow
        try:
            cells = next(reader)
            if delimiter == "\t" and taken[1:] and all(str(line).count("\t") == width - 1 > 0 for line in taken):
                cells = BadRow("bad quotes", "a quote here swallows the rows after it. Save the file as JSONL or CSV.")
        except StopIteration:
            return
        except (csv.Error, BadRow) as error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
            cells = str(taken[0]).removesuffix("\n").split(delimiter)  # many programs write TSV without any quoting
            if isinstance(error, BadRow) or "field limit" in str(error):
                cells = too_long()
            elif delimiter != "\t" or len(cells) != width:
                cells = BadRow("bad quotes", 'a quoted cell does not end at its closing quote. Write " in it as "".')
        yield number, cells
        number += len(taken)
        taken.clear()
