"""Decides from the free disk space whether a run keeps a weight cache, and its downloads too."""

import shutil
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple

from fsdpqlora.errors import UserError
from fsdpqlora.system.resources import GIB
from fsdpqlora.weights.cache.listing import weights_folder

SPARE_SHARE = 0.02  # for the error of the estimates


class Storage(NamedTuple):
    caches: bool
    keeps_sources: bool  # or else the downloads go into the entry, and are deleted as they are quantized


NO_CACHE = Storage(caches=False, keeps_sources=True)


class DiskNeed(NamedTuple):
    folder: Path
    size: int


class Needs(NamedTuple):
    """Lists what is still to be written."""

    cache: int
    download: DiskNeed  # into the hub's cache
    few_sources: int  # the most that lies in the entry at once, if downloads are deleted as they are quantized
    outputs: DiskNeed  # such as checkpoints
    merged: int  # what a later `merge` writes beside the outputs. `merge --gguf` needs twice that


def choose_storage(setting: Literal["auto"] | bool, is_worthwhile: bool, needs: Needs, name: str) -> Storage:
    """With `auto`, even a small model is cached if only the cache fits. Sources stay if `merge --gguf` still fits."""
    if setting is False:
        return NO_CACHE
    least = DiskNeed(weights_folder(), needs.cache + needs.few_sources)
    cache = least._replace(size=needs.cache)
    download_fits = fits(needs.download)
    if setting == "auto" and download_fits and not (is_worthwhile and fits(least, needs.outputs)):
        return NO_CACHE
    if fits(least):
        competes = _disk_of(needs.outputs.folder) == _disk_of(needs.download.folder)
        later = needs.outputs._replace(size=needs.outputs.size + 2 * needs.merged if competes else 0)
        return Storage(True, keeps_sources=not needs.download.size or fits(cache, needs.download, later))
    if fits(cache, needs.download):  # the hub's cache is on another disk
        return Storage(True, keeps_sources=True)
    if setting == "auto" and needs.download.size <= least.size:
        return NO_CACHE  # the download's own check says what it needs
    raise UserError(
        f"The weight cache of {name} needs {(1 + SPARE_SHARE) * least.size / GIB:,.1f} GiB more on the disk of "
        f"{least.folder}, which has {free_bytes(least.folder) / GIB:,.1f} GiB free.",
        "Make room (`fsdpqlora cache` lists what is cached), or set XDG_CACHE_HOME and HF_HOME to a larger disk.",
    )


def fits(*needs: DiskNeed) -> bool:
    by_disk: Counter[int] = Counter()
    for folder, size in needs:
        by_disk[_disk_of(folder)] += size
    totals = ((folder, by_disk[_disk_of(folder)]) for folder, size in needs if size)
    return all((1 + SPARE_SHARE) * total <= free_bytes(folder) for folder, total in totals)


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(_existing(folder)).free


def _disk_of(folder: Path) -> int:
    return _existing(folder).stat().st_dev


def _existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
