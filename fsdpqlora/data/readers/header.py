"""Finds the header of a table, and names the cells of the rows under it."""

import statistics
from collections.abc import Iterable
from itertools import islice
from typing import Any

from fsdpqlora.data.readers.rows import BadRow, IsHeader, RowIterator
from fsdpqlora.errors import counted

TOP_ROWS = 60
Records = Iterable[tuple[int, Any]]  # (line number, list of cells or `BadRow`)


def find_header(records: Records, is_header: IsHeader) -> tuple[int, list[str]]:
    """Returns the header's line and cells, skipping titles, which are narrower or emptier than the table.

    Below the first full row, a single known name such as "text" does not make a header, because it may be data.
    """
    top = top_rows(records)
    width = usual_width(top)
    first = None
    for line, cells in top:
        names = filled(cells)
        has_standalone_name = any(is_header([name]) for name in names)
        if is_header(names) and not (has_standalone_name and ((first and width > 1) or len(cells) == 1 < width)):
            return line, cells
        if not first and len(cells) == width and len(names) >= max(min(2, width), width - 1):
            first = line, cells
    return first or next(iter(top), (0, []))


def top_rows(records: Records) -> list[tuple[int, list[str]]]:
    return list(islice(((line, row) for line, row in records if isinstance(row, list) and filled(row)), TOP_ROWS))


def usual_width(top: Records) -> int:
    return max(statistics.multimode(len(cells) for _, cells in top), default=0)


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def rows_under(header: list[str], header_line: int, records: Records, unit: str) -> RowIterator:
    # A repeated name gets trailing spaces, so that both columns survive. `roles._column` refuses them if they are used.
    names = [name + " " * header[:index].count(name) for index, name in enumerate(header)]
    width = max((index + 1 for index, name in enumerate(names) if name.strip()), default=0)
    for line, row in records:
        if line <= header_line or (isinstance(row, list) and (not filled(row) or row == header)):
            continue
        if isinstance(row, list) and (len(row) < width or filled(row[len(names) :])):
            cells = counted(len(row), "cell")
            named_by = "the header" if header_line else "--column_names"
            message = f"the row has {cells} and {named_by} {width}. Quote a cell that holds the separator."
            row = BadRow("wrong number of cells", message)
        elif isinstance(row, list):
            row = {name: cell for name, cell in zip(names, row, strict=False) if name.strip()}
        yield f"{unit} {line}", row
