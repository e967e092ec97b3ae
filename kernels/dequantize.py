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
def decode(
    codes: tl.tensor, scales: tl.tensor, table: tl.tensor, run: tl.tensor, RUN: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The fp32 values of a 2-D grid of runs, along a new last axis. Run r is values [r * RUN, (r + 1) * RUN)."""
    packed = tl.load(codes + run[:, :, None] * (RUN // 2) + tl.arange(0, RUN // 2)[None, None, :])
    code = tl.reshape(tl.join(packed >> 4, packed & 15), (run.shape[0] * run.shape[1] * RUN,))
    values = tl.gather(tl.load(table + tl.arange(0, 16)), code.to(tl.int32), 0)
    scale = tl.load(scales + run // (BLOCK // RUN))
    return tl.reshape(values, (run.shape[0], run.shape[1], RUN)) * scale[:, :, None]


@triton.jit(do_not_specialize=["blocks"])
def dequantize_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    blocks: int,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    values = decode(codes, scales, table, tl.minimum(block, blocks - 1), BLOCK, BLOCK)
    position = block[:, :, None] * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    tl.store(out + position, values.to(out.dtype.element_ty), mask=block[:, :, None] < blocks)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    blocks, device = len(weight.codes), weight.codes.device
    stored = torch.float32 if needs_bf16_emulation(dtype, device) else dtype
    out = torch.empty(blocks * BLOCK, dtype=stored, device=device)
    grid = (triton.cdiv(blocks, CONSTANTS["TILE"]),)
    dequantize_kernel[grid](weight.codes, block_scales(weight.scales), weight.table, out, blocks, **CONSTANTS)
    rows, columns = weight.shape
    return out[: rows * columns].view(rows, columns).to(dtype)
