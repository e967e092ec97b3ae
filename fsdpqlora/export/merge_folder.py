"""Guards `merge`'s output folder. One merge runs at a time, and replaces only an earlier merge's unedited files."""

import fcntl
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsdpqlora.errors import UserError, short_list
from fsdpqlora.runs.file_names import SIGNATURE
from fsdpqlora.runs.migrations import files_of_unlisted_merge, unlisted_checksums
from fsdpqlora.runs.own_files import checksum_of, own_files
from fsdpqlora.system.atomic import move_files, staging_folder, sync_folder, write_json
from fsdpqlora.system.files import names_in, read_json, read_json_or_empty
from fsdpqlora.system.logging import log
from fsdpqlora.system.resources import GIB

MERGE_STAGE = ".merging"
LOCK = ".merging.lock"
LISTING = ".merged.json"
MODELFILE = "Modelfile"
# No loader reads these files with the model, so an edited copy can stay beside new weights.
KEPT_IF_EDITED = ("README.md", MODELFILE)
WEIGHT_SUFFIXES = (".safetensors", ".gguf")  # too large to checksum


def check_target(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and {path.name for path in target.iterdir()} <= {MERGE_STAGE, LOCK}):
        return
    card = target / "README.md"
    is_ours = (target / LISTING).is_file() or (card.is_file() and SIGNATURE.encode() in card.read_bytes())
    if not is_ours or (target / "run.json").exists():
        raise UserError(f"{target} exists and is not empty.", "Pass another --output_dir.")
    if not overwrite:
        raise UserError(f"{target} already holds a merged model.", "Pass another --output_dir, or --overwrite.")
    if edited := _edited_names(target).difference(KEPT_IF_EDITED):
        raise UserError(
            f"{short_list(edited)} in {target} has been edited and would be overwritten.",
            "Move the edited files away, or pass another --output_dir.",
        )


def written_as(target: Path, name: str) -> str:
    """Returns the name under which a merge writes the file `name`: `name.new` if the user has edited the file."""
    return f"{name}.new" if name in _edited_names(target) else name


@contextmanager
def replacing_merge(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder inside `target`, which may be a mount point, and then moves its files in."""
    with _locked(target), staging_folder(target / MERGE_STAGE) as stage:
        check_target(target, overwrite)  # another merge may have finished since the first check
        yield stage
        _move_in(stage, target)


def _move_in(stage: Path, target: Path) -> None:
    """Moves the staged files in. config.json is deleted first and moved last, so a half-replaced model cannot load."""
    edited = _edited_names(target)
    for name in sorted(edited):
        if (stage / name).exists():
            (stage / name).rename(stage / f"{name}.new")
            log.warning(f"{target / name} has been edited, so it is left as it is. The new version is {name}.new.")
    names = names_in(stage)
    earlier = [path for path in _earlier_files(target) if str(path.relative_to(target)) not in edited]
    if taken := [name for name in names if (target / name).exists() and target / name not in earlier]:
        raise UserError(f"{target} holds {short_list(taken)}, which no merge wrote.", "Pass another --output_dir.")
    sync_folder(stage)
    new = {name: _checksums(stage / name) for name in names}
    kept = {name: new.get(f"{name}.new", []) for name in edited}  # still listed, so that later merges keep them too
    old = {str(path.relative_to(target)): _checksums(path) for path in earlier}
    # The listing accepts both versions of each file until the move is complete, in case the process is killed.
    _write_listing(target, kept | old | {name: new[name] + old.get(name, []) for name in names})
    for path in sorted(earlier, key=lambda path: path.name != "config.json"):
        path.unlink()
    move_files(sorted(names, key=lambda name: name == "config.json"), stage, target)
    _write_listing(target, kept | new)


def _write_listing(target: Path, checksums: dict[str, list[str]]) -> None:
    write_json(target / LISTING, {"files": sorted(checksums), "checksums": checksums})


def _checksums(path: Path) -> list[str]:
    return [] if path.suffix in WEIGHT_SUFFIXES else [checksum_of(path.read_bytes())]


def _edited_names(target: Path) -> set[str]:
    """Returns the files that have changed since a merge wrote them."""
    listing = read_json_or_empty(target / LISTING)
    files = {str(path.relative_to(target)): path for path in own_files(target, listing.get("files", ()))}
    listed = listing.get("checksums") or unlisted_checksums(files, target / LISTING, _checksums)
    return {name for name, path in files.items() if not set(_checksums(path)) <= set(listed.get(name, ()))}


@contextmanager
def _locked(target: Path) -> Iterator[None]:
    """Takes a lock that the system frees when the process dies. On NFS, the file must be open for writing."""
    target.mkdir(parents=True, exist_ok=True)
    path = target / LOCK
    with path.open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(lock.fileno()), path.stat())  # the last holder may have unlinked it
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        except OSError:
            is_ours = True  # some network file systems have no locks
        if not is_ours:
            raise UserError(f"Another merge is writing to {target}.", "Wait for it, or pass another --output_dir.")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _earlier_files(target: Path) -> list[Path]:
    if (target / LISTING).exists():
        return own_files(target, read_json(target / LISTING).get("files", ()))
    return files_of_unlisted_merge(target)


def check_disk_space(target: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(next(path for path in (target, *target.parents) if path.exists())).free):
        raise UserError(
            f"The model needs {math.ceil(needed / GIB):,} GiB, and {target} has {free / GIB:,.1f} free.",
            "Pass an --output_dir on another disk.",
        )
