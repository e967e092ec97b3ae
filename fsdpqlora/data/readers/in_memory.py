"""Writes a dataset that was passed from Python to a file, so that every rank's process can read it."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import PIL.Image

from fsdpqlora.config.flags import Config, explicit_flags, with_flags
from fsdpqlora.config.types import is_in_memory
from fsdpqlora.data.readers.arrow import BATCH, read_batches
from fsdpqlora.data.readers.cells import IMAGE_BYTES, as_json_text
from fsdpqlora.data.readers.rows import BadRow
from fsdpqlora.errors import UserError, explaining_write_errors, first_line
from fsdpqlora.system.cache_locks import Lock, try_to_hold
from fsdpqlora.system.files import cache_folder


def with_rows_in_files(config: Config) -> Config:
    """Replaces in-memory datasets with files. Each is named by its content's hash, so the same call resumes its run."""
    flags = explicit_flags(config)
    files: dict[str, Any] = {
        flag: write_rows(flag, flags[flag]) for flag in ("dataset", "eval_dataset") if is_in_memory(flags.get(flag))
    }
    return with_flags(config, **files) if files else config


def hold_rows(config: Config) -> list[Lock | None]:
    """Keeps `fsdpqlora cache remove` away from a run's files of rows, for as long as the locks live."""
    paths = (Path(each) for each in (config.dataset, config.eval_dataset) if isinstance(each, str))
    return [try_to_hold(path) for path in paths if path.parent == cache_folder() / "rows"]


def write_rows(flag: str, rows: Any) -> str:
    folder = cache_folder() / "rows"
    digest = hashlib.sha256()
    partial = folder / f".{os.getpid()}.partial"
    with explaining_write_errors(f"The rows of {flag} cannot be written to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                for line in _lines(flag, rows):
                    digest.update(line)
                    file.write(line)
            return str(partial.replace(folder / f"{digest.hexdigest()[:32]}.jsonl"))
        finally:
            partial.unlink(missing_ok=True)


def _lines(flag: str, rows: Any) -> Iterator[bytes]:
    if not isinstance(rows, list | tuple):
        rows = (row for _, row in read_batches(rows.with_format("arrow").iter(BATCH)))
    for number, row in enumerate(rows, 1):
        if isinstance(row, BadRow):
            raise UserError(f"{flag}, row {number}: {row}")
        try:
            yield json.dumps(row, default=_json_fallback).encode() + b"\n"
        except (TypeError, ValueError) as error:
            raise UserError(
                f"Row {number} of {flag} is not made of text, numbers and lists ({first_line(error)})."
            ) from None


def _json_fallback(value: Any) -> Any:
    if isinstance(value, PIL.Image.Image):
        value.save(file := io.BytesIO(), "TIFF" if value.mode == "CMYK" else "PNG", exif=value.getexif())
        value = file.getvalue()
    if isinstance(value, bytes):
        return as_json_text(value) if IMAGE_BYTES.match(value) else {"bytes": len(value)}
    return value.tolist() if hasattr(value, "tolist") else str(value)
