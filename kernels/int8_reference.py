"""Implements the frozen matmul on 8-bit integers in plain PyTorch.

Both operands of `x @ W.T` are rotated along the summed dimension, by a Hadamard matrix H for each 64 values. As
`H @ H.T = I`, the product stays the same, but a large value is spread over its block, so rounding loses less:

    x @ W.T = scale_x * scale_W * (round(x @ H / scale_x) @ round(W @ H / scale_W).T)
              + x[:, outliers] @ W[:, outliers].T

Each row has its own scale, so nothing depends on how a step is split. The few outlier inputs, which would set every
token's scale, are zero in the first term. The backward pass, `grad_out @ W`, has W transposed and no outliers.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fsdpqlora.kernels.quantized_weight import BLOCK

OUTLIERS = 32
LEVELS = 127
SMALLEST_SCALE = 1e-30  # for a row of zeros
CHUNK_ROWS = 16 * BLOCK
EXACT_IN_FP32 = 1024  # a sum of this many INT8 products stays below 2**24


class Outliers(NamedTuple):
    indices: Tensor  # int32 [OUTLIERS]
    mask: Tensor  # bool [in]: true at those indices


class Int8Rows(NamedTuple):
    """Holds one operand of the matmul, with the summed dimension last."""

    values: Tensor  # int8 [rows, summed], rotated
    scales: Tensor  # fp32 [rows]
    outlier_values: Tensor | None  # [rows, OUTLIERS] in the compute dtype, not rotated


def largest_inputs(x: Tensor) -> Outliers:
    """Returns the columns of x [tokens, in] that hold its largest values."""
    indices = x.abs().amax(0).topk(OUTLIERS).indices
    mask = torch.zeros(x.shape[1], dtype=torch.bool, device=x.device).index_fill_(0, indices, True)
    return Outliers(indices.int(), mask)


def fits_int8(shape: tuple[int, int]) -> bool:
    return shape[0] % BLOCK == 0 and shape[1] % BLOCK == 0 and shape[0] * shape[1] < 2**31


def rotate(matrix: Tensor) -> Tensor:
    """Returns `matrix @ H` in fp32, for each block of a row."""
    index = torch.arange(BLOCK, device=matrix.device)
    parity = index[:, None] & index
    for shift in (4, 2, 1):
        parity = parity ^ (parity >> shift)
    hadamard = (1 - 2 * (parity & 1)) / BLOCK**0.5
    with torch.autocast(matrix.device.type, enabled=False):
        return (matrix.reshape(-1, BLOCK).float() @ hadamard).view(matrix.shape)


def weight_scales(dense: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scales of a weight [out, in]: [out] for the forward pass, and [in] for the backward pass."""
    forward = [_scales(rotate(chunk)) for chunk in dense.split(CHUNK_ROWS)]
    backward = [_scales(rotate(chunk)) for chunk in dense.T.split(CHUNK_ROWS)]
    return torch.cat(forward), torch.cat(backward)


def quantize_rows(x: Tensor, outliers: Outliers | None) -> Int8Rows:
    """Quantizes activations or their gradient. A non-finite row gets a non-finite scale, so overflows still show."""
    rotated = rotate(x.masked_fill(outliers.mask, 0) if outliers else x)
    scales = _scales(rotated)
    return Int8Rows(_round(rotated, scales), scales, x.index_select(1, outliers.indices) if outliers else None)


def quantize_weight(dense: Tensor, scales: Tensor, outliers: Outliers | None) -> Int8Rows:
    """Quantizes W, or W.T for the backward pass, by the scales that `weight_scales` found."""
    values = dense.new_empty(dense.shape, dtype=torch.int8)
    for first in range(0, len(dense), CHUNK_ROWS):
        rows = slice(first, first + CHUNK_ROWS)
        values[rows] = _round(rotate(dense[rows]), scales[rows])
    return Int8Rows(values, scales, dense.index_select(1, outliers.indices) if outliers else None)


def integer_product(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight.T` in int32, for int8 operands."""
    padded = torch.nn.functional.pad(x, (0, 0, 0, max(0, 32 - len(x))))  # CUDA needs over 16 rows
    return torch._int_mm(padded, weight.T)[: len(x)]


def integer_product_by_floats(x: Tensor, weight: Tensor) -> Tensor:
    """Computes `integer_product` exactly in fp32. Without AVX-512, torch's integer matmul is over 20 times slower."""
    total = x.new_zeros(len(x), len(weight), dtype=torch.int32)
    part = x.new_empty(total.shape, dtype=torch.float32)
    for x_part, weight_part in zip(x.split(EXACT_IN_FP32, 1), weight.split(EXACT_IN_FP32, 1), strict=True):
        total += torch.mm(x_part.float(), weight_part.float().T, out=part).int()
    return total


def int8_matmul(
    x: Int8Rows,
    weight: Int8Rows,
    out: Tensor,
    accumulate: bool,
    multiply: Callable[[Tensor, Tensor], Tensor] = integer_product,
) -> None:
    """Writes `x @ weight.T` to `out` [tokens, outputs], or adds it."""
    product = multiply(x.values, weight.values).float()
    product.mul_(x.scales[:, None]).mul_(weight.scales)
    if x.outlier_values is not None and weight.outlier_values is not None:
        product.addmm_(x.outlier_values.float(), weight.outlier_values.float().T)
    if accumulate:
        out.add_(product)
    else:
        out.copy_(product)


def _scales(rotated: Tensor) -> Tensor:
    return rotated.abs().amax(1).div_(LEVELS).clamp_min_(SMALLEST_SCALE)


def _round(rotated: Tensor, scales: Tensor) -> Tensor:
    return rotated.mul_(scales.reciprocal()[:, None]).round_().clamp_(-LEVELS, LEVELS).to(torch.int8)
