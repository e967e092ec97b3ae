"""The fused dequantize-matmul, in Triton: the dense weight exists only as tiles in registers."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dequantize import decode, needs_bf16_emulation
from .scales import block_scales
from .storage import BLOCK, QuantizedWeight


@dataclass(frozen=True)
class Tiles:
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


SMALL_BATCH = Tiles(tokens=64, outputs=64, inputs=64, warps=4, stages=3)
LARGE_BATCH = Tiles(tokens=256, outputs=128, inputs=32, warps=8, stages=3)
FULL_PRECISION = Tiles(tokens=64, outputs=64, inputs=32, warps=8, stages=2)
SMALL_BATCH_TOKENS = 128


def choose_tiles(tokens: int, dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32:
        return FULL_PRECISION
    return SMALL_BATCH if tokens <= SMALL_BATCH_TOKENS else LARGE_BATCH


@triton.jit
def _weight_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    AFFINE: tl.constexpr,
) -> tl.tensor:
    """A HEIGHT x WIDTH tile of the weight. Past the edge it repeats real values, which the caller masks out."""
    RUN: tl.constexpr = WIDTH if WIDTH < BLOCK else BLOCK
    row = first_row + tl.arange(0, HEIGHT)
    if ROWS % HEIGHT != 0:
        row = tl.minimum(row, ROWS - 1)
    run = first_column // RUN + tl.arange(0, WIDTH // RUN)
    if COLUMNS % WIDTH != 0:
        run = tl.minimum(run, COLUMNS // RUN - 1)
    values = decode(codes, scales, levels, row[:, None] * (COLUMNS // RUN) + run[None, :], RUN, BLOCK, BITS, AFFINE)
    return tl.reshape(values, (HEIGHT, WIDTH))


@triton.jit
def _round_to_bf16(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.uint32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)


# The number of tokens changes at every step, and must not cause a recompilation.
@triton.jit(do_not_specialize=["tokens"])
def matmul_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    out: tl.tensor,
    tokens: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BACKWARD: tl.constexpr,
    EMULATE_BF16: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    AFFINE: tl.constexpr,
) -> None:
    # Neighbouring programs share a strip of the weight, so that it is read from memory about once.
    token = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    first_output = tl.program_id(1) * TILE_OUTPUTS
    x_rows = x + tl.minimum(token, tokens - 1)[:, None] * INPUTS
    total = tl.full((TILE_TOKENS, TILE_OUTPUTS), 0.0, tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        column = (first + tl.arange(0, TILE_INPUTS))[None, :]
        if INPUTS % TILE_INPUTS == 0:
            x_tile = tl.load(x_rows + column)
        else:
            x_tile = tl.load(x_rows + column, mask=column < INPUTS, other=0.0)
        if BACKWARD:
            w_tile = _weight_tile(
                codes,
                scales,
                levels,
                first,
                first_output,
                INPUTS,
                OUTPUTS,
                TILE_INPUTS,
                TILE_OUTPUTS,
                BLOCK,
                BITS,
                AFFINE,
            )
        else:
            w_tile = _weight_tile(
                codes,
                scales,
                levels,
                first_output,
                first,
                OUTPUTS,
                INPUTS,
                TILE_OUTPUTS,
                TILE_INPUTS,
                BLOCK,
                BITS,
                AFFINE,
            )
        w_tile = _round_to_bf16(w_tile) if EMULATE_BF16 else w_tile.to(x.dtype.element_ty)
        # "ieee" keeps fp32 from being computed in TF32; 16-bit inputs use the tensor cores regardless.
        total = tl.dot(x_tile, w_tile if BACKWARD else tl.trans(w_tile), total, input_precision="ieee")
    output = (first_output + tl.arange(0, TILE_OUTPUTS))[None, :]
    inside = (token[:, None] < tokens) & (output < OUTPUTS)
    tl.store(out + token[:, None] * OUTPUTS + output, total.to(out.dtype.element_ty), mask=inside)


def constants(shape: tuple[int, int], backward: bool, tiles: Tiles, emulate_bf16: bool = False) -> dict[str, int]:
    inputs, outputs = shape if backward else reversed(shape)
    return {
        "INPUTS": inputs,
        "OUTPUTS": outputs,
        "BACKWARD": backward,
        "EMULATE_BF16": emulate_bf16,
        "TILE_TOKENS": tiles.tokens,
        "TILE_OUTPUTS": tiles.outputs,
        "TILE_INPUTS": tiles.inputs,
        "BLOCK": BLOCK,
    }


def can_fuse(weight: QuantizedWeight) -> bool:
    """A tile needs whole blocks in each row, and the kernel counts a weight's values in 32 bits."""
    rows, columns = weight.shape
    return columns % BLOCK == 0 and rows * columns < 2**31


def matmul(x: Tensor, weight: QuantizedWeight, backward: bool) -> Tensor:
    """`x @ W.T`, or `x @ W` in the backward pass, for a 2-D `x` and a weight that `can_fuse`."""
    tokens, dtype = len(x), x.dtype
    tiles = choose_tiles(tokens, dtype)
    emulate_bf16 = needs_bf16_emulation(dtype, x.device)
    x = (x.float() if emulate_bf16 else x).contiguous()
    fixed = constants(weight.shape, backward, tiles, emulate_bf16) | {"BITS": weight.bits, "AFFINE": weight.affine}
    out = x.new_empty(tokens, fixed["OUTPUTS"])
    grid = (triton.cdiv(tokens, tiles.tokens), triton.cdiv(fixed["OUTPUTS"], tiles.outputs))
    scales = block_scales(weight.scales)
    matmul_kernel[grid](
        x, weight.codes, scales, weight.levels, out, tokens, **fixed, num_warps=tiles.warps, num_stages=tiles.stages
    )
    return out.to(dtype)
