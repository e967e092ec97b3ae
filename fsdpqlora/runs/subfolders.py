"""Replaces and removes a run's checkpoints and `best/` atomically, and keeps what others have put into them."""

import shutil
from pathlib import Path

from fsdpqlora.runs.file_names import MANIFEST
from fsdpqlora.runs.own_files import others_in
from fsdpqlora.system.atomic import sync, sync_folder


def partial_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def start_folder(path: Path) -> Path:
    recover_folder(path)
    partial_folder(path).mkdir(parents=True)
    return partial_folder(path)


def commit_folder(path: Path) -> None:
    """Puts the partial folder in the place of `path`."""
    partial = partial_folder(path)
    sync_folder(partial)
    if path.exists():
        path.rename(_previous(path))
    partial.rename(path)
    sync(path.parent)
    recover_folder(path)


def recover_folder(path: Path) -> None:
    """Finishes or undoes a replacement that a crash cut short.

    What others had put into the old folder moves to the new.
    """
    previous = _previous(path)
    if previous.exists() and not path.exists():
        previous.rename(path)
    elif previous.exists():
        for other in others_in(previous):
            other.rename(path / other.name)
        previous.rename(previous.with_suffix(".discarded"))
    for leftover in (partial_folder(path), previous.with_suffix(".discarded")):
        shutil.rmtree(leftover, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Removes it so that a crash leaves no half under its name. It stays for anything that others have put into it."""
    recover_folder(path)
    if not (others := others_in(path)):
        path.rename(partial_folder(path))
        shutil.rmtree(partial_folder(path), ignore_errors=True)
        return
    ours = [each for each in path.iterdir() if each not in others]
    for each in sorted(ours, key=lambda each: each.name in ("run.json", MANIFEST)):  # those tell which are ours
        if each.is_dir():
            shutil.rmtree(each)
        else:
            each.unlink()


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")
