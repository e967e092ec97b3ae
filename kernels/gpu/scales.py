"""Undo double quantization, in Triton.

Scales are a 64th of the values, so a pass of their own is cheap and keeps three dependent loads out of the
matmul's main loop.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .storage import NESTED_BLOCK, NestedScales

CONSTANTS = {"TILE": 1024, "NESTED_BLOCK": NESTED_BLOCK}


@triton.jit(do_not_specialize=["blocks"])
def scales_kernel(
    codes: tl.tensor,
    table: tl.tensor,
    outer_scales: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    blocks: int,
    TILE: tl.constexpr,
    NESTED_BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = block < blocks
    code = tl.load(codes + block, mask=inside, other=0).to(tl.int32)
    outer = tl.load(outer_scales + block // NESTED_BLOCK, mask=inside, other=0.0)
    tl.store(out + block, tl.load(table + code) * outer + tl.load(offset), mask=inside)


def block_scales(scales: Tensor | NestedScales) -> Tensor:
    if isinstance(scales, Tensor):
        return scales
    blocks = len(scales.codes)
    out = torch.empty(blocks, dtype=torch.float32, device=scales.codes.device)
    grid = (triton.cdiv(blocks, CONSTANTS["TILE"]),)
    # Without fusion the product is rounded before the sum, as in bitsandbytes, and the scales agree to the bit.
    scales_kernel[grid](
        scales.codes, scales.table, scales.scales, scales.offset, out, blocks, **CONSTANTS, enable_fp_fusion=False
    )
    return out
