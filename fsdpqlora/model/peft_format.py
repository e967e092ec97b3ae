"""Reads and writes adapters as PEFT's folders."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from ..atomic import replacing
from ..errors import UserError, some
from .adapters import AdapterSettings, Lora, is_named_by
from .files import read_json
from .shards import fill_from_whole
from .weights import StoredTensor, list_tensors

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
SUFFIXES = {"a": ".lora_A.weight", "b": ".lora_B.weight"}
# These change what the same tensors compute. Options that add tensors are refused by the tensors' names.
UNSUPPORTED_OPTIONS = ("rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens", "use_qalora")


def peft_tensors(adapters: dict[str, Lora]) -> dict[str, Tensor]:
    return {
        PREFIX + name + SUFFIXES[attribute]: parameter
        for name, adapter in adapters.items()
        for attribute, parameter in adapter.named_parameters()
    }


def peft_config(settings: AdapterSettings, adapted: list[str], all_modules: list[str], base: str) -> dict[str, Any]:
    short = sorted({name.rpartition(".")[2] for name in adapted})
    selected_by_short = {name for name in all_modules if any(is_named_by(name, target) for target in short)}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": settings.rank,
        "lora_alpha": int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        "lora_dropout": settings.dropout,
        "target_modules": short if selected_by_short == set(adapted) else adapted,
        "bias": "none",
        "inference_mode": True,
    }


def write_adapter(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    with replacing(folder / WEIGHTS_FILE) as file:
        save_file(tensors, file, metadata={"format": "pt"})
    with replacing(folder / CONFIG_FILE) as file:
        file.write_text(json.dumps(config, indent=2) + "\n")


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    settings: AdapterSettings
    tensors: dict[str, StoredTensor]

    @classmethod
    def open(cls, name: str, dropout: float) -> "SavedAdapter":
        folder = Path(name).expanduser()
        for file in (CONFIG_FILE, WEIGHTS_FILE):
            if not (folder / file).is_file():
                raise UserError(f"--init_adapter {name} has no {file}. Give the folder of a PEFT adapter.")
        config, tensors = read_json(folder / CONFIG_FILE), list_tensors([folder / WEIGHTS_FILE])
        rank, alpha = config.get("r"), config.get("lora_alpha")
        if config.get("peft_type") != "LORA" or not isinstance(rank, int) or not isinstance(alpha, int | float):
            raise UserError(f"--init_adapter {name} is not a LoRA adapter with r and lora_alpha. Give one that is.")
        if used := [option for option in UNSUPPORTED_OPTIONS if config.get(option)]:
            raise UserError(f"--init_adapter {name} uses {some(used)}, which is not supported. Give a plain adapter.")
        if config.get("use_rslora"):
            alpha *= math.sqrt(rank)  # the same scale, in plain LoRA's terms
        suffix = SUFFIXES["a"]
        targets = tuple(key.removeprefix(PREFIX).removesuffix(suffix) for key in tensors if key.endswith(suffix))
        return cls(folder, AdapterSettings(rank, alpha, dropout, targets), tensors)

    def check_fits(self, wanted: dict[str, Tensor]) -> None:
        if odd := wanted.keys() ^ self.tensors.keys():
            raise UserError(f"--init_adapter {self.folder} is no plain LoRA adapter: {some(odd)} has no counterpart.")
        for key, parameter in wanted.items():
            if self.tensors[key].shape != parameter.shape:
                raise UserError(
                    f"{key} in --init_adapter {self.folder} has the shape {self.tensors[key].shape}, "
                    f"not {tuple(parameter.shape)}. Give an adapter that was trained on this model."
                )

    def fill(self, wanted: dict[str, Tensor]) -> None:
        for key, parameter in wanted.items():
            fill_from_whole(parameter, self.tensors[key].read(range(parameter.numel())).view(parameter.shape))
