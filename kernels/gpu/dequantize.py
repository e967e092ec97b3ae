"""Dequantizes a matrix in Triton, from codes [blocks, bytes] to values [out, in].

NF4 and FP4: value = levels[code] * scales[block]
HQQ:         value = (code - levels[block]) * scales[block]
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsdpqlora.kernels.gpu.scales import nested_scale
from fsdpqlora.kernels.quantized_weight import NESTED_BLOCK, NestedScales, QuantizedWeight

CONSTANTS = {"TILE": 32, "NESTED_BLOCK": NESTED_BLOCK}


def needs_bf16_emulation(x_dtype: torch.dtype, device: torch.device) -> bool:
    """Returns whether this is bf16 in Triton's interpreter, which silently computes it wrongly."""
    return device.type == "cpu" and x_dtype == torch.bfloat16


@triton.jit
def _unpack(plane: tl.tensor, part: tl.tensor, RUN: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Returns the codes of the `part`th run in each plane of bytes."""
    BYTES: tl.constexpr = RUN * BITS // 8
    packed = tl.load((plane + part * BYTES)[:, :, None] + tl.arange(0, BYTES)[None, None, :])
    if BITS == 8:
        code = packed
    elif BITS == 4:
        code = tl.join(packed >> 4, packed & 15)
    else:
        shifts = (8 - BITS - BITS * tl.arange(0, 8 // BITS)).to(tl.uint8)
        code = (packed[:, :, :, None] >> shifts[None, None, None, :]) & (2**BITS - 1)
    return tl.reshape(code, (part.shape[0], part.shape[1], RUN)).to(tl.int32)


@triton.jit
def decode(
    codes: tl.tensor,
    levels: tl.tensor,
    run: tl.tensor,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    AFFINE: tl.constexpr,
) -> tl.tensor:
    """Returns the fp32 values of a 2-D grid of runs before their scales, along a new last axis.

    Run r is values [r * RUN, (r + 1) * RUN).
    """
    block = run // (BLOCK // RUN)
    if BITS == 3:
        plane = codes + block * (BLOCK * 3 // 8)
        part = run % (BLOCK // RUN)
        code = _unpack(plane, part, RUN, 2) * 2 + _unpack(plane + BLOCK // 4, part, RUN, 1)
    else:
        code = _unpack(codes, run, RUN, BITS)
    if AFFINE:
        values = code.to(tl.float32) - tl.load(levels + block)[:, :, None]
    else:
        flat = tl.reshape(code, (run.shape[0] * run.shape[1] * RUN,))
        values = tl.reshape(tl.gather(tl.load(levels + tl.arange(0, 16)), flat, 0), (run.shape[0], run.shape[1], RUN))
    return values


@triton.jit(do_not_specialize=["blocks"])
def dequantize_kernel(
    codes: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    scale_table: tl.tensor,
    outer_scales: tl.tensor,
    scale_offset: tl.tensor,
    out: tl.tensor,
    blocks: int,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    NESTED_BLOCK: tl.constexpr,
    NESTED: tl.constexpr,
    BITS: tl.constexpr,
    AFFINE: tl.constexpr,
) -> None:
    block = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    source = tl.minimum(block, blocks - 1)
    if NESTED:
        scale = nested_scale(scales, scale_table, outer_scales, scale_offset, source, NESTED_BLOCK)
    else:
        scale = tl.load(scales + source)
    values = decode(codes, levels, source, BLOCK, BLOCK, BITS, AFFINE) * scale[:, :, None]
    position = block[:, :, None] * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    tl.store(out + position, values.to(out.dtype.element_ty), mask=block[:, :, None] < blocks)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    blocks = len(weight.codes)
    device = weight.codes.device
    stored = torch.float32 if needs_bf16_emulation(dtype, device) else dtype
    rows, columns = weight.shape
    fills_its_blocks = rows * columns == blocks * weight.block
    out = torch.empty(weight.shape if fills_its_blocks else (blocks * weight.block,), dtype=stored, device=device)
    scales = weight.scales
    is_nested = isinstance(scales, NestedScales)
    if isinstance(scales, NestedScales):
        scale_parts: tuple[Tensor | None, ...] = (scales.codes, scales.table, scales.scales, scales.offset)
    else:
        scale_parts = (scales, None, None, None)
    dequantize_kernel[(math.ceil(blocks / CONSTANTS["TILE"]),)](
        weight.codes,
        weight.levels,
        *scale_parts,
        out,
        blocks,
        **CONSTANTS,
        BLOCK=weight.block,
        NESTED=is_nested,
        BITS=weight.bits,
        AFFINE=weight.affine,
        enable_fp_fusion=False,
    )
    if not fills_its_blocks:
        out = out[: rows * columns].view(rows, columns)
    return out if stored == dtype else out.to(dtype)
