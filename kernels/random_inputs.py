"""Random inputs for checking and timing the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from .reference import Mask
from .storage import BLOCK, NESTED_BLOCK, NestedScales, QuantizedWeight


class WeightKind(NamedTuple):
    shape: tuple[int, int]
    bits: int
    affine: bool


class Samples:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device, self._generator = dtype, device, torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, generator=self._generator, device=self.device)

    def whole(self, end: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(end, shape, dtype=dtype, generator=self._generator, device=self.device)

    def mask(self, tokens: int, width: int) -> Mask:
        rows, columns = (self.whole(2**31, count, dtype=torch.int32) | 1 for count in (tokens, width))
        return Mask(rows, columns, salt=-1_234_567, rate=0.1)

    def weight(self, kind: WeightKind) -> QuantizedWeight:
        shape, bits, affine = kind
        blocks = -(-shape[0] * shape[1] // BLOCK)

        def floats(count: int) -> Tensor:
            return torch.rand(count, generator=self._generator, device=self.device)

        codes = self.whole(256, blocks, BLOCK * bits // 8, dtype=torch.uint8)
        if affine:
            return QuantizedWeight(shape, codes, floats(blocks) / 2**bits, floats(blocks), True)
        outer = floats(-(-blocks // NESTED_BLOCK)) / 16
        scales = NestedScales(self.whole(256, blocks, dtype=torch.uint8), floats(256), outer, floats(1) / 16)
        return QuantizedWeight(shape, codes, scales, floats(16) * 2 - 1)
