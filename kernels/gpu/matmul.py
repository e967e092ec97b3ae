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
    # Computes the transpose. Hopper's tensor cores take only their first operand from registers.
    weight_first: bool = False


AMPERE = {"small": Tiles(64, 64, 64, 4, 3), "large": Tiles(256, 128, 32, 8, 3)}
HOPPER = {"small": Tiles(64, 64, 64, 4, 3, True), "large": Tiles(256, 128, 64, 8, 3, True)}
CDNA = {"small": Tiles(64, 64, 64, 4, 2), "large": Tiles(256, 128, 32, 8, 2)}
TILES = {"sm_80": AMPERE, "sm_86": AMPERE, "sm_89": AMPERE, "sm_90": HOPPER, "sm_120": AMPERE}
TILES |= {"gfx90a": CDNA, "gfx942": CDNA}


def tiles_for(device: torch.device) -> dict[str, Tiles]:
    """The candidates to time."""
    if device.type != "cuda":
        return AMPERE
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return CDNA
    # Before sm_80, Triton's dot gets no tensor cores.
    return TILES.get(f"sm_{card.major}{card.minor}", AMPERE) if card.major >= 8 else {}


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
@triton.jit(do_not_specialize=["tokens", "adds"])
def matmul_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    out: tl.tensor,
    tokens: int,
    adds: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BACKWARD: tl.constexpr,
    EMULATE_BF16: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    WEIGHT_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    AFFINE: tl.constexpr,
) -> None:
    # Neighbouring programs share a strip of the weight, so that it is read from memory about once.
    token = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    first_output = tl.program_id(1) * TILE_OUTPUTS
    x_rows = x + tl.minimum(token, tokens - 1)[:, None] * INPUTS
    if WEIGHT_FIRST:
        total = tl.full((TILE_OUTPUTS, TILE_TOKENS), 0.0, tl.float32)
    else:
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
        if WEIGHT_FIRST:
            total = tl.dot(tl.trans(w_tile) if BACKWARD else w_tile, tl.trans(x_tile), total)
        else:
            total = tl.dot(x_tile, w_tile if BACKWARD else tl.trans(w_tile), total)
    result = (tl.trans(total) if WEIGHT_FIRST else total).to(out.dtype.element_ty)
    output = (first_output + tl.arange(0, TILE_OUTPUTS))[None, :]
    inside = (token[:, None] < tokens) & (output < OUTPUTS)
    place = out + token[:, None] * OUTPUTS + output
    if adds:
        result += tl.load(place, mask=inside, other=0.0)
    tl.store(place, result, mask=inside)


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
        "WEIGHT_FIRST": tiles.weight_first,
        "BLOCK": BLOCK,
    }


def matmul(tiles: Tiles, x: Tensor, weight: QuantizedWeight, backward: bool, into: Tensor | None) -> Tensor:
    """As `Kernels.matmul`, for a weight that `can_fuse`. On a GPU, `x` has 16 bits: fp32 would be computed in TF32."""
    tokens, dtype = len(x), x.dtype
    emulate_bf16 = needs_bf16_emulation(dtype, x.device)
    x = (x.float() if emulate_bf16 else x).contiguous()
    fixed = constants(weight.shape, backward, tiles, emulate_bf16) | {"BITS": weight.bits, "AFFINE": weight.affine}
    out = x.new_empty(tokens, fixed["OUTPUTS"]) if into is None else into.to(x.dtype)
    grid = (triton.cdiv(tokens, tiles.tokens), triton.cdiv(fixed["OUTPUTS"], tiles.outputs))
    tensors, adds = (x, weight.codes, block_scales(weight.scales), weight.levels, out), int(into is not None)
    matmul_kernel[grid](*tensors, tokens, adds, **fixed, num_warps=tiles.warps, num_stages=tiles.stages)
    return into.copy_(out) if into is not None and emulate_bf16 else out.to(dtype)
