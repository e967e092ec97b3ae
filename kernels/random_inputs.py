"""Draws random inputs for checking and timing the kernels."""

import math

import torch
from torch import Tensor

from fsdpqlora.kernels.dropout_mask import Mask
from fsdpqlora.kernels.grouped_reference import Groups
from fsdpqlora.kernels.quantized_weight import NESTED_BLOCK, NestedScales, QuantizedStack, QuantizedWeight, WeightKind


class RandomInputs:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, generator=self._generator, device=self.device)

    def integers(self, end: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(end, shape, dtype=dtype, generator=self._generator, device=self.device)

    def mask(self, tokens: int, width: int) -> Mask:
        rows, columns = (self.integers(2**31, count, dtype=torch.int32) | 1 for count in (tokens, width))
        return Mask(rows, columns, salt=-1_234_567, rate=0.1)

    def weight(self, kind: WeightKind) -> QuantizedWeight:
        shape, bits, affine, block, experts = kind
        blocks = math.ceil(shape[0] * shape[1] / block) * max(1, experts)

        def floats(count: int) -> Tensor:
            return torch.rand(count, generator=self._generator, device=self.device)

        codes = self.integers(256, blocks, block * bits // 8, dtype=torch.uint8)
        if affine:
            return QuantizedWeight(shape, codes, floats(blocks) / 2**bits, floats(blocks), True)
        outer = floats(math.ceil(blocks / NESTED_BLOCK)) / 16
        scales = NestedScales(self.integers(256, blocks, dtype=torch.uint8), floats(256), outer, floats(1) / 16)
        return QuantizedWeight(shape, codes, scales, floats(16) * 2 - 1, block=block)

    def stack(self, kind: WeightKind) -> QuantizedStack:
        return QuantizedStack(kind.experts, self.weight(kind))

    def groups(self, rows: int, experts: int) -> Groups:
        """Returns uneven groups, in which the second expert has no row."""
        chosen = self.integers(experts, rows).minimum(self.integers(experts, rows))
        chosen = chosen.masked_fill(chosen == 1, 0).sort().values
        return Groups(torch.searchsorted(chosen, torch.arange(experts + 1, device=self.device), out_int32=True))
