"""The rotary position embedding and its gradient, in Triton."""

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
    row, column = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None], tl.arange(0, TILE_HALF)[None, :]
    angle, inside = row // HEADS * 2 * HALF + column, (row < rows) & (column < HALF)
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


def constants(heads: int, width: int, backward: bool) -> dict[str, int]:
    tile = {"TILE_ROWS": TILE_ROWS, "TILE_HALF": triton.next_power_of_2(width // 2)}
    return {"HEADS": heads, "HALF": width // 2, "BACKWARD": backward} | tile


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    tokens, heads, width = x.shape
    out, rows = x.new_empty(x.shape), tokens * heads
    rope_kernel[(triton.cdiv(rows, TILE_ROWS),)](
        x.contiguous(), cos.contiguous(), sin.contiguous(), out, rows, **constants(heads, width, backward)
    )
    return out
