"""Rotates and rounds the operands of the INT8 matmul, in Triton. `int8_reference.py` has the formula."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.standard import _elementwise_max

from fsdpqlora.kernels.gpu.dequantize import needs_bf16_emulation
from fsdpqlora.kernels.gpu.matmul import round_to_bf16, weight_tile
from fsdpqlora.kernels.gpu.scales import block_scales
from fsdpqlora.kernels.int8_reference import LEVELS, OUTLIERS, SMALLEST_SCALE, Int8Rows, Outliers
from fsdpqlora.kernels.quantized_weight import BLOCK, QuantizedWeight

SHARED_CONSTANTS = {"BLOCK": BLOCK, "OUTLIERS": OUTLIERS, "LEVELS": LEVELS}
ROW_CONSTANTS = SHARED_CONSTANTS | {"TILE_BLOCKS": 16, "SMALLEST_SCALE": SMALLEST_SCALE}


@triton.jit
def _rotate(blocks: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns `blocks @ H` in fp32, for blocks [n, 64]. H[i, j] is 1/8, negated if `i & j` has an odd bit count."""
    parity = tl.arange(0, BLOCK)[:, None] & tl.arange(0, BLOCK)[None, :]
    parity ^= parity >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    hadamard = tl.where(parity & 1 == 1, -0.125, 0.125).to(blocks.dtype)
    return tl.dot(blocks, hadamard, input_precision="ieee")


@triton.jit
def _round(scaled: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    clamped = tl.minimum(tl.maximum(scaled, -LEVELS), LEVELS)
    # Adding 1.5 * 2**23 leaves a float no fraction bits, so it rounds to the nearest integer, with ties to even.
    return ((clamped + 12582912.0) - 12582912.0).to(tl.int8)


@triton.jit
def _rotated_part(
    row: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    SUMMED: tl.constexpr,
    BLOCK: tl.constexpr,
    HAS_OUTLIERS: tl.constexpr,
) -> tl.tensor:
    values = tl.load(row + column, mask=column < SUMMED, other=0.0)
    if HAS_OUTLIERS:
        is_outlier = tl.load(mask + column, mask=column < SUMMED, other=0) != 0
        values = tl.where(is_outlier, 0.0, values).to(values.dtype)
    return _rotate(values, BLOCK)


@triton.jit
def int8_rows_kernel(
    x: tl.tensor,
    outlier_indices: tl.tensor,
    outlier_mask: tl.tensor,
    values: tl.tensor,
    row_scales: tl.tensor,
    outlier_values: tl.tensor,
    SUMMED: tl.constexpr,
    HAS_OUTLIERS: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    SMALLEST_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTLIERS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """Takes one row of x [tokens, SUMMED] in two sweeps: for its scale, and for its values."""
    token = tl.program_id(0).to(tl.int64)
    row = x + token * SUMMED
    tile = tl.arange(0, TILE_BLOCKS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    largest = tl.full((TILE_BLOCKS, BLOCK), 0.0, tl.float32)
    for first in range(0, SUMMED, TILE_BLOCKS * BLOCK):
        rotated = _rotated_part(row, outlier_mask, first + tile, SUMMED, BLOCK, HAS_OUTLIERS)
        # A maximum would drop a NaN, and an overflow would go unseen.
        largest = tl.maximum(largest, tl.where(rotated == rotated, tl.abs(rotated), float("inf")))
    scale = tl.reduce(tl.reduce(largest, 1, _elementwise_max), 0, _elementwise_max) / LEVELS
    scale = tl.maximum(scale, SMALLEST_SCALE)
    tl.store(row_scales + token, scale)
    for first in range(0, SUMMED, TILE_BLOCKS * BLOCK):
        column = first + tile
        rotated = _rotated_part(row, outlier_mask, column, SUMMED, BLOCK, HAS_OUTLIERS)
        tl.store(values + token * SUMMED + column, _round(rotated * (1 / scale), LEVELS), mask=column < SUMMED)
    if HAS_OUTLIERS:
        outlier = tl.arange(0, OUTLIERS)
        tl.store(outlier_values + token * OUTLIERS + outlier, tl.load(row + tl.load(outlier_indices + outlier)))


@triton.jit
def int8_weight_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    outlier_indices: tl.tensor,
    values: tl.tensor,
    row_scales: tl.tensor,
    outlier_values: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    BACKWARD: tl.constexpr,
    EMULATE_BF16: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTLIERS: tl.constexpr,
    LEVELS: tl.constexpr,
    BITS: tl.constexpr,
    AFFINE: tl.constexpr,
) -> None:
    """Decodes a 64 x 64 tile of W [OUT, IN], and writes its part of `values`: [OUT, IN], or [IN, OUT] if BACKWARD."""
    first_in = tl.program_id(0) * BLOCK
    first_out = tl.program_id(1) * BLOCK
    tile = weight_tile(codes, scales, levels, first_out, first_in, OUT, IN, BLOCK, BLOCK, BLOCK, BITS, AFFINE)
    tile = round_to_bf16(tile) if EMULATE_BF16 else tile.to(outlier_values.dtype.element_ty)
    outs = first_out + tl.arange(0, BLOCK)
    ins = first_in + tl.arange(0, BLOCK)
    if BACKWARD:
        scaled = _rotate(tl.trans(tile), BLOCK) * (1 / tl.load(row_scales + ins))[:, None]
        tl.store(values + ins[:, None] * OUT + outs[None, :], _round(scaled, LEVELS))
    else:
        scaled = _rotate(tile, BLOCK) * (1 / tl.load(row_scales + outs))[:, None]
        tl.store(values + outs[:, None] * IN + ins[None, :], _round(scaled, LEVELS))
        # A matmul by ones and zeros picks the outlier columns that lie in this tile.
        outlier = tl.arange(0, OUTLIERS)[None, :]
        index = tl.load(outlier_indices + outlier)
        picked = tl.dot(tile, tl.where(ins[:, None] == index, 1.0, 0.0).to(tile.dtype), input_precision="ieee")
        is_here = (index >= first_in) & (index < first_in + BLOCK)
        tl.store(outlier_values + outs[:, None] * OUTLIERS + outlier, picked.to(tile.dtype), mask=is_here)


def quantize_rows(x: Tensor, outliers: Outliers | None) -> Int8Rows:
    tokens, summed = x.shape
    x = (x.float() if needs_bf16_emulation(x.dtype, x.device) else x).contiguous()
    values = x.new_empty(x.shape, dtype=torch.int8)
    scales = x.new_empty(tokens, dtype=torch.float32)
    outlier_values = x.new_empty(tokens, OUTLIERS) if outliers else None
    indices, mask = outliers or (None, None)
    int8_rows_kernel[(tokens,)](
        x, indices, mask, values, scales, outlier_values, SUMMED=summed, HAS_OUTLIERS=bool(outliers), **ROW_CONSTANTS
    )
    return Int8Rows(values, scales, outlier_values)


def quantize_weight(weight: QuantizedWeight, scales: Tensor, outliers: Outliers | None, dtype: torch.dtype) -> Int8Rows:
    """Returns W for the forward pass, which has `outliers`, and W.T for the backward pass, which has none."""
    out_features, in_features = weight.shape
    backward = outliers is None
    emulate_bf16 = needs_bf16_emulation(dtype, scales.device)
    values = scales.new_empty(weight.shape[::-1] if backward else weight.shape, dtype=torch.int8)
    outlier_values = scales.new_empty(out_features, OUTLIERS, dtype=torch.float32 if emulate_bf16 else dtype)
    int8_weight_kernel[(in_features // BLOCK, out_features // BLOCK)](
        weight.codes,
        block_scales(weight.scales),
        weight.levels,
        outliers.indices if outliers else None,
        values,
        scales,
        outlier_values,
        OUT=out_features,
        IN=in_features,
        BACKWARD=backward,
        EMULATE_BF16=emulate_bf16,
        BITS=weight.bits,
        AFFINE=weight.affine,
        **SHARED_CONSTANTS,
    )
    return Int8Rows(values, scales, None if backward else outlier_values)
