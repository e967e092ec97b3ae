"""Knows which files in a folder a run has written. It replaces, deletes and publishes no others."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsdpqlora.config.migrations import migrate
from fsdpqlora.config.recipes import RECIPES
from fsdpqlora.system.files import read_json_or_empty

SIGNATURE = "Trained with fsdpqlora"  # in each card of ours
MANIFEST = "checkpoint.json"
REFERENCE = "reference.npz"
# The run's own account of itself, which grows while it trains. All else that it writes is its result.
LOGS = ("run.json", "metrics.jsonl", "loss.png", ".wandb-step", REFERENCE)
# Loaders look for weights under these names.
WEIGHTS = re.compile(
    r"(adapter_model|llama_pro_blocks|model|pytorch_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
)
Record = dict[str, Any]


def read_record(folder: Path) -> Record:
    """Returns `run.json` in the present format, or nothing if the folder has none of ours."""
    record = read_json_or_empty(folder / "run.json")
    if not isinstance(record.get("format_version"), int):
        return {}
    record = migrate(record, folder)
    if "config" not in record:
        return {}
    return record if "files" in record else record | {"files": _files_of_format_1(folder, record)}


def own_files(folder: Path, record: Record) -> list[Path]:
    """Returns the listed files that are there. A record from anywhere names nothing outside its folder."""
    names = (name for name in record.get("files", ()) if not os.path.isabs(name) and ".." not in Path(name).parts)
    return [folder / name for name in names if (folder / name).is_file()]


def holds_a_result(folder: Path, record: Record) -> bool:
    return any(WEIGHTS.fullmatch(path.name) for path in own_files(folder, record))


def is_a_checkpoint_of_ours(folder: Path) -> bool:
    return "checksum" in read_json_or_empty(folder / MANIFEST) or bool(read_record(folder))


def others_in(folder: Path) -> list[Path]:
    """Returns what someone else has put into a checkpoint or into best/."""
    listed = read_json_or_empty(folder / MANIFEST).get("files") or read_record(folder).get("files", ())
    ours = {Path(name).parts[0] for name in (*listed, "run.json", MANIFEST, ".metadata")}
    return [path for path in folder.iterdir() if path.name not in ours and path.suffix != ".distcp"]


def checksum_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def has_been_edited(card: Path, record: Record) -> bool:
    return card.exists() and checksum_of(card.read_bytes()) not in record.get("card_checksums", ())


def own_code(folder: Path) -> set[str]:
    """Returns the modules that a model or tokenizer brings: those of its `auto_map`, and what they import."""
    maps = [read_json_or_empty(folder / name).get("auto_map") for name in ("config.json", "tokenizer_config.json")]
    modules = {folder / f"{module}.py" for module in re.findall(r'([\w-]+)\.\w+"', json.dumps(maps))}
    for module in list(modules):
        from transformers.dynamic_module_utils import get_relative_import_files

        with suppress(OSError):
            modules |= set(map(Path, get_relative_import_files(module)))
    return {module.name for module in modules if module.is_file()}


def _files_of_format_1(folder: Path, record: Record) -> list[str]:
    """Finds them by the exact names that format 1 wrote for such a run, as it kept no list."""
    config = record["config"]
    recipe = RECIPES[record["config"]["train_type"]]
    names = ["run.json", "metrics.jsonl", "loss.png", *([".wandb-step"] if config["log_to"] == "wandb" else [])]
    with suppress(OSError):
        names += ["README.md"] if SIGNATURE.encode() in (folder / "README.md").read_bytes() else []
    # It would not start beside another's weights, and an export that broke off left no step on record.
    if record["result_steps"] is None and not any(map(WEIGHTS.fullmatch, os.listdir(folder))):
        return [name for name in names if (folder / name).is_file()]
    if recipe.adapter:
        names += ["adapter_model.safetensors", "adapter_config.json"]
    else:
        stem = "llama_pro_blocks" if recipe.adds_layers else "model"
        index = f"{stem}.safetensors.index.json"
        names += [f"{stem}.safetensors", index, *set(read_json_or_empty(folder / index).get("weight_map", {}).values())]
        names += ["llama_pro_config.json"] if recipe.adds_layers else ["config.json", "generation_config.json"]
        names += [] if recipe.adds_layers else ["preprocessor_config.json", "processor_config.json", *own_code(folder)]
    # A checkpoint has the same tokenizer, and does list its files.
    manifests = (read_json_or_empty(path).get("files", {}) for path in folder.glob(f"checkpoints/step-*/{MANIFEST}"))
    tokenizer = next(manifests, None) or ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    names += [name for name in tokenizer if not name.startswith((".", "__"))]
    return sorted(name for name in set(names) if (folder / name).is_file())
