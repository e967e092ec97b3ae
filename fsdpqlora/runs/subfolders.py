"""Replaces and removes a run's checkpoints and `best/` atomically, and keeps any files that the user put into them."""

import shutil
from pathlib import Path

from fsdpqlora.runs.file_names import MANIFEST
from fsdpqlora.runs.own_files import foreign_files
from fsdpqlora.system.atomic import sync, sync_folder


def partial_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def start_folder(path: Path) -> Path:
    recover_folder(path)
    partial_folder(path).mkdir(parents=True)
    return partial_folder(path)


def commit_folder(path: Path) -> None:
    """Replaces `path` with its partial folder."""
    partial = partial_folder(path)
    sync_folder(partial)
    if path.exists():
        path.rename(_previous(path))
    partial.rename(path)
    sync(path.parent)
    recover_folder(path)


def recover_folder(path: Path) -> None:
    """Finishes or undoes a replacement that a crash interrupted. The user's files move to the new folder."""
    previous = _previous(path)
    if previous.exists() and not path.exists():
        previous.rename(path)
    elif previous.exists():
        for other in foreign_files(previous):
            other.rename(path / other.name)
        previous.rename(previous.with_suffix(".discarded"))
    for leftover in (partial_folder(path), previous.with_suffix(".discarded")):
        shutil.rmtree(leftover, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Removes the folder atomically. If the folder holds the user's files, only the run's files are removed."""
    recover_folder(path)
    if not (foreign := foreign_files(path)):
        path.rename(partial_folder(path))
        shutil.rmtree(partial_folder(path), ignore_errors=True)
        return
    ours = [each for each in path.iterdir() if each not in foreign]
    for each in sorted(ours, key=lambda each: each.name in ("run.json", MANIFEST)):  # the file lists go last
        if each.is_dir():
            shutil.rmtree(each)
        else:
            each.unlink()


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")
