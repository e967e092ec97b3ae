"""Converts the earlier file formats to current settings. No other module knows about an earlier format."""

import hashlib
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsdpqlora.config.flags import Flags
from fsdpqlora.config.recipes import RECIPES
from fsdpqlora.errors import UserError
from fsdpqlora.runs.file_names import MANIFEST, SIGNATURE, WEIGHTS, own_code
from fsdpqlora.system.files import read_json_or_empty

FORMAT_VERSION = 4  # of run.json
CHECKPOINT_VERSION = 2  # of checkpoint.json
# Format 1's defaults, where they differ from today's.
FORMAT_1_ADAPTER = {"lora_rank": 64, "lora_alpha": 16, "lora_dropout": 0.1}
FORMAT_1_DEFAULTS = FORMAT_1_ADAPTER | {"lr_scheduler": "constant"}
# These values reproduce what runs did before each flag existed, which differs from the flag's default.
PRE_FLAG_VALUES = {"template_tokens": "none", "objective": "sft", "reasoning_column": "any", "check_columns": False}
UNLISTED_MERGE_FILES = re.compile(
    r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|README\.md|chat_template\.jinja|tokenizer\.json"
    r"|((generation|tokenizer|processor|preprocessor)_)?config\.json"
)


def is_run_json(content: dict[str, Any]) -> bool:
    return isinstance(content.get("format_version"), int) and isinstance(content.get("config"), dict)


def read_run_json(folder: Path) -> dict[str, Any]:
    """Returns the folder's `run.json` in the current format, or an empty dict if fsdpqlora wrote none."""
    record = read_json_or_empty(folder / "run.json")
    _refuse_later_format(record, FORMAT_VERSION, folder)
    if not is_run_json(record):
        return {}
    record = migrate(record, folder)
    return record if "files" in record else record | {"files": _files_of_format_1(folder, record)}


def migrate(record: dict[str, Any], name: Path) -> dict[str, Any]:
    _refuse_later_format(record, FORMAT_VERSION, name)
    for version, upgrade in enumerate((_from_format_1, _from_format_2, _from_format_3), start=1):
        if record["format_version"] == version:
            record = upgrade(record) | {"format_version": version + 1}
    return record | {"config": _defaults() | record["config"]}


def migrate_manifest(manifest: dict[str, Any], name: Path) -> dict[str, Any]:
    """Brings a `checkpoint.json` up to date. Format 1 counted only the skipped steps that led up to the checkpoint."""
    _refuse_later_format(manifest, CHECKPOINT_VERSION, name)
    if manifest["format_version"] == 1:
        guard = manifest["state"]["guard"]
        skips = guard.pop("skips_in_a_row")
        guard["recent_skips"] = [True] * skips
        guard["first_suspect_step"] = manifest["state"]["step"] - skips if skips and guard["updates"] else None
    return manifest


def find_folder(settings: dict[str, Any], explicit: dict[str, Any], named_after: Callable[..., Path]) -> Path:
    """Returns `named_after(settings)`, unless an earlier release began this run under another name."""
    if settings.get("prompt_format") == "trl":  # `sft`, `dpo` and `kto` did not pass this flag in format 2
        others = {flag: value for flag, value in settings.items() if flag != "prompt_format"}
        if read_run_json(earlier := find_folder(others, explicit, named_after)):
            return earlier
    # Format 1 left its own defaults out of the name.
    changed = {flag: value for flag, value in explicit.items() if flag in FORMAT_1_DEFAULTS}
    merged = settings | changed
    old = named_after({flag: value for flag, value in merged.items() if value != FORMAT_1_DEFAULTS.get(flag)})
    new = named_after(settings)
    in_old, in_new = (read_run_json(folder).get("config") for folder in (old, new))
    if in_old and changed.items() <= in_old.items():
        return old
    return old if in_new and not changed.items() <= in_new.items() else new  # an old run may have today's name


def fingerprint_like(recorded: str, tensors: dict[str, Any], fingerprint: Callable[..., str]) -> str:
    """Hashes lazy tensors in the way that `recorded` was hashed. Format 1 sampled fewer tensors, and had no prefix."""
    if ":" in recorded:
        return fingerprint(tensors)
    digest = hashlib.sha256()
    names = sorted(name for name, source in tensors.items() if len(source.shape) > 1)
    for source in (tensors[name] for name in names[:: max(1, len(names) // 16)]):
        digest.update(str(source.read(range(min(64, math.prod(source.shape)))).float().tolist()).encode())
    return digest.hexdigest()


def files_of_unlisted_merge(folder: Path) -> list[Path]:
    """Finds a merged model's files by their names, because the first release kept no list of them."""
    code = own_code(folder)
    return [path for path in folder.iterdir() if UNLISTED_MERGE_FILES.fullmatch(path.name) or path.name in code]


def unlisted_checksums(files: dict[str, Path], listing: Path, checksums: Callable[[Path], Any]) -> dict[str, Any]:
    """Returns checksums for a merge of format 2, which listed none. A file newer than the listing has been edited."""
    return {name: checksums(path) for name, path in files.items() if path.stat().st_mtime <= listing.stat().st_mtime}


def _refuse_later_format(content: dict[str, Any], latest: int, name: Path) -> None:
    if isinstance(version := content.get("format_version"), int) and version > latest:
        raise UserError(f"{name} was written by a later release of fsdpqlora.", "Upgrade to open it.")


def _defaults() -> dict[str, Any]:
    """Returns the values for flags that a run's release did not have."""
    return vars(Flags()) | PRE_FLAG_VALUES


def _from_format_3(record: dict[str, Any]) -> dict[str, Any]:
    config = _defaults() | record["config"]
    # Format 1's default was one example per rank, so a batch size of 1 need not have been explicit.
    was_explicit = config["batch_size"] not in ("auto", 1) or config["gradient_accumulation_steps"] > 1
    record = {"rows_per_step_typed": was_explicit} | record
    # Such a run had no adapters on experts and no balancing loss. Its record already says what it quantized.
    if record.pop("predates_grouped_experts", True):
        config["router_aux_loss_coef"] = 0.0
        config["expert_lora_rank"] = 0 if RECIPES[config["train_type"]].adapter else None
    return record | {"config": config}


def _from_format_2(record: dict[str, Any]) -> dict[str, Any]:
    """Writes format 2's behaviour as settings, wherever today's defaults would make another run."""
    config = _defaults() | record["config"]
    if config["prompt_format"] == "auto":
        config["prompt_format"] = _format_2_prompt_format(config, record.get("prompt_formats", []))
    if config["eval_fraction"]:
        config["eval_grouping"] = "examples"
    if config["eval_steps"] is None and (config["eval_dataset"] or config["eval_split"] or config["eval_fraction"]):
        config["eval_steps"] = "never"
    if config["wd"] and not RECIPES[config["train_type"]].adapter:
        config["decay_norms_and_biases"] = True
    if config["apply_gradient_clipping"] is False:  # --grad_norm then had no effect, and would now be refused
        config["grad_norm"] = None
    return record | {"config": config}


def _format_2_prompt_format(config: dict[str, Any], formats: list[str]) -> str:
    if config["init_adapter"] and formats in (["chat"], ["plain"], ["alpaca"]):
        return formats[0]  # `auto` would now take the adapter's format
    if formats == ["plain"] and not config["eval_dataset"]:
        return "plain"  # `auto` would now take the format of a model that was itself tuned without a template
    may_have_raw_rows = "raw" in formats or ("chat" in formats and config["eval_dataset"])
    return "trl" if may_have_raw_rows else "auto"


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Fills in format 1's defaults, which were not today's. It recorded an unset flag as null."""
    config = _defaults() | FORMAT_1_DEFAULTS | {"reasoning_column": None} | record["config"]  # it read no such column
    defaults = _format_1_optimizer(config) | {"rows_per_step": record.get("rows_per_step")}
    config |= {flag: default for flag, default in defaults.items() if config[flag] is None}
    if not RECIPES[config["train_type"]].adapter:  # the adapter flags had no effect, and would now be refused
        config |= {flag: getattr(Flags, flag) for flag in FORMAT_1_ADAPTER}
    return {"result_steps": record.get("steps")} | record | {"config": config}  # early records lack this key


def _format_1_optimizer(config: dict[str, Any]) -> dict[str, Any]:
    optimizer = config["optimizer"].removeprefix("fused_")
    schedule = config["lr_scheduler"]
    defaults = {"wd": 0.0, "apply_gradient_clipping": config["grad_norm"] is not None}
    if config["apply_gradient_clipping"]:
        defaults["grad_norm"] = 0.3
    if optimizer == "adamw":
        defaults |= {"wd": 0.1, "adam_beta1": 0.9, "adam_beta2": 0.95, "adam_epsilon": 1e-5}
    if optimizer == "adam":
        defaults |= {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}
    if config["lr_warmup_steps"] is None:
        defaults["warmup_ratio"] = 0.0 if schedule == "constant" else 0.1
    if schedule != "constant":
        defaults["min_lr_ratio"] = 0.1 if schedule == "cosine" else 0.0
    return defaults


def _files_of_format_1(folder: Path, record: dict[str, Any]) -> list[str]:
    """Returns a run's files by the exact names that format 1 wrote, because format 1 kept no list."""
    config = record["config"]
    recipe = RECIPES[config["train_type"]]
    names = ["run.json", "metrics.jsonl", "loss.png", *([".wandb-step"] if config["log_to"] == "wandb" else [])]
    with suppress(OSError):
        names += ["README.md"] if SIGNATURE.encode() in (folder / "README.md").read_bytes() else []
    # Any weights here are the run's: format 1 refused to start beside others, and a failed export recorded no step.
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
