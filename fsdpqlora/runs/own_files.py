"""Finds the files that a run has written. A run never replaces, deletes or publishes any other file."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from fsdpqlora.runs.file_names import MANIFEST
from fsdpqlora.runs.record import RunRecord, read_record
from fsdpqlora.system.files import read_json_or_empty


def own_files(folder: Path, files: Iterable[str]) -> list[Path]:
    """Returns the listed files that exist. Paths outside the folder are ignored, because a record may be untrusted."""
    names = (name for name in files if not os.path.isabs(name) and ".." not in Path(name).parts)
    return [folder / name for name in names if (folder / name).is_file()]


def listed_files(folder: Path) -> list[str]:
    """Returns the files that the folder's `run.json` lists, if it has one."""
    record = read_record(folder)
    return record.files if record else []


def is_own_checkpoint(folder: Path) -> bool:
    return "checksum" in read_json_or_empty(folder / MANIFEST) or bool(read_record(folder))


def foreign_files(folder: Path) -> list[Path]:
    """Returns the entries of a checkpoint or of `best/` that the run did not write."""
    listed = read_json_or_empty(folder / MANIFEST).get("files") or listed_files(folder)
    ours = {Path(name).parts[0] for name in (*listed, "run.json", MANIFEST, ".metadata")}
    return [path for path in folder.iterdir() if path.name not in ours and path.suffix != ".distcp"]


def checksum_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def has_been_edited(card: Path, record: RunRecord) -> bool:
    return card.exists() and checksum_of(card.read_bytes()) not in record.card_checksums
