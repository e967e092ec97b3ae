"""Each kernel in plain PyTorch: what the Triton ones are held against, and what runs without them."""

import torch
from torch import Tensor

from .storage import NESTED_BLOCK, NestedScales, QuantizedWeight, unpack


def block_scales(scales: Tensor | NestedScales) -> Tensor:
    if isinstance(scales, Tensor):
        return scales
    outer = scales.scales.repeat_interleave(NESTED_BLOCK)[: len(scales.codes)]
    return scales.table.index_select(0, scales.codes.int()) * outer + scales.offset


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    if weight.affine:
        values = unpack(weight.codes, weight.bits).float().sub_(weight.levels[:, None])
    else:
        # One 8-byte look-up a byte yields both of its floats, which is faster than unpacking nibbles.
        pairs = torch.cartesian_prod(weight.levels, weight.levels).view(torch.int64).flatten()
        values = pairs.index_select(0, weight.codes.flatten().int()).view(torch.float32).view(len(weight.codes), -1)
    values *= block_scales(weight.scales)[:, None]
    rows, columns = weight.shape
    return values.flatten()[: rows * columns].view(rows, columns).to(dtype)


def matmul(x: Tensor, weight: QuantizedWeight, backward: bool) -> Tensor:
    """`x @ W.T`, or `x @ W` in the backward pass."""
    dense = dequantize(weight, x.dtype)
    return x @ (dense if backward else dense.T)
