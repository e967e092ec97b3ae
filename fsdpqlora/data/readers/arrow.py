"""Reads rows from Parquet and Arrow, which is also how `datasets` holds them."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

from fsdpqlora.data.readers.file_names import COLUMNAR
from fsdpqlora.data.readers.rows import RowIterator, parse_json

BATCH = 256


def is_columnar(file: io.BufferedReader, suffix: str) -> bool:
    return suffix in COLUMNAR or bool(re.match(rb"PAR1[\0-\x1f]|ARROW1\0|\xff{4}", file.peek(8)))


def read_columnar(file: io.BufferedReader) -> RowIterator:
    from pyarrow import ipc, parquet

    batches: Iterator[Any]
    if file.peek(8).startswith(b"PAR1"):
        batches = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(BATCH, use_threads=False)
    elif file.peek(8).startswith(b"ARROW1"):
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = ipc.open_stream(file)
    return read_batches(batches)


def read_batches(batches: Iterable[Any]) -> RowIterator:
    number = 0
    for batch in batches:
        types = {field.name: field.type for field in batch.schema}
        for first in range(0, batch.num_rows, BATCH):
            for row in batch.slice(first, BATCH).to_pylist():
                number += 1
                yield f"row {number}", {name: _as_written(value, types[name]) for name, value in row.items()}


def _as_written(value: Any, kind: Any) -> Any:
    """Undoes what Arrow's types did to a value.

    In a column of objects, each gets nulls for the keys of all the others.
    """
    if isinstance(value, str):
        return parse_json(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, float) and value.is_integer():  # one 1.5 makes floats of a field's whole numbers too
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
