"""Fetches files into a snapshot folder of the hub's cache. Nothing here imports torch."""

import fcntl
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub.hf_api import RepoFile

from fsdpqlora.errors import UserError
from fsdpqlora.system.hub_errors import failed_download
from fsdpqlora.system.resources import GIB
from fsdpqlora.weights.cache.listing import cached_source_files

T = TypeVar("T")
SPARE_BYTES = 2**28
# An interrupted file is downloaded again from its start, so few are fetched at once. Each uses many connections.
FILES_AT_ONCE = 2


def files_in(folder: Path) -> set[str]:
    paths = (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
    return {str(path.relative_to(folder)) for path in paths if path.is_file()}


def with_repo_files(name: str, snapshot: Path, use: Callable[[dict[str, str]], T]) -> T:
    """Calls `use` with the repository's files, or with the cached ones if the hub cannot be reached.

    Each name maps to what identifies the file's content: its hash if that is known, and otherwise the commit.
    """
    commit = snapshot.name
    try:
        tree = hub.list_repo_tree(name, recursive=True, revision=commit)
        listed = {each.path: _hash_of(each) or commit for each in tree if isinstance(each, RepoFile)}
    except Exception as error:  # the hub's client passes on the errors of its HTTP layer
        try:
            return use(dict.fromkeys(files_in(snapshot), commit) | cached_source_files(name, commit))
        except UserError:
            raise failed_download(name, error) from None
    return use(listed)


def _hash_of(file: RepoFile) -> str | None:
    found = file.lfs.sha256 if file.lfs else file.blob_id
    # A mirror may report no hash, or one of zeros.
    return found if re.fullmatch("[0-9a-f]{40,64}", found or "") and found.strip("0") else None


def download_sizes(name: str, snapshot: Path, missing: list[str]) -> dict[str, int]:
    """Returns the bytes to download for each file. Another commit may have brought a file already."""
    _remove_abandoned_parts(snapshot.parent.parent)
    with hub.utils.disable_progress_bars():
        files = hub.snapshot_download(name, revision=snapshot.name, allow_patterns=missing, dry_run=True)
    return {file.filename: (file.file_size or 0) * file.will_download for file in files}


def check_room(name: str, snapshot: Path, missing: list[str]) -> None:
    repository = snapshot.parent.parent
    needed = sum(download_sizes(name, snapshot, missing).values())
    free = shutil.disk_usage(repository).free
    if needed and needed + SPARE_BYTES > free:
        raise UserError(
            f"The weights of {name} need {(needed + SPARE_BYTES) / GIB:,.1f} GiB more on the disk of "
            f"{repository.parent}, which has {free / GIB:,.1f} GiB free.",
            "Make room, or set HF_HOME to a folder on a larger disk.",
        )


def download(name: str, snapshot: Path, missing: list[str]) -> None:
    hub.snapshot_download(name, revision=snapshot.name, allow_patterns=missing, max_workers=FILES_AT_ONCE)


def _remove_abandoned_parts(repository: Path) -> None:
    """Removes killed downloads' partial files, which the hub's client never resumes. A live download holds a lock."""
    for part in repository.glob("blobs/*.*.incomplete"):
        lock = repository.parent / ".locks" / repository.name / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            part.unlink()
