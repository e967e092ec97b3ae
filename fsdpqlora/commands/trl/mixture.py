"""Translates the `datasets:` list of TRL's YAML into our flags."""

from pathlib import Path
from typing import Any

from fsdpqlora.config.types import listed
from fsdpqlora.errors import UserError, short_list

KEYS = {"path", "name", "data_dir", "data_files", "split", "columns", "fraction"}
BUILDERS = ("json", "csv", "parquet", "arrow")  # `datasets` takes these as the path of local files


def from_mixture(entries: Any, notes: list[str]) -> dict[str, Any]:
    """Returns the flags for a `datasets:` list, which replaces --dataset_name as it does in TRL."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and "path" in entry for entry in entries):
        raise UserError("datasets must be a list in a --config file, and each of its entries needs a path.")
    if unknown := {key for entry in entries for key in entry} - KEYS:
        raise UserError(f"An entry of datasets has {short_list(unknown)}. Valid keys: {short_list(KEYS, len(KEYS))}.")
    names, configs, splits = zip(*(source for entry in entries for source in _sources(entry)), strict=True)
    flags: dict[str, Any] = {"dataset_name": list(names) if names[1:] else names[0]}
    flags["dataset_config"] = configs[0]
    if len(configs) > 1 and any(configs):
        flags["dataset_config"] = [config or "default" for config in configs]
    flags["dataset_train_split"] = None if set(splits) == {"train"} else list(splits)
    fractions = [entry.get("fraction") for entry in entries]
    if any(fractions) and len(names) > 1:
        if not all(fractions) or len(names) != len(entries):
            raise UserError("If any entry of datasets has a fraction, each needs a fraction and a single file or glob.")
        notes.append("The fractions are kept by repeating the smaller datasets, where TRL would cut the larger ones.")
        flags["dataset_weights"] = fractions
    return flags | _columns(entries)


def _sources(entry: dict[str, Any]) -> list[tuple[str, str | None, str]]:
    """Returns the name, the config and the split of each source in an entry."""
    split = entry.get("split") or "train"
    files = entry.get("data_files")
    folder = entry.get("data_dir")
    if not files and not folder:
        return [(entry["path"], entry.get("name"), split)]
    if entry["path"] not in BUILDERS and not Path(entry["path"]).is_dir():
        raise UserError(f"data_files and data_dir are not supported for {entry['path']}.", "Pass a name and a split.")
    root = Path("" if entry["path"] in BUILDERS else entry["path"], folder or "")
    if not files:
        return [(str(root), None, split)]
    by_split = files if isinstance(files, dict) else {"train": files}
    chosen = by_split.get(split)
    if not chosen:
        raise UserError(f"The data_files of {entry['path']} have no split {split}.")
    return [(str(root / file), None, "train") for file in listed(chosen)]


def _columns(entries: list[dict[str, Any]]) -> dict[str, Any]:
    chosen = {frozenset(entry.get("columns") or ()) - {"tools", "chat_template_kwargs"} for entry in entries}
    if chosen <= {frozenset(), frozenset({"prompt", "completion"})}:  # these columns have priority anyway
        return {}
    columns, *others = chosen
    if not others and len(columns) == 1:
        return {"text_column": next(iter(columns))}
    raise UserError("In datasets, columns is supported only if every entry names the same single column.", "Remove it.")
