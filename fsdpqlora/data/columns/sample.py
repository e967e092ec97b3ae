"""Holds a sample of rows, whose values confirm the roles that the column names suggest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from fsdpqlora.data.columns.names import ABOUT_THE_SOURCE, PICTURE, has_word, names_only_a_picture
from fsdpqlora.data.columns.paths import ABSENT, cell_at, nested_fields
from fsdpqlora.data.columns.values import is_image, most
from fsdpqlora.data.readers.cells import is_empty
from fsdpqlora.data.readers.rows import Row, RowIterator
from fsdpqlora.errors import UserError

BLOCK_ROWS = 1000
BLOCK_CHARACTERS = 2**23
IMAGE_CHECK_CELLS = 50  # per column

Block = list[tuple[str, Any]]


class Sample:
    def __init__(self, rows: Iterable[Any] = ()) -> None:
        self.rows: list[Row] = [row for row in rows if isinstance(row, dict)]
        self._values: dict[str, list[Any]] = {}

    def values(self, column: str) -> list[Any]:
        """Returns the non-empty cells of a column or a dotted path."""
        if column not in self._values:
            cells = (cell_at(row, column) for row in self.rows)
            self._values[column] = [cell for cell in cells if cell is not ABSENT and not is_empty(cell)]
        return self._values[column]

    def repeats(self, whole: str, part: str) -> bool:
        """Returns whether the column `whole` contains the text of the column `part` in most rows."""
        pairs = ((cell_at(row, whole), cell_at(row, part)) for row in self.rows)
        return most(str(inner).strip() in outer for outer, inner in pairs if isinstance(outer, str))

    @cached_property
    def images(self) -> list[str]:
        """Returns the columns and the nested fields that hold images."""
        filled = defaultdict[str, list[Any]](list)
        for column, cell in (item for row in reversed(self.rows) for item in row.items()):
            if len(filled[column]) < IMAGE_CHECK_CELLS and not is_empty(cell):
                filled[column].append(cell)
        cells = ((column, cell) for column in filled for cell in filled[column])
        found = {path for item in cells for path, cell in (item, *nested_fields(*item)) if is_image(path, cell)}
        found = {path for path in found if has_word(path, PICTURE) or not has_word(path, ABOUT_THE_SOURCE)}
        return [
            path
            for path in sorted(found)
            if names_only_a_picture(path) or most(is_image(path, cell) for cell in self.values(path))
        ]


def blocks(rows: RowIterator) -> Iterator[Block]:
    """Yields rows in blocks. A read error is raised after the rows before it, which may be all that the run needs."""
    block: Block = []
    size = 0
    try:
        for place, row in rows:
            block.append((place, row))
            size += _size(row)
            if len(block) == BLOCK_ROWS or size >= BLOCK_CHARACTERS:
                yield block
                block = []
                size = 0
    except UserError:
        yield block
        raise
    yield block


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list) and value and isinstance(value[0], int):
        return 8 * len(value)
    if isinstance(value, list | dict):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return BLOCK_CHARACTERS if isinstance(value, Iterator) else 8  # a long text must be read before the next row
