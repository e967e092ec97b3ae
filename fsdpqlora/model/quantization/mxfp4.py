"""Stores MXFP4 experts as their files have them, with no second rounding."""

import torch
from torch import nn

from fsdpqlora.kernels.quantized_weight import NestedScales
from fsdpqlora.model.quantization.bnb import BnbLinear
from fsdpqlora.model.quantization.linear import CodeCopier, ShardWriter
from fsdpqlora.weights.lazy import LazyTensor
from fsdpqlora.weights.mxfp4_checkpoint import BLOCK, E2M1, Mxfp4Matrix, decode_e8m0

RANDOM_EXPONENT = 120  # makes --random_weights about as large as a real model's


class Mxfp4Linear(BnbLinear):
    """Stores MXFP4 like NF4, as 16 levels with doubly quantized scales. The scales' table holds the powers of two."""

    block = BLOCK

    def __init__(self, linear: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(linear, True, dtype)

    def shard_writer(self, source: LazyTensor, device: torch.device, turn: int) -> ShardWriter:
        return _Copier(self, source if isinstance(source, Mxfp4Matrix) else None)


class _Copier(CodeCopier):
    def __init__(self, layer: Mxfp4Linear, source: Mxfp4Matrix | None) -> None:
        self._layer = layer
        self._source = source

    def finish(self) -> None:
        layer = self._layer
        stored = layer.codes.detach().view(torch.uint8)
        if self._source:
            codes, exponents = (each.to(stored.device) for each in self._source.read_blocks(range(layer.blocks)))
            stored.copy_(codes << 4 | codes >> 4)  # our kernels take a byte's high half first
        else:
            stored.random_(generator=torch.Generator(stored.device).manual_seed(0))
            exponents = torch.full((layer.blocks,), RANDOM_EXPONENT, dtype=torch.uint8)
        layer.table.copy_(torch.tensor(E2M1))
        powers = decode_e8m0(torch.arange(256))
        layer.fill_scales(NestedScales(exponents, powers, torch.ones_like(layer.nested_scales), torch.zeros(1)))
