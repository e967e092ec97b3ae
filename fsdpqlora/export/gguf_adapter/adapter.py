"""Opens a run's adapter without its base model's weights, and writes it as llama.cpp's converter needs it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.errors import UserError
from fsdpqlora.export.gguf_adapter import servable
from fsdpqlora.export.hub import find_result
from fsdpqlora.export.trained_run import TOKENIZER_FILE, base_of, result_record
from fsdpqlora.model.adapters.lora import Lora
from fsdpqlora.model.adapters.serialization import CONFIG_FILE, PREFIX, WEIGHTS_FILE, SavedAdapter
from fsdpqlora.model.hf.meta_model import has_delta_nets, init_on_meta
from fsdpqlora.model.hf.modules import is_transposed, linear_layers, linear_shape
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.hf.vision_language import SavedNames
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.atomic import write_json
from fsdpqlora.system.files import read_json
from fsdpqlora.weights.lazy import numel, read_full
from fsdpqlora.weights.writer import save_tensors


@dataclass(frozen=True)
class TrainedAdapter:
    record: RunRecord
    pretrained: Pretrained  # the base model's config, with the run's tokenizer
    base_tokenizer: Any
    saved: SavedAdapter  # by the model's names
    transposed: frozenset[str]  # the layers that store their weight as [in, out]

    @classmethod
    def open(cls, name: str, base: str | None, trust_remote_code: bool) -> "TrainedAdapter":
        """Raises a UserError unless llama.cpp can serve all of it. `base` overrides the recorded base model."""
        folder = find_result(name)
        record = result_record(folder)
        if record.config.random_weights:
            raise UserError(f"{name} was trained on --random_weights, so it has no model to use.")
        servable.check_method(record)
        saved = SavedAdapter.open(str(folder), 0)
        servable.check_tensors(saved)
        config = replace(
            ModelConfig.of(record.config, **record.quantization()),
            model_name=base or base_of(record),
            revision=None if base else record.model_commit,
            tokenizer_name=str(folder) if (folder / TOKENIZER_FILE).exists() else record.config.tokenizer_name,
            trust_remote_code=trust_remote_code,  # never read from the run's folder, which may be a stranger's
        )
        pretrained = Pretrained.open(config, description_only=True)
        servable.check_layers(saved, pretrained.hf_config.model_type)
        if pretrained.tokenizer is None:
            raise UserError(f"Neither {name} nor {pretrained.files.name} has a tokenizer.", "Copy the run again.")
        base_tokenizer = pretrained.tokenizer
        if record.config.tokenizer_name or record.config.eos_token:
            unchanged = replace(config, tokenizer_name=None, eos_token=None)
            base_tokenizer = Pretrained.open(unchanged, description_only=True).tokenizer
            servable.check_tokenizer(pretrained.tokenizer, base_tokenizer)

        model = init_on_meta(pretrained.hf_config, torch.float32, "eager", trust_remote_code)
        saved = saved.with_model_names(SavedNames.around(model, pretrained.hf_config))
        linears = linear_layers(model)
        for target in saved.settings.targets:
            a, b = (saved.tensors[key] for key in _keys(target))
            if target not in linears or linear_shape(linears[target]) != (b.shape[0], a.shape[1]):
                raise UserError(
                    f"The adapter on {target} does not fit {pretrained.files.name}.",
                    "Pass the model that it was trained on as --model_name.",
                )
        transposed = frozenset(each for each, linear in linears.items() if is_transposed(linear))
        return cls(record, pretrained, base_tokenizer, saved, transposed)

    @property
    def disk_bytes(self) -> int:
        return sum(map(numel, self.saved.tensors.values())) * torch.float32.itemsize

    def write(self, folder: Path) -> None:
        """Writes a PEFT adapter and the base model's config.json into one folder, for the converter."""
        tensors: dict[str, torch.Tensor] = {}
        for target in self.saved.settings.targets:
            keys = _keys(target)
            a, b = (read_full(self.saved.tensors[key]).float() for key in keys)
            # The converter transposes B @ A as it does the weight, although PEFT's B @ A is always [out, in].
            pair = (b.T.contiguous(), a.T.contiguous()) if target in self.transposed else (a, b)
            tensors.update(zip(keys, pair, strict=True))
        save_tensors(tensors, folder / WEIGHTS_FILE)
        write_json(folder / CONFIG_FILE, {"lora_alpha": self.saved.settings.alpha})
        config = read_json(self.pretrained.files.folder / "config.json")
        for section in (config, config.get("text_config") or {}):
            section.pop("quantization_config", None)  # the converter would try to dequantize the base
        if has_delta_nets(self.pretrained.hf_config):
            # The converter insists on a draft head, and otherwise looks for one among the base's weights.
            config.get("text_config", config)["mtp_num_hidden_layers"] = 1
        write_json(folder / "config.json", config)


def _keys(target: str) -> list[str]:
    return [PREFIX + target + Lora.peft_names[part] for part in "ab"]
