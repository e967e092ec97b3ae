"""Rows from Parquet and Arrow, which is also how `datasets` holds them."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from .rows import Rows, parse_json

BATCH = 256
PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"


def read_columnar(file: io.BufferedReader) -> Rows:
    from pyarrow import ipc, parquet

    batches: Iterator[Any]
    if file.peek(8).startswith(PARQUET):
        batches = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(BATCH, use_threads=False)
    elif file.peek(8).startswith(ARROW_FILE):
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = ipc.open_stream(file)
    return read_batches(batches)


def read_batches(batches: Iterable[Any]) -> Rows:
    number = 0
    for batch in batches:
        types = {field.name: field.type for field in batch.schema}
        for first in range(0, batch.num_rows, BATCH):
            for row in batch.slice(first, BATCH).to_pylist():
                number += 1
                yield f"row {number}", {name: _as_written(value, types[name]) for name, value in row.items()}


def _as_written(value: Any, kind: Any) -> Any:
    """A column of objects has one set of keys, so each object comes with nulls for the keys of all the others."""
    if isinstance(value, str):
        return parse_json(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, float):  # one 1.5 makes floats of a field's whole numbers too
        return int(value) if value.is_integer() else float(f"{value:.7g}") if kind == "float" else value
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_as_written(item, kind.value_type) for item in value]
    return value
