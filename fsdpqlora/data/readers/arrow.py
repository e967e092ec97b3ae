"""Reads rows from Parquet files, Arrow files and the Arrow batches of `datasets`."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fsdpqlora.data.readers.cells import parse_json
from fsdpqlora.data.readers.file_names import COLUMNAR
from fsdpqlora.data.readers.rows import MAX_BYTES, MAX_CHARACTERS, BadRow, Row, RowIterator, too_long
from fsdpqlora.errors import UserError

BATCH = 256


def is_columnar(file: io.BufferedReader, suffix: str) -> bool:
    return suffix in COLUMNAR or bool(re.match(rb"PAR1[\0-\x1f]|ARROW1\0|\xff{4}", file.peek(8)))


def read_columnar(file: io.BufferedReader, path: Path) -> RowIterator:
    from pyarrow import ipc, parquet

    batches: Iterator[Any]
    if file.peek(8).startswith(b"PAR1"):
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        _check_row_groups(table.metadata, path)
        batches = table.iter_batches(BATCH, use_threads=False)
    elif file.peek(8).startswith(b"ARROW1"):
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = ipc.open_stream(file)
    return read_batches(batches)


def read_batches(batches: Iterable[Any]) -> RowIterator:
    number = 0
    for batch in batches:
        for first in range(0, batch.num_rows, BATCH):
            part = batch.slice(first, BATCH)
            is_small = part.nbytes <= MAX_CHARACTERS
            for row in _rows(part) if is_small else (_checked_row(part.slice(at, 1)) for at in range(len(part))):
                number += 1
                yield f"row {number}", row


def _check_row_groups(metadata: Any, path: Path) -> None:
    """Refuses, before anything is decompressed, a Parquet row group whose average row is over the limit."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        size = sum(group.column(index).total_uncompressed_size for index in range(group.num_columns))
        if group.num_rows and size > group.num_rows * MAX_BYTES:
            place = f"row {first}" if group.num_rows == 1 else f"one of rows {first} to {first + group.num_rows - 1}"
            raise UserError(f"{path}, {place}: {too_long()}")
        first += group.num_rows


def _rows(batch: Any) -> list[Row]:
    types = {field.name: field.type for field in batch.schema}
    return [{name: _as_written(value, types[name]) for name, value in row.items()} for row in batch.to_pylist()]


def _checked_row(one_row: Any) -> Row | BadRow:
    """Measures a row in Arrow's memory first, so that an enormous row is never copied."""
    # For dictionary and view types, a slice's `nbytes` includes buffers that the other rows share.
    columns = (column for column in one_row.columns if not re.search("dictionary<|_view", str(column.type)))
    if sum(column.nbytes for column in columns) > MAX_BYTES:
        return too_long()
    (row,) = _rows(one_row)
    return too_long() if _characters(row) > MAX_CHARACTERS else row


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _as_written(value: Any, kind: Any) -> Any:
    """Undoes Arrow's type coercion, which for example gives each object a null for every key of the other rows."""
    if isinstance(value, str):
        return parse_json(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, float) and value.is_integer():  # a single 1.5 turns all of a field's integers into floats
        return int(value)
    if isinstance(value, float):
        return float(f"{value:.7g}") if kind == "float" else value
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_as_written(item, kind.value_type) for item in value]
    return value
