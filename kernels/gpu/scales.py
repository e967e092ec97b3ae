"""Undoes double quantization in Triton: `out[i] = table[codes[i]] * outer_scales[i // 256] + offset`.

Scales are a 64th of the values, so a pass of their own is cheap and keeps three dependent loads out of the fused
matmul's main loop. The dequantize kernel has no such loop, and decodes the scales itself.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsdpqlora.kernels.quantized_weight import NESTED_BLOCK, NestedScales

CONSTANTS = {"TILE": 1024, "NESTED_BLOCK": NESTED_BLOCK}


@triton.jit
def nested_scale(
    codes: tl.tensor,
    table: tl.tensor,
    outer_scales: tl.tensor,
    offset: tl.tensor,
    block: tl.tensor,
    NESTED_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Needs `enable_fp_fusion=False`: the product is then rounded before the sum, as in bitsandbytes."""
    code = tl.load(codes + block).to(tl.int32)
    return tl.load(table + code) * tl.load(outer_scales + block // NESTED_BLOCK) + tl.load(offset)


@triton.jit(do_not_specialize=["blocks", "codes_stride"])
def scales_kernel(
    codes: tl.tensor,
    table: tl.tensor,
    outer_scales: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    blocks: int,
    codes_stride: int,
    TILE: tl.constexpr,
    NESTED_BLOCK: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)  # of a stack
    codes += matrix * codes_stride
    outer_scales += matrix * ((blocks + NESTED_BLOCK - 1) // NESTED_BLOCK)
    offset += matrix
    out += matrix * blocks
    block = tl.program_id(0) * TILE + tl.arange(0, TILE)
    scale = nested_scale(codes, table, outer_scales, offset, tl.minimum(block, blocks - 1), NESTED_BLOCK)
    tl.store(out + block, scale, mask=block < blocks)


def block_scales(scales: Tensor | NestedScales) -> Tensor:
    if isinstance(scales, Tensor):
        return scales
    codes = torch.atleast_2d(scales.codes)
    matrices, blocks = codes.shape
    out = torch.empty(matrices * blocks, dtype=torch.float32, device=codes.device)
    scales_kernel[(math.ceil(blocks / CONSTANTS["TILE"]), matrices)](
        codes,
        scales.table,
        scales.scales,
        scales.offset,
        out,
        blocks,
        codes.stride(0),
        **CONSTANTS,
        enable_fp_fusion=False,
    )
    return out
