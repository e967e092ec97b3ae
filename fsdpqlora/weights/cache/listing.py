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


def commit_marker(entry: Path, commit: str) -> Path:
    """Names the empty file which says that the entry is complete, and has the weights of this commit on the hub."""
    return entry / f"{commit}.commit"


def cached_source_files(name: str, commit: str) -> dict[str, str]:
    """Returns the hashes of the weight files that a complete entry stands in for, by their names."""
    for entry, manifest in entries().items():
        if manifest.get("model") == name and commit_marker(entry, commit).exists():
            return manifest.get("source", {})
    return {}
