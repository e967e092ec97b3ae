"""Fills in the flags that a second stage takes from its `--init_adapter`. Nothing here imports torch."""

from pathlib import Path
from typing import Any

from fsdpqlora.config.flags import Config, DataFlags, explicit_flags, is_non_default
from fsdpqlora.errors import UserError
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.runs.record import RunRecord, read_record
from fsdpqlora.system.files import read_json

TOKENIZER_FLAGS = ("tokenizer_name", "add_tokens", "eos_token")
QUANTIZATION_FLAGS = ("train_type", "n_bits", "double_quant")


def with_first_stage(config: Config) -> Config:
    """Returns the config with the adapter's base model, tokenizer and template kwargs. Explicit flags win."""
    if not config.init_adapter or (not config.overwrite and RunFolder(folder_of(config)).holds_work()):
        return config  # a run that resumes has its own settings, and its adapter may be gone
    explicit = explicit_flags(config)
    folder = Path(config.init_adapter).expanduser()
    record = read_record(folder)
    kept = list(TOKENIZER_FLAGS) if "tokenizer_name" not in explicit else []
    kept.append("max_image_tokens")
    if keeps_template(config):
        kept.append("chat_template_kwargs")
    if not explicit.keys() & {"model_name", "train_type"}:  # the base model includes its quantization
        kept += QUANTIZATION_FLAGS
    flags = {flag: getattr(record.config, flag) for flag in kept if record and is_non_default(record.config, flag)}
    if "model_name" not in explicit:
        flags |= _base_of(folder, record)
    return Config(**flags | explicit)


def keeps_template(config: DataFlags) -> bool:
    """Returns whether the flags leave the first stage's template in use."""
    return config.prompt_format in ("auto", "trl") and not config.chat_template


def _base_of(folder: Path, record: RunRecord | None) -> dict[str, Any]:
    if not (folder / "adapter_config.json").is_file():
        raise UserError(f"--init_adapter {folder} has no adapter_config.json.", "Pass the folder of a PEFT adapter.")
    adapter = read_json(folder / "adapter_config.json")
    base = record.base_model if record else adapter.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise UserError(f"--init_adapter {folder} does not name its base model.", "Pass it as --model_name.")
    if Path(base).expanduser().is_dir():
        return {"model_name": base}
    was_a_folder = not record.model_commit if record else base.startswith(("/", ".", "~"))
    if was_a_folder:
        raise UserError(
            f"--init_adapter {folder} was trained on the folder {base}, which is not here.",
            "Pass the base model's current location as --model_name.",
        )
    return {"model_name": base, "revision": record.model_commit if record else adapter.get("revision")}
