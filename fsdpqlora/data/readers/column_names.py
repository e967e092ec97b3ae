"""Applies `--column_names` to a table that has no header. A table with a header keeps its own names."""

from pathlib import Path

from fsdpqlora.data.readers.header import Records, filled
from fsdpqlora.data.readers.rows import BOOKKEEPING, BadRow, ReadOptions, RowIterator, plain_name
from fsdpqlora.errors import UserError, counted


def existing_header(top: Records, options: ReadOptions, source: Path | str) -> tuple[int, list[str]] | None:
    """Returns the line and cells of an unmistakable header, if the table has one. Only titles may be above it."""
    given = _given_names(options)
    has_one_column = all(len(filled(cells)) == 1 for _, cells in top)
    for index, (line, cells) in enumerate(top):
        names = filled(cells)
        if set(map(plain_name, names)) == given:
            return line, cells
        # A word such as "text" could just as well be data, unless the other cells are column names too.
        standalone = [name for name in names if options.is_header([name])]
        others = {plain_name(name) for name in names if name not in standalone} - given
        is_unambiguous = not standalone or all(map(BOOKKEEPING.fullmatch, others))
        if is_unambiguous and (len(names) > 1 or (has_one_column and not index)) and options.is_header(names):
            warn_unused(options, source, "has a header")
            return line, cells
        if len(names) == len(given):
            break
    return None


def _given_names(options: ReadOptions) -> set[str]:
    names = list(map(plain_name, options.column_names))
    if "" in names:
        raise UserError("--column_names has an empty name.", "Name each column. --ignore_columns leaves one out.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"--column_names has {twice[0]} twice.", "Give each column a name of its own.")
    return set(names)


def check_width(options: ReadOptions, columns: int, source: Path | str) -> None:
    if columns != (given := len(options.column_names)):
        raise UserError(
            f"{source} has {counted(columns, 'column')}, and --column_names has {counted(given, 'name')}.",
            "Name each column in order, with spaces between the names.",
        )


def warn_unused(options: ReadOptions, source: Path | str, cause: str) -> None:
    if options.column_names:
        options.warn(f"--column_names does not apply to {source}, which {cause}.")


def named_lists(rows: RowIterator, options: ReadOptions, source: Path | str) -> RowIterator:
    """Turns rows that are lists of cells into dicts. A list that holds only objects or lists is left as a chat."""
    header: list[str] = []
    has_warned = False
    for place, row in rows:
        if isinstance(row, list) and not all(isinstance(cell, list | dict) for cell in row):
            if not header:
                texts = ["" if cell is None else str(cell) for cell in row]
                if existing_header([(0, texts)], options, source):
                    header = row = texts
                else:
                    check_width(options, len(row), source)
                    header = list(options.column_names)
            if len(row) != len(header):
                cells = counted(len(row), "cell")
                yield place, BadRow("wrong number of cells", f"the row has {cells}, and the first has {len(header)}.")
            elif row != header:
                yield place, dict(zip(header, row, strict=True))
            continue
        if row and not has_warned and not isinstance(row, BadRow):
            has_warned = True
            warn_unused(options, source, "has rows that are not lists of cells")
        yield place, row
