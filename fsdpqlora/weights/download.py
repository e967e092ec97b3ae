"""Fetches files into a snapshot folder of the hub's cache. Nothing here imports torch."""

import fcntl
import shutil
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.hf_api import RepoFile

from ..errors import UserError, first_line
from ..limits import GIB

SPARE_BYTES = 2**28
# A file that a stopped run had not finished starts again, so few are begun at once. Each uses many connections.
FILES_AT_ONCE = 2


def files_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def available_files(name: str, snapshot: Path) -> set[str]:
    try:
        return set(hub.list_repo_files(name, revision=snapshot.name))
    except Exception:  # without the hub, the cache may still hold all that is needed
        return files_in(snapshot)


def check_room(name: str, snapshot: Path, missing: list[str]) -> None:
    repository = snapshot.parent.parent
    _remove_abandoned_parts(repository)
    entries = hub.list_repo_tree(name, revision=snapshot.name, recursive=True)
    files = [entry for entry in entries if isinstance(entry, RepoFile) and entry.path in missing]
    # A file that another commit shares is in the cache already, under its hash.
    blobs = {file.lfs.sha256 if file.lfs else file.blob_id: file.size for file in files}
    needed = sum(size for blob, size in blobs.items() if not (repository / "blobs" / blob).exists())
    if needed and needed + SPARE_BYTES > (free := shutil.disk_usage(repository).free):
        raise UserError(
            f"The weights of {name} need {(needed + SPARE_BYTES) / GIB:,.1f} GiB more on the disk of "
            f"{repository.parent}, which has {free / GIB:,.1f} GiB free. Make room, or set HF_HOME to a folder on a "
            "larger disk."
        )


def download(name: str, snapshot: Path, missing: list[str]) -> None:
    hub.snapshot_download(name, revision=snapshot.name, allow_patterns=missing, max_workers=FILES_AT_ONCE)


def failed_download(name: str, error: Exception) -> UserError:
    return UserError(
        f"{name} is not a folder here and could not be downloaded ({first_line(error.__cause__ or error)}). "
        "Check the name, the network and the free disk space."
    )


def _remove_abandoned_parts(repository: Path) -> None:
    """A killed download leaves a part of a file that the hub's client never uses again. A live one holds its lock."""
    for part in repository.glob("blobs/*.*.incomplete"):
        lock = repository.parent / ".locks" / repository.name / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            part.unlink()
