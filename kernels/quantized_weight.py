"""Describes a quantized matrix as the kernels see it.

The matrix is flattened row by row and cut into blocks of 64 values. Blocks straddle rows when the width is not a
multiple of 64. This is bitsandbytes' own layout, with the last block padded, and HQQ's groups are the same blocks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 64
NESTED_BLOCK = 256


@dataclass(frozen=True)
class NestedScales:
    """Holds double quantization: the scale of block i is `table[codes[i]] * scales[i // 256] + offset`.

    For matrices that were quantized one by one and then stacked, every field except `table` has a row per matrix.
    """

    codes: Tensor  # uint8, one per block
    table: Tensor  # 256 floats
    scales: Tensor
    offset: Tensor  # one float


@dataclass(frozen=True)
class QuantizedWeight:
    """A value is `table[code] * scale`, or `(code - zero) * scale`: computed in fp32, and then rounded.

    A block's codes fill its bytes in order, the earlier in the higher bits. Three-bit codes are two such planes: 16
    bytes of their upper two bits, then 8 bytes of their lowest.
    """

    shape: tuple[int, int]  # outputs, inputs
    codes: Tensor  # uint8, one row per block
    scales: Tensor | NestedScales
    levels: Tensor  # bitsandbytes' table of 16 floats, or HQQ's zero of each block
    affine: bool = False  # whether `levels` holds zeros
    block: int = BLOCK  # MXFP4's blocks have 32 values

    @property
    def bits(self) -> int:
        return self.codes.shape[1] * 8 // self.block


@dataclass(frozen=True)
class QuantizedStack:
    """Holds an MoE's matrices end to end, one for each expert and each in whole blocks."""

    experts: int
    all: QuantizedWeight  # with the blocks of all experts, and the shape of one


def can_fuse(weight: QuantizedWeight) -> bool:
    """Returns whether the fused matmul supports the weight: its rows are whole blocks, and int32 can index it."""
    rows, columns = weight.shape
    return columns % BLOCK == 0 and rows * columns < 2**31


def pack(codes: Tensor, bits: int) -> Tensor:
    """Packs codes of one uint8 per value, in rows of a block each."""
    if bits == 3:
        return torch.cat([pack(codes >> 1, 2), pack(codes & 1, 1)], dim=1)
    return (codes.unflatten(1, (-1, 8 // bits)) << _shifts(bits, codes.device)).sum(2, dtype=torch.uint8)


def unpack(packed: Tensor, bits: int) -> Tensor:
    if bits == 3:
        return unpack(packed[:, : BLOCK // 4], 2) << 1 | unpack(packed[:, BLOCK // 4 :], 1)
    return (packed[:, :, None] >> _shifts(bits, packed.device) & 2**bits - 1).flatten(1)


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(8 - bits, -1, -bits, device=device).to(torch.uint8)


class WeightKind(NamedTuple):
    shape: tuple[int, int]
    bits: int
    affine: bool
    block: int = BLOCK
    experts: int = 0  # in a stack
