"""Multiplies on INT8 tensor cores, in Triton, with the scales and the outliers in the epilogue.

out [tokens, outputs] += x_scales * w_scales * (x [tokens, summed] @ w [outputs, summed].T) + x_outliers @ w_outliers.T
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from fsdpqlora.kernels.gpu.dequantize import needs_bf16_emulation
from fsdpqlora.kernels.int8_reference import OUTLIERS, Int8Rows

# GROUP tiles of tokens go through the weight side by side, so that both operands stay in the L2 cache.
CONSTANTS = {"TILE_TOKENS": 128, "TILE_OUTPUTS": 128, "TILE_SUMMED": 64, "GROUP": 8, "OUTLIERS": OUTLIERS}
OPTIONS = {"num_warps": 8, "num_stages": 3}


@triton.jit(do_not_specialize=["tokens", "accumulate"])
def int8_matmul_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_outliers: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    w_outliers: tl.tensor,
    out: tl.tensor,
    tokens: int,
    accumulate: int,
    OUTPUTS: tl.constexpr,
    SUMMED: tl.constexpr,
    HAS_OUTLIERS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_SUMMED: tl.constexpr,
    GROUP: tl.constexpr,
    OUTLIERS: tl.constexpr,
) -> None:
    first_token = (tl.program_id(2) * GROUP + tl.program_id(0)).to(tl.int64) * TILE_TOKENS
    if first_token >= tokens:
        return
    token = first_token + tl.arange(0, TILE_TOKENS)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    # Past the edge, the row indices repeat the last row, which the store masks out.
    x_row = tl.minimum(token, tokens - 1)[:, None]
    w_row = tl.minimum(output, OUTPUTS - 1)

    accumulator = tl.full((TILE_TOKENS, TILE_OUTPUTS), 0, tl.int32)
    for first in range(0, SUMMED, TILE_SUMMED):
        summed = first + tl.arange(0, TILE_SUMMED)
        x_tile = tl.load(x + x_row * SUMMED + summed[None, :])
        # Loaded as [summed, outputs], the tile would be unpacked and repacked by Triton's prefetch pass on sm_8x.
        w_tile = tl.load(w + w_row[:, None] * SUMMED + summed[None, :])
        accumulator = tl.dot(x_tile, tl.trans(w_tile), accumulator, out_dtype=tl.int32)

    result = accumulator.to(tl.float32) * tl.load(x_scales + x_row) * tl.load(w_scales + w_row[None, :])
    if HAS_OUTLIERS:
        outlier = tl.arange(0, OUTLIERS)
        x_part = tl.load(x_outliers + x_row * OUTLIERS + outlier[None, :])
        w_part = tl.load(w_outliers + w_row[None, :] * OUTLIERS + outlier[:, None])
        result = tl.dot(x_part, w_part, result, input_precision="ieee")
    place = out + token[:, None] * OUTPUTS + output[None, :]
    inside = (token[:, None] < tokens) & (output[None, :] < OUTPUTS)
    rounded = result.to(out.dtype.element_ty)
    if accumulate:
        rounded += tl.load(place, mask=inside, other=0.0)
    tl.store(place, rounded, mask=inside)


def int8_matmul(x: Int8Rows, weight: Int8Rows, out: Tensor, accumulate: bool) -> None:
    tokens, summed = x.values.shape
    outputs = len(weight.values)
    target = out.float() if needs_bf16_emulation(out.dtype, out.device) else out
    groups = math.ceil(tokens / (CONSTANTS["TILE_TOKENS"] * CONSTANTS["GROUP"]))
    int8_matmul_kernel[(CONSTANTS["GROUP"], math.ceil(outputs / CONSTANTS["TILE_OUTPUTS"]), groups)](
        *x,
        *weight,
        target,
        tokens,
        int(accumulate),
        OUTPUTS=outputs,
        SUMMED=summed,
        HAS_OUTLIERS=x.outlier_values is not None,
        **CONSTANTS,
        **OPTIONS,
    )
    if target is not out:
        out.copy_(target)
