"""bitsandbytes' 4-bit weights: quantized here to the codes that the whole tensor would get, or taken from a file."""

import importlib
import logging
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..config import Config
from ..errors import UserError, first_line
from ..kernels.dispatch import Kernels
from ..kernels.reference import block_scales
from ..kernels.samples import Samples, WeightKind
from ..kernels.storage import BLOCK, NESTED_BLOCK, NestedScales, QuantizedWeight
from .packed import Packed
from .quantized import WORD, Filler, QuantizedLinear, frozen_parameter
from .shards import fill_from_whole, gather_rows, local, own_rows
from .sources import Source, read_whole


class BnbLinear(QuantizedLinear):
    affine = False
    table: Tensor
    nested_table: Tensor
    nested_scales: Tensor
    nested_offset: Tensor

    def __init__(self, linear: nn.Module, double_quant: bool, dtype: torch.dtype) -> None:
        super().__init__(linear, 4, dtype)
        self.double_quant = double_quant
        self.scales = frozen_parameter(-(-self.blocks // WORD.itemsize) if double_quant else self.blocks)
        # These are tiny, so every rank keeps them whole.
        nested = {"nested_table": 256, "nested_scales": -(-self.blocks // NESTED_BLOCK), "nested_offset": 1}
        for name, size in ({"table": 16} | (nested if double_quant else {})).items():
            self.register_buffer(name, torch.empty(size, dtype=torch.float32), persistent=False)

    @classmethod
    def replacing(cls, linear: nn.Module, config: Config, dtype: torch.dtype) -> "BnbLinear":
        return cls(linear, config.double_quant, dtype)

    @staticmethod
    def check_library(device: torch.device) -> None:
        try:
            _bitsandbytes().quantize_4bit(torch.ones(BLOCK, device=device), blocksize=BLOCK, quant_type="nf4")
        except (RuntimeError, ImportError, OSError) as error:
            raise UserError(
                f"bitsandbytes does not work on {device} ({first_line(error)}). `python -m bitsandbytes` says why."
            ) from None

    def quantized_weight(self) -> QuantizedWeight:
        scales: Tensor | NestedScales = self.scales
        if self.double_quant:
            scale_codes = self.scales.view(torch.uint8)[: self.blocks]
            scales = NestedScales(scale_codes, self.nested_table, self.nested_scales, self.nested_offset)
        return QuantizedWeight(self.shape, self.codes.view(torch.uint8), scales, self.table)

    def filler(self, source: Source, device: torch.device, turn: int) -> Filler:
        return _Copier(self, source) if isinstance(source, Packed) else _Quantizer(self, device)

    def fill_scales(self, scales: Tensor | NestedScales) -> None:
        """From those of the whole tensor."""
        if isinstance(scales, NestedScales):
            self.nested_table.copy_(scales.table)
            self.nested_scales.copy_(scales.scales)
            self.nested_offset.copy_(scales.offset)
            scales = nn.functional.pad(scales.codes, (0, -self.blocks % WORD.itemsize)).view(WORD)
        fill_from_whole(self.scales, scales)


class _Quantizer:
    def __init__(self, layer: BnbLinear, device: torch.device) -> None:
        self._layer, self._device = layer, device
        blocks = own_rows(layer.codes)
        self.span = range(layer.out_features * layer.in_features)[blocks.start * BLOCK : blocks.stop * BLOCK]
        self._scales: list[Tensor] = []

    def write(self, offset: int, values: Tensor) -> None:
        codes, state = _bitsandbytes().quantize_4bit(values.to(self._device), blocksize=BLOCK, quant_type="nf4")
        stored = local(self._layer.codes).view(torch.uint8).view(-1)[offset // 2 :]
        stored[: len(codes)].copy_(codes.view(-1))
        stored[len(codes) : len(state.absmax) * BLOCK // 2] = 0
        self._scales.append(state.absmax)

    def finish(self) -> None:
        layer, bnb = self._layer, _bitsandbytes()
        layer.table.copy_(bnb.get_4bit_type("nf4", device="cpu"))
        scales = torch.cat([torch.empty(0, device=self._device), *self._scales])
        self._scales.clear()
        if not layer.double_quant:
            local(layer.scales).copy_(scales)
            return
        # The offset is the mean over the whole tensor, and groups of 256 scales straddle ranks.
        scales = gather_rows(scales, like=layer.codes)
        offset = scales.mean()
        codes, state = bnb.quantize_blockwise(scales - offset, blocksize=NESTED_BLOCK)
        layer.fill_scales(NestedScales(codes, state.code, state.absmax, offset))


class _Copier:
    span = range(0)  # it reads codes, not values

    def __init__(self, layer: BnbLinear, source: Packed) -> None:
        self._layer, self._source = layer, source

    def write(self, offset: int, values: Tensor) -> None:
        raise AssertionError("an empty span has no pieces")

    def finish(self) -> None:
        layer = self._layer
        if blocks := range(layer.blocks)[own_rows(layer.codes)]:
            local(layer.codes).view(torch.uint8).copy_(self._source.read_codes(blocks))
        layer.table.copy_(read_whole(self._source.table))
        layer.fill_scales(self._source.read_scales())


def nf4_sample(shape: tuple[int, int]) -> QuantizedWeight:
    nf4 = _bitsandbytes().get_4bit_type("nf4", device="cpu")
    return replace(Samples(nf4.dtype, nf4.device).weight(WeightKind(shape, 4, False)), levels=nf4)


def with_native_dequantize(kernels: Kernels, dtype: torch.dtype) -> Kernels:
    """bitsandbytes' CPU code for NF4 is several times as fast as PyTorch. It is taken if it gives the same bits."""
    sample = nf4_sample((99, 170))

    def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        if weight.affine or not torch.equal(weight.levels, sample.levels):
            return kernels.dequantize(weight, dtype)
        scales, padded = block_scales(weight.scales), (weight.codes.shape[0], BLOCK)
        values = torch.ops.bitsandbytes.dequantize_4bit(weight.codes, scales, BLOCK, "nf4", padded, dtype)
        return values.as_strided(weight.shape, (weight.shape[1], 1))

    with suppress(AttributeError, RuntimeError):  # the operator is not a documented one
        if torch.equal(dequantize(sample, dtype), kernels.dequantize(sample, dtype)):
            return replace(kernels, dequantize=dequantize)
    return kernels


def _bitsandbytes() -> Any:
    """On some CPUs, importing it asks the hub for a kernel that we never use, waits, and reports the failure."""
    if "bitsandbytes" not in sys.modules:
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        hub_kernels = sys.modules.get("kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]  # makes that one import fail at once
        try:
            importlib.import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            if hub_kernels:
                sys.modules["kernels"] = hub_kernels
    return sys.modules["bitsandbytes"].functional
