"""Reads and writes adapter folders in PEFT's format."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fsdpqlora.checkpoint.format import is_checkpoint, trained_tensors
from fsdpqlora.distributed.dtensor import copy_local_shard
from fsdpqlora.errors import UserError, short_list
from fsdpqlora.model.adapters.apply import adapter_kinds
from fsdpqlora.model.adapters.experts import ExpertLora, ExpertSettings
from fsdpqlora.model.adapters.lora import AdapterSettings, Lora
from fsdpqlora.model.adapters.targets import is_named_by
from fsdpqlora.model.adapters.trainable_tokens import TrainableTokens
from fsdpqlora.model.hf.modules import is_transposed
from fsdpqlora.model.hf.vision_language import SavedNames
from fsdpqlora.system.files import read_json
from fsdpqlora.system.shell import shell_command, shell_word
from fsdpqlora.weights.lazy import LazyStateDict, read_full
from fsdpqlora.weights.readers import list_tensors
from fsdpqlora.weights.writer import save_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
ROWS = TrainableTokens.peft_names["rows"]
# These options change what the tensors compute, and PEFT cannot merge them. `_why_unsupported` catches added tensors.
UNSUPPORTED_OPTIONS = ("layer_replication", "alora_invocation_tokens", "use_qalora")
INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
PEFT_MERGE_SCRIPT = (
    "import sys, peft, transformers; adapter, tokenizer, merged = sys.argv[1:]; "
    "peft.AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().save_pretrained(merged); "
    "transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(merged)"
)


def must_be_merged(folder: Path, reason: str) -> UserError:
    """Returns the error for an adapter that only PEFT can apply, with the command that merges it into its base."""
    adapter = folder.resolve()
    has_tokenizer = (adapter / "tokenizer_config.json").exists()
    tokenizer = adapter if has_tokenizer else read_json(adapter / CONFIG_FILE).get("base_model_name_or_path") or "BASE"
    command = shell_command(["python", "-c", PEFT_MERGE_SCRIPT, str(adapter), str(tokenizer), f"{adapter}-merged"])
    return UserError(
        f"--init_adapter {folder} {reason}, so its training cannot be continued here.",
        "Merge it into its base first, which needs `pip install peft` and RAM for the whole model. Then pass "
        f"--model_name {shell_word(f'{adapter}-merged')} instead of --init_adapter. To merge: {command}",
    )


def peft_tensors(parts: dict[str, Lora | ExpertLora | TrainableTokens]) -> dict[str, Tensor]:
    return {
        PREFIX + name + part.peft_names[attribute]: parameter
        for name, part in parts.items()
        for attribute, parameter in part.named_parameters()
    }


def peft_config(model: Any, settings: AdapterSettings, targets: list[str]) -> dict[str, Any]:
    """Returns the content of adapter_config.json, for the model as transformers built it."""
    short = sorted({name.rpartition(".")[2] for name in targets})
    # Weights count too: PEFT takes a short name such as `down_proj` to mean an MoE's fused experts as well.
    names = [*dict(model.named_modules()), *dict(model.named_parameters())]
    selected_by_short = {name for name in names if any(is_named_by(name, target) for target in short)}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": settings.rank,
        "lora_alpha": int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        "lora_dropout": settings.dropout,
        **{kind.peft_switch: kind is settings.kind for kind in adapter_kinds().values() if kind.peft_switch},
        "target_modules": short if selected_by_short == set(targets) else targets,
        "fan_in_fan_out": bool(targets) and all(is_transposed(model.get_submodule(name)) for name in targets),
        "bias": "none",
        "inference_mode": True,
    }


def write_adapter(folder: Path, tensors: dict[str, Tensor], saved_names: SavedNames) -> None:
    named = {PREFIX + saved_names.name(key.removeprefix(PREFIX)): tensor for key, tensor in tensors.items()}
    save_tensors(named, folder / WEIGHTS_FILE)


def _why_unsupported(config: dict[str, Any], targets: tuple[str, ...], tensors: LazyStateDict) -> str | None:
    for option in ("rank_pattern", "alpha_pattern"):  # a pattern that matches only an MoE's experts is allowed
        if any(re.fullmatch(rf"(.*\.)?({key})", name) for key in config.get(option) or () for name in targets):
            return f"uses {option}"
    init = str(config.get("init_lora_weights"))
    if init.lower().startswith(INITS_THAT_CHANGE_THE_BASE):
        return f"began with {init}, which changes the base model"
    known = (ROWS, *(suffix for kind in adapter_kinds().values() for suffix in kind.peft_names.values()))
    if others := [key.removeprefix(PREFIX) for key in tensors if not key.endswith(known)]:
        return f"{'uses modules_to_save and ' if config.get('modules_to_save') else ''}holds {short_list(others)}"
    return None


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    settings: AdapterSettings
    token_ids: list[int]
    tensors: LazyStateDict

    @classmethod
    def open(cls, name: str, dropout: float) -> "SavedAdapter":
        folder = Path(name).expanduser()
        for file in [CONFIG_FILE] if is_checkpoint(folder) else [CONFIG_FILE, WEIGHTS_FILE]:
            if not (folder / file).is_file():
                raise UserError(f"--init_adapter {name} has no {file}.", "Pass the folder of a PEFT adapter.")
        tensors = trained_tensors(folder) if is_checkpoint(folder) else list_tensors([folder / WEIGHTS_FILE])
        config = read_json(folder / CONFIG_FILE)
        rank = config.get("r")
        alpha = config.get("lora_alpha")
        # Methods that learn a prompt have no weights to merge.
        if (method := config.get("peft_type")) not in ("LORA", None) and "target_modules" in config:
            raise must_be_merged(folder, f"is no LoRA adapter, but {method}")
        if method != "LORA" or not isinstance(rank, int) or not isinstance(alpha, int | float):
            raise UserError(f"--init_adapter {name} is not a LoRA adapter with r and lora_alpha.", "Pass one that is.")
        suffix = Lora.peft_names["a"]
        targets = tuple(key.removeprefix(PREFIX).removesuffix(suffix) for key in tensors if key.endswith(suffix))
        if used := [option for option in UNSUPPORTED_OPTIONS if config.get(option)]:
            raise UserError(
                f"--init_adapter {name} uses {short_list(used)}, which is not supported.", "Pass a plain adapter."
            )
        if reason := _why_unsupported(config, targets, tensors):
            raise must_be_merged(folder, reason)
        if config.get("use_rslora"):
            alpha *= math.sqrt(rank)  # the same scale, in plain LoRA's terms
        ids = config.get("trainable_token_indices") or []
        kind = next((kind for kind in adapter_kinds().values() if config.get(kind.peft_switch or "")), Lora)
        settings = AdapterSettings(rank, alpha, dropout, targets, kind, ExpertSettings.read(config))
        return cls(folder, settings, next(iter(ids.values())) if isinstance(ids, dict) else ids, tensors)

    def with_model_names(self, saved_names: SavedNames) -> "SavedAdapter":
        tensors = {PREFIX + saved_names.our_name(key.removeprefix(PREFIX)): each for key, each in self.tensors.items()}
        settings = replace(self.settings, targets=tuple(map(saved_names.our_name, self.settings.targets)))
        return replace(self, settings=settings, tensors=tensors)

    def token_names(self) -> list[str] | None:
        """Returns the tokens of `token_ids`, if the folder's tokenizer has them all."""
        path = self.folder / "tokenizer.json"
        added_tokens = read_json(path).get("added_tokens", []) if path.exists() else []
        added = {token["id"]: token["content"] for token in added_tokens}
        return [added[token] for token in self.token_ids] if added.keys() >= set(self.token_ids) else None

    def check_fits(self, wanted: dict[str, Tensor]) -> None:
        """Refuses tensors that do not match the model's. The adapter may lack token rows, which then start afresh."""
        needed = {key for key in wanted if self.token_ids or not key.endswith(ROWS)}
        if unmatched := needed ^ self.tensors.keys():
            raise UserError(f"--init_adapter {self.folder} and the model do not both have {short_list(unmatched)}.")
        for key, source in self.tensors.items():
            if source.shape != wanted[key].shape:
                raise UserError(
                    f"{key} in --init_adapter {self.folder} has the shape {source.shape}, not "
                    f"{tuple(wanted[key].shape)}.",
                    "Pass an adapter that was trained on this model.",
                )

    def fill(self, wanted: dict[str, Tensor]) -> None:
        for key, source in self.tensors.items():
            copy_local_shard(wanted[key], read_full(source))
