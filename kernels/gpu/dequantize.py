"""Dequantize a whole matrix, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .scales import block_scales
from .storage import BLOCK, QuantizedWeight

CONSTANTS = {"TILE": 32, "BLOCK": BLOCK}


def needs_bf16_emulation(x_dtype: torch.dtype, device: torch.device) -> bool:
    """Triton's interpreter computes wrong results in bf16 without a word."""
    return device.type == "cpu" and x_dtype == torch.bfloat16


@triton.jit
def _unpack(plane: tl.tensor, part: tl.tensor, RUN: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The codes of the `part`th run in each plane of bytes."""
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
    scales: tl.tensor,
    levels: tl.tensor,
    run: tl.tensor,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    AFFINE: tl.constexpr,
) -> tl.tensor:
    """The fp32 values of a 2-D grid of runs, along a new last axis. Run r is values [r * RUN, (r + 1) * RUN)."""
    block = run // (BLOCK // RUN)
    if BITS == 3:
        plane, part = codes + block * (BLOCK * 3 // 8), run % (BLOCK // RUN)
        code = _unpack(plane, part, RUN, 2) * 2 + _unpack(plane + BLOCK // 4, part, RUN, 1)
    else:
        code = _unpack(codes, run, RUN, BITS)
    if AFFINE:
        values = code.to(tl.float32) - tl.load(levels + block)[:, :, None]
    else:
        flat = tl.reshape(code, (run.shape[0] * run.shape[1] * RUN,))
        values = tl.reshape(tl.gather(tl.load(levels + tl.arange(0, 16)), flat, 0), (run.shape[0], run.shape[1], RUN))
    return values * tl.load(scales + block)[:, :, None]


@triton.jit(do_not_specialize=["blocks"])
def dequantize_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    out: tl.tensor,
    blocks: int,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    AFFINE: tl.constexpr,
) -> None:
    block = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    values = decode(codes, scales, levels, tl.minimum(block, blocks - 1), BLOCK, BLOCK, BITS, AFFINE)
    position = block[:, :, None] * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    tl.store(out + position, values.to(out.dtype.element_ty), mask=block[:, :, None] < blocks)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    blocks, device = len(weight.codes), weight.codes.device
    stored = torch.float32 if needs_bf16_emulation(dtype, device) else dtype
    out = torch.empty(blocks * BLOCK, dtype=stored, device=device)
    grid = (triton.cdiv(blocks, CONSTANTS["TILE"]),)
    dequantize_kernel[grid](
        weight.codes,
        block_scales(weight.scales),
        weight.levels,
        out,
        blocks,
        **CONSTANTS,
        BITS=weight.bits,
        AFFINE=weight.affine,
    )
    rows, columns = weight.shape
    return out[: rows * columns].view(rows, columns).to(dtype)
