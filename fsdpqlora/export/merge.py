"""Merges a trained model's weights into plain tensors, one at a time and on demand."""

from typing import Any

import torch
from torch import Tensor

from fsdpqlora.kernels import reference
from fsdpqlora.kernels.grouped_reference import expert_matrix
from fsdpqlora.model.adapters.lora import Lora
from fsdpqlora.model.adapters.serialization import PREFIX, ROWS
from fsdpqlora.model.build import MetaModel, Model, assemble
from fsdpqlora.model.hf.modules import is_transposed
from fsdpqlora.model.load import LoadTarget, load_weights
from fsdpqlora.model.parallel.fsdp import allocate
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.weights.lazy import LazyTensor, chunk_ranges, numel, read_full, split_into


class MergedWeights:
    def __init__(self, spec: ModelSpec, meta_model: MetaModel, dequantize: bool, device: torch.device) -> None:
        """With `dequantize`, the frozen weights go through the run's quantizer, so they have their training values."""
        self._transposed = {name for name, module in meta_model.model.named_modules() if is_transposed(module)}
        self._model: Model = assemble(spec, meta_model)
        self._ids = spec.pretrained.added_ids
        self._device = device
        self.keeps_updates = False
        self.update: Tensor | None = None  # the adapter's part of the last weight that was read, as [out, in]
        saved = meta_model.adapter_spec.init_adapter if meta_model.adapter_spec else None
        self._added = saved.tensors if saved else meta_model.token_rows
        self._model.check_init_adapter()
        self._moe_layers = dict(zip(meta_model.experts, self._model.experts, strict=True))
        self._adapter_names = {adapter: name for name, adapter in self._model.adapters.items()}
        quantized = (target for target in self._model.load_targets if target.attribute == "codes" and dequantize)
        self._quantized = {target.name.removesuffix(".codes"): target for target in quantized}

    @torch.no_grad()
    def read(self, name: str, dtype: torch.dtype | None) -> Tensor:
        """Returns a merged weight, or the stored weight unchanged if `dtype` is None."""
        source = self._model.sources[name]
        module, _, attribute = name.rpartition(".")
        self.update = None
        if dtype is None:
            return read_full(source)
        if module in self._moe_layers and attribute in self._moe_layers[module].layout.shapes:
            return self._experts(module, attribute, dtype)
        if attribute == "weight" and (module in self._quantized or module in self._model.adapters):
            return self._linear(module, source).to("cpu", dtype)
        values = _read_as(source, dtype)
        if attribute == "weight" and (rows := self._added.get(PREFIX + module + ROWS)):
            values[self._ids] = read_full(rows).to(dtype)
        return values

    def _linear(self, name: str, source: LazyTensor) -> Tensor:
        flipped = name in self._transposed
        if target := self._quantized.get(name):
            weight = self._loaded(target).weight.float()
            target.module.to("meta")
        else:
            weight = _read_as(source, torch.float32).to(self._device)
            weight = weight.T if flipped else weight
        if isinstance(adapter := self._model.adapters.get(name), Lora):
            frozen = weight.clone() if self.keeps_updates else None
            adapter.merge_into(weight, self._saved(adapter))
            self.update = None if frozen is None else weight - frozen
        return weight.T if flipped else weight

    def _experts(self, module: str, projection: str, dtype: torch.dtype) -> Tensor:
        """Returns an MoE projection, merged one expert at a time."""
        experts = self._moe_layers[module]
        source = self._model.sources[f"{module}.{projection}"]
        merged = torch.empty(source.shape, dtype=dtype)
        stored = split_into(source, source.shape[1:])
        if target := self._quantized.get(f"{module}.{projection}"):
            stack = self._loaded(target).stack()
        adapter = experts.adapters.get(projection)
        saved = self._saved(adapter) if adapter else {}
        for index, matrix in enumerate(merged.mT if experts.layout.is_transposed else merged):
            if target:
                weight = reference.dequantize(expert_matrix(stack, index), experts.compute_dtype).float()
            else:
                weight = self._on_device(stored[index])
                weight = weight.T if experts.layout.is_transposed else weight
            if adapter:
                adapter.merge_into(weight, index, saved)
            matrix.copy_(weight)
        if target:
            target.module.to("meta")
        return merged

    def _saved(self, adapter: Any) -> dict[str, Tensor]:
        name = PREFIX + self._adapter_names[adapter]
        return {part: self._on_device(self._added[name + suffix]) for part, suffix in adapter.peft_names.items()}

    def _loaded(self, target: LoadTarget) -> Any:
        """Returns the target's module, loaded and quantized. The caller frees it, so that memory does not grow."""
        allocate(target.module, lambda weight: torch.empty_like(weight, device=self._device))
        target.module.to(self._device)
        load_weights([target], self._device, shards=1, workers=1, read_ahead=1, label=None)
        return target.module

    def _on_device(self, source: LazyTensor) -> Tensor:
        return read_full(source).to(self._device, torch.float32)


def _read_as(source: LazyTensor, dtype: torch.dtype) -> Tensor:
    """Reads a tensor in chunks, so that a large embedding is in memory only once."""
    values = torch.empty(numel(source), dtype=dtype)
    for piece in chunk_ranges(range(numel(source))):
        values[piece.start : piece.stop] = source.read(piece)
    return values.view(source.shape)
