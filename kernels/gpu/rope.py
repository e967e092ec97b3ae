"""Computes the rotary position embedding and its gradient, in Triton.

x is [tokens, heads, head_dim], cos and sin are [tokens, head_dim], and low and high are the halves of a head:

    out_low  = low * cos_low - high * sin_low
    out_high = high * cos_high + low * sin_high

The gradient is the same formula with sin_low and sin_high exchanged and negated.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS = 32  # a row is one head of one token


@triton.jit(do_not_specialize=["rows"])
def rope_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    rows: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = tl.arange(0, TILE_HALF)[None, :]
    angle = row // HEADS * 2 * HALF + column
    inside = (row < rows) & (column < HALF)
    cos_low = tl.load(cos + angle, mask=inside, other=0.0).to(tl.float32)
    cos_high = tl.load(cos + angle + HALF, mask=inside, other=0.0).to(tl.float32)
    sin_low = tl.load(sin + angle, mask=inside, other=0.0).to(tl.float32)
    sin_high = tl.load(sin + angle + HALF, mask=inside, other=0.0).to(tl.float32)
    if BACKWARD:
        sin_low, sin_high = -sin_high, -sin_low
    position = row.to(tl.int64) * 2 * HALF + column
    low = tl.load(x + position, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(x + position + HALF, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + position, (low * cos_low - high * sin_low).to(out.dtype.element_ty), mask=inside)
    tl.store(out + position + HALF, (high * cos_high + low * sin_high).to(out.dtype.element_ty), mask=inside)


def constants(heads: int, head_dim: int, backward: bool) -> dict[str, int]:
    tile = {"TILE_ROWS": TILE_ROWS, "TILE_HALF": 1 << (head_dim // 2 - 1).bit_length()}
    return {"HEADS": heads, "HALF": head_dim // 2, "BACKWARD": backward} | tile


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    tokens, heads, head_dim = x.shape
    out = x.new_empty(x.shape)
    rows = tokens * heads
    rope_kernel[(math.ceil(rows / TILE_ROWS),)](
        x.contiguous(), cos.contiguous(), sin.contiguous(), out, rows, **constants(heads, head_dim, backward)
    )
    return out
