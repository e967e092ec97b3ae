"""Removes host names from a result that leaves the machine, and shortens each path in it to its base name."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsdpqlora.config.metric_names import CODE_FLAGS
from fsdpqlora.config.types import listed
from fsdpqlora.data.readers.file_names import COMPRESSIONS, SUFFIXES
from fsdpqlora.runs.file_names import REFERENCE, ROLLOUTS, SAMPLES
from fsdpqlora.runs.own_files import own_files
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.files import names_in
from fsdpqlora.system.shell import shell_word

PATH_OR_HUB_ID_FLAGS = ("model_name", "tokenizer_name", "llama_pro_path", "dataset", "eval_dataset", "chat_template")
PATH_FLAGS = (*PATH_OR_HUB_ID_FLAGS, "init_adapter", "output_dir", "profiling_output", *CODE_FLAGS, "database")
FILE_SUFFIXES = (*SUFFIXES, *COMPRESSIONS, ".jinja")
# Libraries record in these files the path that they loaded a model from.
DESCRIPTIONS = ("adapter_config.json", "llama_pro_config.json", "config.json", "tokenizer_config.json")


def public_flags(flags: dict[str, Any], hub_ids: Collection[str] | None = None) -> dict[str, Any]:
    hub_ids = _hub_ids_in(flags) if hub_ids is None else hub_ids
    return flags | {flag: _base_name(flags[flag], hub_ids) for flag in PATH_FLAGS} | {"master_addr": None}


def public_record(record: RunRecord) -> RunRecord:
    hub_ids = _hub_ids_of(record)
    config = replace(record.config, **public_flags(vars(record.config), hub_ids))
    base = _base_name(record.base_model, hub_ids)
    return replace(record, config=config, base_model=base, ranks=[], card_checksums=[])


def without_paths_in(card: str, record: RunRecord, repository: str) -> str:
    """Returns the card with the run's paths shortened to base names, including in text that the user has added."""
    kept = {*_hub_ids_of(record), repository}
    values = [record.base_model, *(getattr(record.config, flag) for flag in PATH_FLAGS)]
    paths = {path for value in values for path in listed(value) if path}
    for path in sorted(paths, key=len, reverse=True):
        if (name := _base_name(path, kept)) == path:
            continue
        for spelling in (repr, shell_word, shlex.quote, str):
            # A relative path may also be a part of a hub id, as `me/base` is of `acme/base-7b`.
            whole = r"{}" if os.path.isabs(path) else r"(?<![\w.-]){}(?!\.?[\w-])"
            card = re.sub(whole.format(re.escape(spelling(path))), spelling(name).replace("\\", r"\\"), card)
    return card


@contextmanager
def public_copy(folder: Path, record: RunRecord, card: str) -> Iterator[Path]:
    """Yields a temporary folder with redacted copies of the run's files. Files that need no change are symlinks."""
    hub_ids = _hub_ids_of(record)
    with tempfile.TemporaryDirectory(prefix="fsdpqlora-") as scratch:
        copy = Path(scratch)
        for path in own_files(folder, record.files):
            if path.name.startswith(".") or path.name in ("run.json", "README.md", REFERENCE, SAMPLES, ROLLOUTS):
                continue
            target = copy / path.relative_to(folder)
            target.parent.mkdir(exist_ok=True)
            content = json.loads(path.read_bytes()) if path.name in DESCRIPTIONS else None
            if (public := _without_paths(content, hub_ids)) != content:
                target.write_text(json.dumps(public, indent=2) + "\n")
            else:
                target.symlink_to(path.resolve())
        (copy / "README.md").write_text(card, encoding="utf-8")
        published = public_record(record).as_json() | {"files": [*names_in(copy), "run.json"]}
        (copy / "run.json").write_text(json.dumps(published, indent=2) + "\n")
        yield copy


def _without_paths(content: Any, hub_ids: Collection[str]) -> Any:
    if not isinstance(content, dict):
        return content
    return {
        key: _base_name(value, hub_ids) if key.endswith(("_path", "_file")) else _without_paths(value, hub_ids)
        for key, value in content.items()
    }


def _base_name(value: Any, hub_ids: Collection[str]) -> Any:
    if isinstance(value, list):
        return [_base_name(each, hub_ids) for each in value]
    if not isinstance(value, str) or value in hub_ids:
        return value
    return Path(value).name or value


def _hub_ids_in(flags: dict[str, Any]) -> set[str]:
    """Returns the flag values that have the form `owner/name` and are not paths (`data/rows.csv` is a path)."""
    return {
        value
        for flag in PATH_OR_HUB_ID_FLAGS
        for value in listed(flags[flag])
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", value)
        and not value.lower().endswith(FILE_SUFFIXES)
        and not os.path.lexists(value)
    }


def _hub_ids_of(record: RunRecord) -> set[str]:
    """Returns the hub ids that a run names. Only a base model from the hub has a commit."""
    config = vars(record.config)
    base = {record.base_model, config["llama_pro_path"] or config["model_name"]}
    return _hub_ids_in(config) | base if record.model_commit else _hub_ids_in(config) - base
