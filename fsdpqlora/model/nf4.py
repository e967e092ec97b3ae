"""Fills a `QuantizedLinear` by bitsandbytes' NF4, with the codes that quantizing the whole tensor would give."""

import importlib
import logging
import sys
from typing import Any

import torch
from torch import Tensor

from ..kernels.storage import BLOCK, NESTED_BLOCK
from .quantized import WORD, QuantizedLinear
from .shards import fill_from_whole, gather_rows, local, own_rows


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


class Nf4Target:
    def __init__(self, layer: QuantizedLinear, device: torch.device) -> None:
        self.layer, self.device = layer, device
        self.shape = (layer.out_features, layer.in_features)
        self._blocks = own_rows(layer.codes)
        size = layer.out_features * layer.in_features
        self.span = range(min(size, self._blocks.start * BLOCK), min(size, self._blocks.stop * BLOCK))
        self._scales: list[Tensor] = []

    def write(self, offset: int, values: Tensor) -> None:
        codes, state = _bitsandbytes().quantize_4bit(values.to(self.device), blocksize=BLOCK, quant_type="nf4")
        stored = local(self.layer.codes).view(torch.uint8).view(-1)[offset // 2 :]
        stored[: len(codes)].copy_(codes.view(-1))
        stored[len(codes) : len(state.absmax) * BLOCK // 2] = 0
        self._scales.append(state.absmax)

    def finish(self) -> None:
        layer, bnb = self.layer, _bitsandbytes()
        layer.table.copy_(bnb.get_4bit_type("nf4", device="cpu"))
        scales = torch.cat([torch.empty(0, device=self.device), *self._scales])
        self._scales.clear()
        if not layer.double_quant:
            local(layer.scales).copy_(scales)
            return
        # The offset is the mean over the whole tensor, and groups of 256 scales straddle ranks.
        scales = gather_rows(scales, like=layer.codes)
        offset = scales.mean()
        codes, state = bnb.quantize_blockwise(scales - offset, blocksize=NESTED_BLOCK)
        fill_from_whole(layer.scales, torch.nn.functional.pad(codes, (0, -len(codes) % WORD.itemsize)).view(WORD))
        layer.nested_table.copy_(state.code)
        layer.nested_scales.copy_(state.absmax)
        layer.nested_offset.copy_(offset)
