"""Writes files so that a reader, or a crash, sees either the old content or the new, never a partial file."""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    with atomic_write(path) as file:
        file.write_text(json.dumps(content, indent=2) + "\n")


@contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder at `path`, and removes whatever is still there afterwards."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def move_files(names: Iterable[str], source: Path, target: Path) -> None:
    """Moves the files in the given order. Each file atomically replaces any file of the same name."""
    for name in names:
        (target / name).parent.mkdir(exist_ok=True)
        (source / name).replace(target / name)
    sync(target)


def sync_folder(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
