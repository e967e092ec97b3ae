"""Writes a file or a folder so that a reader, or a crash, finds the old one or the new one and never a part."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_writable(folder: Path, flag: str) -> None:
    """Without making it."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"{existing} is not a folder that can be written to. Give another --{flag}.")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fsdpqlora"


def write_json(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write_text(json.dumps(content, indent=2) + "\n")


def partial_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def start_folder(path: Path) -> Path:
    recover_folder(path)
    partial_folder(path).mkdir(parents=True)
    return partial_folder(path)


def commit_folder(path: Path) -> None:
    partial = partial_folder(path)
    for each in (*partial.rglob("*"), partial):
        sync(each)
    if path.exists():
        path.rename(_previous(path))
    partial.rename(path)
    sync(path.parent)
    shutil.rmtree(_previous(path), ignore_errors=True)


def recover_folder(path: Path) -> None:
    """After a crash at any point of a replacement."""
    if _previous(path).exists() and not path.exists():
        _previous(path).rename(path)
    for leftover in (partial_folder(path), _previous(path)):
        shutil.rmtree(leftover, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """A crash leaves no half of it under its name."""
    recover_folder(path)
    path.rename(partial_folder(path))
    shutil.rmtree(partial_folder(path), ignore_errors=True)


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
