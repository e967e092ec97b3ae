"""A quantized matrix as the kernels see it.

The matrix is flattened row by row and cut into blocks of 64 values. Blocks straddle rows when 64 does not divide
the width. This is bitsandbytes' own layout, with the last block padded.
"""

from dataclasses import dataclass

from torch import Tensor

BLOCK = 64
NESTED_BLOCK = 256


@dataclass(frozen=True)
class NestedScales:
    """Double quantization: the scale of block i is `table[codes[i]] * scales[i // 256] + offset`."""

    codes: Tensor  # uint8, one a block
    table: Tensor  # 256 floats
    scales: Tensor
    offset: Tensor  # one float


@dataclass(frozen=True)
class QuantizedWeight:
    """A value is `table[code] * scale`, computed in fp32 and then rounded to the compute dtype."""

    shape: tuple[int, int]  # outputs, inputs
    codes: Tensor  # uint8, a row a block; the earlier value of a byte is in its high bits
    scales: Tensor | NestedScales
    table: Tensor  # 16 floats
