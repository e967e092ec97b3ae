"""The rotary position embedding and its gradient, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

HEADS_PER_TILE = 8


@triton.jit
def rope_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    column = tl.arange(0, TILE_HALF)[None, :]
    angle, in_head = token * 2 * HALF + column, column < HALF
    cos_low = tl.load(cos + angle, mask=in_head, other=0.0).to(tl.float32)
    cos_high = tl.load(cos + angle + HALF, mask=in_head, other=0.0).to(tl.float32)
    sin_low = tl.load(sin + angle, mask=in_head, other=0.0).to(tl.float32)
    sin_high = tl.load(sin + angle + HALF, mask=in_head, other=0.0).to(tl.float32)
    if BACKWARD:
        sin_low, sin_high = -sin_high, -sin_low
    position, inside = (token * HEADS + head) * 2 * HALF + column, (head < HEADS) & in_head
    low = tl.load(x + position, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(x + position + HALF, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + position, (low * cos_low - high * sin_low).to(out.dtype.element_ty), mask=inside)
    tl.store(out + position + HALF, (high * cos_high + low * sin_high).to(out.dtype.element_ty), mask=inside)


def constants(heads: int, width: int, backward: bool) -> dict[str, int]:
    tile = {"TILE_HEADS": HEADS_PER_TILE, "TILE_HALF": 1 << (width // 2 - 1).bit_length()}
    return {"HEADS": heads, "HALF": width // 2, "BACKWARD": backward} | tile


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    tokens, heads, width = x.shape
    out = x.new_empty(x.shape)
    grid = (tokens, triton.cdiv(heads, HEADS_PER_TILE))
    rope_kernel[grid](
        x.contiguous(), cos.contiguous(), sin.contiguous(), out, **constants(heads, width, backward), num_warps=2
    )
    return out
