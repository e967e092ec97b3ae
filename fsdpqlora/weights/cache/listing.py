"""Finds the weight cache's entries. Nothing here imports torch."""

from pathlib import Path
from typing import Any

from fsdpqlora.system.files import cache_folder, read_json_or_empty

MANIFEST = "manifest.json"


def weights_folder() -> Path:
    return cache_folder() / "weights"


def entries() -> dict[Path, dict[str, Any]]:
    """Returns each entry's manifest by its folder."""
    return {path.parent: read_json_or_empty(path) for path in weights_folder().glob(f"*/{MANIFEST}")}


def cached_source_files(name: str, commit: str) -> set[str]:
    """Returns the weight files of a model on the hub that an entry stands in for."""
    manifests = (each for each in entries().values() if (each.get("model"), each.get("revision")) == (name, commit))
    return {file for manifest in manifests for file in manifest.get("source", ())}
