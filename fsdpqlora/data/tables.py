"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from .decoding import whole_lines
from .rows import MAX_CHARACTERS, BadRow, Rows, too_long

DELIMITERS, LONGEST_TITLE = ",\t;|", 30
IsHeader = Callable[[list[str]], bool]


def find_header(head: str, is_header: IsHeader, delimiters: str = DELIMITERS) -> tuple[bool, str, list[str]]:
    """Whether its columns are known ones, the delimiter, and the header: the first of the widest rows at the top."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    candidates = [((False, 0, 0), delimiters[0], list[str]())]
    for delimiter in delimiters:
        with suppress(csv.Error):
            for index, cells in enumerate(islice(csv.reader(io.StringIO(head), delimiter=delimiter), LONGEST_TITLE)):
                names = [cell for cell in cells if cell.strip()]
                known = is_header(names)
                candidates.append(((known, len(names) if known else min(2, len(names)), -index), delimiter, cells))
    (known, *_), delimiter, header = max(candidates, key=lambda candidate: candidate[0])
    return known, delimiter, header


def read_table(parts: Iterator[str], delimiter: str, header: list[str]) -> Rows:
    records = _records(whole_lines(parts), delimiter, len(header))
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


def _records(lines: Iterator[str | BadRow], delimiter: str, width: int) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Each with the line that it starts on. A stray quote spoils its own line, and not those that it would swallow."""
    again, taken, number = deque[str | BadRow](), list[str | BadRow](), 1

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            if isinstance(line, BadRow):
                raise line
            yield line

    reader = csv.reader(feed(), delimiter=delimiter, strict=True)
    while True:
        cells: list[str] | BadRow
        try:
            cells = next(reader)
        except StopIteration:
            return
        except (csv.Error, BadRow) as error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader = csv.reader(feed(), delimiter=delimiter, strict=True)
            cells = str(taken[0]).removesuffix("\n").split(delimiter)  # many programs write TSV without any quoting
            if isinstance(error, BadRow) or "field limit" in str(error):
                cells = too_long()
            elif delimiter != "\t" or len(cells) != width:
                cells = BadRow("bad quotes", 'a quoted cell does not end at its closing quote. Write " in it as "".')
        yield number, cells
        number += len(taken)
        taken.clear()
