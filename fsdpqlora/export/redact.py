"""Removes host names and absolute paths from a result that leaves the machine."""

import json
import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fsdpqlora.config.types import listed
from fsdpqlora.runs.own_files import REFERENCE, Record, own_files
from fsdpqlora.system.files import names_in

PATH_FLAGS = ("model_name", "tokenizer_name", "llama_pro_path", "init_adapter", "dataset", "eval_dataset")
MORE_PATH_FLAGS = ("chat_template", "output_dir", "profiling_output")
PRIVATE = ("ranks", "card_checksums")
# Libraries note in these where they loaded a model from.
DESCRIPTIONS = ("adapter_config.json", "llama_pro_config.json", "config.json", "tokenizer_config.json")


def without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(without_folders, value))
    is_absolute = isinstance(value, str) and os.path.isabs(os.path.expanduser(value))
    return Path(value).name if is_absolute else value


def public_flags(flags: Record) -> Record:
    paths = {flag: without_folders(flags[flag]) for flag in (*PATH_FLAGS, *MORE_PATH_FLAGS)}
    return flags | paths | {"master_addr": None}


def public_record(record: Record) -> Record:
    kept = {key: value for key, value in record.items() if key not in PRIVATE}
    return kept | {"config": public_flags(record["config"]), "base_model": without_folders(record["base_model"])}


@contextmanager
def public_copy(folder: Path, record: Record, card: str) -> Iterator[Path]:
    """Yields the run's own files, in a folder that holds nothing else. Those that need no change are links."""
    with tempfile.TemporaryDirectory(prefix="fsdpqlora-") as scratch:
        copy = Path(scratch)
        for path in own_files(folder, record):
            if path.name.startswith(".") or path.name in ("run.json", "README.md", REFERENCE):
                continue
            target = copy / path.relative_to(folder)
            target.parent.mkdir(exist_ok=True)
            if path.name in DESCRIPTIONS and (content := json.loads(path.read_bytes())) != _without_paths(content):
                target.write_text(json.dumps(_without_paths(content), indent=2) + "\n")
            else:
                target.symlink_to(path.resolve())
        (copy / "README.md").write_text(_without_paths_in(card, record), encoding="utf-8")
        published = public_record(record) | {"files": [*names_in(copy), "run.json"]}
        (copy / "run.json").write_text(json.dumps(published, indent=2) + "\n")
        yield copy


def _without_paths(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    return {
        key: without_folders(value) if key.endswith(("_path", "_file")) else _without_paths(value)
        for key, value in content.items()
    }


def _without_paths_in(card: str, record: Record) -> str:
    """Removes the paths that the user may have added to a card, and those that format 1's cards named."""
    values = [record["base_model"], *(record["config"][flag] for flag in (*PATH_FLAGS, *MORE_PATH_FLAGS))]
    paths = {path for value in values for path in listed(value) if path}
    for path in sorted(paths, key=len, reverse=True):
        if (name := without_folders(path)) and name != path:
            for spelling in (repr, shlex.quote, str):
                card = card.replace(spelling(path), spelling(name))
    return card
