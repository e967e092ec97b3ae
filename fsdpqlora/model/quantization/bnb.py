"""Stores bitsandbytes' 4-bit weights. A shard's codes equal those of the whole tensor, or of its 4-bit file."""

import importlib
import logging
import math
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.distributed.dtensor import copy_local_shard, gather_rows, local_rows, local_tensor
from fsdpqlora.errors import UserError, first_line
from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.kernels.quantized_weight import BLOCK, NESTED_BLOCK, NestedScales, QuantizedWeight, WeightKind
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.kernels.reference import block_scales
from fsdpqlora.model.quantization.linear import WORD, CodeCopier, QuantizedLinear, ShardWriter, frozen_parameter
from fsdpqlora.system.process import hidden_module
from fsdpqlora.weights.bnb_checkpoint import BnbTensor
from fsdpqlora.weights.lazy import LazyTensor, read_full


class BnbLinear(QuantizedLinear):
    affine = False
    table: Tensor
    nested_table: Tensor
    nested_scales: Tensor
    nested_offset: Tensor

    def __init__(self, linear: nn.Module, double_quant: bool, dtype: torch.dtype) -> None:
        super().__init__(linear, 4, dtype)
        self.double_quant = double_quant
        self.scales = frozen_parameter(math.ceil(self.blocks / WORD.itemsize) if double_quant else self.blocks)
        # The buffers are tiny, so every rank keeps them whole.
        nested = {"nested_table": 256, "nested_scales": math.ceil(self.blocks / NESTED_BLOCK), "nested_offset": 1}
        for name, size in ({"table": 16} | (nested if double_quant else {})).items():
            self.register_buffer(name, torch.empty(size, dtype=torch.float32), persistent=False)

    @classmethod
    def replacing(cls, linear: nn.Module, config: ModelConfig, dtype: torch.dtype) -> "BnbLinear":
        return cls(linear, config.double_quant, dtype)

    @staticmethod
    def check_library(device: torch.device) -> None:
        try:
            bitsandbytes().quantize_4bit(torch.ones(BLOCK, device=device), blocksize=BLOCK, quant_type="nf4")
        except (RuntimeError, ImportError, OSError) as error:
            raise UserError(
                f"bitsandbytes does not work on {device} ({first_line(error)}).", "`python -m bitsandbytes` says why."
            ) from None

    def view_of(self, holder: Any, matrices: tuple[int, ...]) -> QuantizedWeight:
        scales: Tensor | NestedScales = holder.scales
        if self.double_quant:
            scale_codes = holder.scales.view(torch.uint8)
            outer_scales = holder.nested_scales
            offset = holder.nested_offset
            if matrices:
                scale_codes, outer_scales, offset = (
                    each.view(*matrices, -1) for each in (scale_codes, outer_scales, offset)
                )
            scales = NestedScales(scale_codes[..., : self.blocks], holder.nested_table, outer_scales, offset)
        return QuantizedWeight(self.shape, holder.codes.view(torch.uint8), scales, holder.table, block=self.block)

    def shard_writer(self, source: LazyTensor, device: torch.device, turn: int) -> ShardWriter:
        return _Copier(self, source) if isinstance(source, BnbTensor) else _Quantizer(self, device)

    def fill_scales(self, scales: Tensor | NestedScales) -> None:
        """Stores this rank's part of the full tensor's scales."""
        if isinstance(scales, NestedScales):
            self.nested_table.copy_(scales.table)
            self.nested_scales.copy_(scales.scales)
            self.nested_offset.copy_(scales.offset)
            scales = nn.functional.pad(scales.codes, (0, -self.blocks % WORD.itemsize)).view(WORD)
        copy_local_shard(self.scales, scales)


class _Quantizer:
    def __init__(self, layer: BnbLinear, device: torch.device) -> None:
        self._layer = layer
        self._device = device
        blocks = local_rows(layer.codes)
        self.span = range(layer.out_features * layer.in_features)[blocks.start * BLOCK : blocks.stop * BLOCK]
        self._scales: list[Tensor] = []

    def write(self, offset: int, values: Tensor) -> None:
        codes, state = bitsandbytes().quantize_4bit(values.to(self._device), blocksize=BLOCK, quant_type="nf4")
        stored = local_tensor(self._layer.codes).view(torch.uint8).view(-1)[offset // 2 :]
        stored[: len(codes)].copy_(codes.view(-1))
        stored[len(codes) : len(state.absmax) * BLOCK // 2] = 0
        self._scales.append(state.absmax)

    def finish(self) -> None:
        layer = self._layer
        bnb = bitsandbytes()
        layer.table.copy_(bnb.get_4bit_type("nf4", device="cpu"))
        scales = torch.cat([torch.empty(0, device=self._device), *self._scales])
        self._scales.clear()
        if not layer.double_quant:
            local_tensor(layer.scales).copy_(scales)
            return
        # The offset is the mean over the whole tensor, and groups of 256 scales straddle ranks.
        scales = gather_rows(scales, like=layer.codes)
        offset = scales.mean()
        codes, state = bnb.quantize_blockwise(scales - offset, blocksize=NESTED_BLOCK)
        layer.fill_scales(NestedScales(codes, state.code, state.absmax, offset))


class _Copier(CodeCopier):
    def __init__(self, layer: BnbLinear, source: BnbTensor) -> None:
        self._layer = layer
        self._source = source

    def finish(self) -> None:
        layer = self._layer
        if blocks := range(layer.blocks)[local_rows(layer.codes)]:
            local_tensor(layer.codes).view(torch.uint8).copy_(self._source.read_codes(blocks))
        layer.table.copy_(read_full(self._source.table))
        layer.fill_scales(self._source.read_scales())


def nf4_sample(shape: tuple[int, int]) -> QuantizedWeight:
    nf4 = bitsandbytes().get_4bit_type("nf4", device="cpu")
    return replace(RandomInputs(nf4.dtype, nf4.device).weight(WeightKind(shape, 4, False)), levels=nf4)


def with_native_dequantize(kernels: Kernels, dtype: torch.dtype) -> Kernels:
    """Uses bitsandbytes' CPU code for NF4, which is several times as fast as PyTorch, if it gives the same bits."""
    sample = nf4_sample((99, 170))

    def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        if weight.affine or not torch.equal(weight.levels, sample.levels):
            return kernels.dequantize(weight, dtype)
        scales = block_scales(weight.scales)
        padded = (weight.codes.shape[0], BLOCK)
        values = torch.ops.bitsandbytes.dequantize_4bit(weight.codes, scales, BLOCK, "nf4", padded, dtype)
        return values.as_strided(weight.shape, (weight.shape[1], 1))

    with suppress(AttributeError, RuntimeError):  # the operator is not a documented one
        if torch.equal(dequantize(sample, dtype), kernels.dequantize(sample, dtype)):
            return replace(kernels, dequantize=dequantize)
    return kernels


def bitsandbytes() -> Any:
    """Imports bitsandbytes with `kernels` hidden. On some CPUs it would fetch a Hub kernel that we never use."""
    if "bitsandbytes" not in sys.modules:
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        with hidden_module("kernels"):
            importlib.import_module("bitsandbytes")
    return sys.modules["bitsandbytes"].functional
