"""Each weight of a trained model as a plain tensor, computed when it is asked for."""

import math

import torch
from torch import Tensor

from .build import Blueprint, Model, Outline, assemble
from .load import Slot, load
from .peft_format import PREFIX, ROWS
from .quantized import QuantizedLinear
from .shard import allocate
from .skeleton import is_transposed
from .sources import Source, pieces, read_whole, size


class Merged:
    def __init__(self, blueprint: Blueprint, outline: Outline, dequantize: bool, device: torch.device) -> None:
        """With `dequantize`, frozen weights go through the run's quantizer, as the adapters saw them."""
        self._transposed = {name for name, module in outline.model.named_modules() if is_transposed(module)}
        self._model: Model = assemble(blueprint, outline)
        self._ids, self._device = blueprint.pretrained.added_ids, device
        self._added = outline.plan.start.tensors if outline.plan and outline.plan.start else outline.token_rows
        self._model.check_its_start_fits()
        quantized = (slot for slot in self._model.slots if isinstance(slot.module, QuantizedLinear) and dequantize)
        self._quantized = {slot.name.removesuffix(".codes"): slot for slot in quantized if slot.attribute == "codes"}

    @torch.no_grad()
    def read(self, name: str, dtype: torch.dtype | None) -> Tensor:
        """Without a dtype, as it is stored."""
        source, (module, _, attribute) = self._model.sources[name], name.rpartition(".")
        if dtype is None:
            return read_whole(source)
        if f"{module}.0.down" in self._quantized and attribute in ("gate_up_proj", "down_proj"):
            return self._experts(module, ("down",) if attribute == "down_proj" else ("gate", "up"), source, dtype)
        if attribute == "weight" and (module in self._quantized or module in self._model.adapters):
            return self._linear(module, source).to("cpu", dtype)
        values = _read_as(source, dtype)
        if attribute == "weight" and (rows := self._added.get(PREFIX + module + ROWS)):
            values[self._ids] = read_whole(rows).to(dtype)
        return values

    def _linear(self, name: str, source: Source) -> Tensor:
        flipped = name in self._transposed
        if slot := self._quantized.get(name):
            weight = self._through_the_quantizer(slot).float()
        else:
            weight = _read_as(source, torch.float32).to(self._device)
            weight = weight.T if flipped else weight
        if adapter := self._model.adapters.get(name):
            saved = {part: self._added[PREFIX + name + suffix] for part, suffix in adapter.peft_names.items()}
            adapter.merge_into(weight, {part: self._on_device(source) for part, source in saved.items()})
        return weight.T if flipped else weight

    def _experts(self, name: str, parts: tuple[str, ...], source: Source, dtype: torch.dtype) -> Tensor:
        values = torch.empty(source.shape, dtype=dtype)
        for index, expert in enumerate(values):
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                rows.copy_(self._through_the_quantizer(self._quantized[f"{name}.{index}.{part}"]))
        return values

    def _through_the_quantizer(self, slot: Slot) -> Tensor:
        layer = slot.module
        assert isinstance(layer, QuantizedLinear)
        allocate(layer, lambda weight: torch.empty_like(weight, device=self._device))
        layer.to(self._device)
        load([slot], self._device, shards=1, workers=1, low_memory=True, label=None)
        weight = layer.weight
        layer.to("meta")  # so that memory does not grow with the layers
        return weight

    def _on_device(self, source: Source) -> Tensor:
        return read_whole(source).to(self._device, torch.float32)


def _read_as(source: Source, dtype: torch.dtype) -> Tensor:
    """In pieces, so that a large table exists only once."""
    values = torch.empty(math.prod(source.shape), dtype=dtype)
    for piece in pieces(range(size(source))):
        values[piece.start : piece.stop] = source.read(piece)
    return values.view(source.shape)
