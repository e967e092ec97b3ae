"""Fuses dequantizing with the matmul, in Triton: the dense weight exists only as tiles in registers.

    forward:  out [tokens, out] += x [tokens, in] @ W.T
    backward: out [tokens, in] += x [tokens, out] @ W

W is [out, in]. The kernel's INPUTS is the dimension that is summed over, in either direction. With EXPERTS, it is the
grouped matmul that `grouped_matmul.py` launches.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsdpqlora.kernels.gpu.dequantize import decode, needs_bf16_emulation
from fsdpqlora.kernels.gpu.groups import find_group
from fsdpqlora.kernels.gpu.scales import block_scales
from fsdpqlora.kernels.quantized_weight import BLOCK, QuantizedWeight


@dataclass(frozen=True)
class Tiles:
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    # Computes the transpose. Hopper's tensor cores take only their first operand from registers.
    weight_first: bool = False
    # How many programs share one tile's sum. With few tokens, a narrow output has too few tiles to fill a GPU.
    splits: int = 1


MAX_TOKENS_TO_SPLIT = 256


def _candidates(small: Tiles, large: Tiles) -> dict[str, Tiles]:
    return {"small": small, "large": large, "split": replace(small, splits=4)}


AMPERE = _candidates(Tiles(64, 64, 64, 4, 3), Tiles(256, 128, 32, 8, 3))
HOPPER = _candidates(Tiles(64, 64, 64, 4, 3, True), Tiles(256, 128, 64, 8, 3, True))
CDNA = _candidates(Tiles(64, 64, 64, 4, 2), Tiles(256, 128, 32, 8, 2))
TILES = {"sm_80": AMPERE, "sm_86": AMPERE, "sm_89": AMPERE, "sm_90": HOPPER, "sm_120": AMPERE}
TILES |= {"gfx90a": CDNA, "gfx942": CDNA}


def tiles_for(device: torch.device) -> dict[str, Tiles]:
    """Returns the candidates to time."""
    if device.type != "cuda":
        return AMPERE
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return CDNA
    # Before sm_80, Triton's dot gets no tensor cores.
    return TILES.get(f"sm_{properties.major}{properties.minor}", AMPERE) if properties.major >= 8 else {}


@triton.jit
def weight_tile(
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
    """Returns a HEIGHT x WIDTH tile of the weight. Past the edge it repeats real values, which the caller masks out."""
    RUN: tl.constexpr = WIDTH if WIDTH < BLOCK else BLOCK
    row = first_row + tl.arange(0, HEIGHT)
    if ROWS % HEIGHT != 0:
        row = tl.minimum(row, ROWS - 1)
    run = first_column // RUN + tl.arange(0, WIDTH // RUN)
    if COLUMNS % WIDTH != 0:
        run = tl.minimum(run, COLUMNS // RUN - 1)
    runs = row[:, None] * (COLUMNS // RUN) + run[None, :]
    values = (
        decode(codes, levels, runs, RUN, BLOCK, BITS, AFFINE) * tl.load(scales + runs // (BLOCK // RUN))[:, :, None]
    )
    return tl.reshape(values, (HEIGHT, WIDTH))


@triton.jit
def round_to_bf16(values: tl.tensor) -> tl.tensor:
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
    offsets: tl.tensor,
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
    SPLITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    AFFINE: tl.constexpr,
) -> None:
    if EXPERTS:
        # Neighbouring programs share their rows of x, which are larger than an expert's weight.
        expert, first_token, end = find_group(offsets, tl.program_id(1), EXPERTS, TILE_TOKENS)
        if first_token >= end:
            return
        first_output = tl.program_id(0) * TILE_OUTPUTS
        first_block = expert * (INPUTS * OUTPUTS // BLOCK)
        codes += first_block * (BLOCK * BITS // 8)
        scales += first_block
        if AFFINE:
            levels += first_block
    else:
        # Neighbouring programs share a strip of the weight, so that it is read from memory about once.
        first_token = tl.program_id(0).to(tl.int64) * TILE_TOKENS
        end = tokens
        first_output = tl.program_id(1) * TILE_OUTPUTS
    token = first_token + tl.arange(0, TILE_TOKENS)
    x_rows = x + tl.minimum(token, end - 1)[:, None] * INPUTS
    if WEIGHT_FIRST:
        accumulator = tl.full((TILE_OUTPUTS, TILE_TOKENS), 0.0, tl.float32)
    else:
        accumulator = tl.full((TILE_TOKENS, TILE_OUTPUTS), 0.0, tl.float32)
    for round_start in range(0, INPUTS, SPLITS * TILE_INPUTS):
        first = round_start
        if SPLITS > 1:
            first += tl.program_id(2) * TILE_INPUTS
        column = (first + tl.arange(0, TILE_INPUTS))[None, :]
        if INPUTS % (SPLITS * TILE_INPUTS) == 0:
            x_tile = tl.load(x_rows + column)
        else:
            x_tile = tl.load(x_rows + column, mask=column < INPUTS, other=0.0)
            first = tl.minimum(first, (INPUTS - 1) // TILE_INPUTS * TILE_INPUTS)
        if BACKWARD:
            w_tile = weight_tile(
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
            w_tile = weight_tile(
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
        w_tile = round_to_bf16(w_tile) if EMULATE_BF16 else w_tile.to(x.dtype.element_ty)
        if WEIGHT_FIRST:
            accumulator = tl.dot(tl.trans(w_tile) if BACKWARD else w_tile, tl.trans(x_tile), accumulator)
        else:
            accumulator = tl.dot(x_tile, w_tile if BACKWARD else tl.trans(w_tile), accumulator)
    result = (tl.trans(accumulator) if WEIGHT_FIRST else accumulator).to(out.dtype.element_ty)
    output = (first_output + tl.arange(0, TILE_OUTPUTS))[None, :]
    inside = (token[:, None] < end) & (output < OUTPUTS)
    place = out + token[:, None] * OUTPUTS + output
    if SPLITS > 1:  # out is [SPLITS, tokens, OUTPUTS]
        place += tl.program_id(2) * tokens * OUTPUTS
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
        "SPLITS": tiles.splits,
        "EXPERTS": 0,
        "BLOCK": BLOCK,
    }


def format_of(weight: QuantizedWeight) -> dict[str, int]:
    return {"BLOCK": weight.block, "BITS": weight.bits, "AFFINE": weight.affine}


def matmul(tiles: Tiles, x: Tensor, weight: QuantizedWeight, backward: bool, into: Tensor | None) -> Tensor:
    """Does `Kernels.matmul` for a weight that `can_fuse`. On a GPU, `x` has 16 bits: fp32 would be computed in TF32."""
    tokens = len(x)
    dtype = x.dtype
    if tokens > MAX_TOKENS_TO_SPLIT and tiles.splits > 1:
        tiles = replace(tiles, splits=1)
    emulate_bf16 = needs_bf16_emulation(dtype, x.device)
    x = (x.float() if emulate_bf16 else x).contiguous()
    fixed = constants(weight.shape, backward, tiles, emulate_bf16) | format_of(weight)
    outputs = fixed["OUTPUTS"]
    grid = (math.ceil(tokens / tiles.tokens), math.ceil(outputs / tiles.outputs), tiles.splits)
    launch = partial(matmul_kernel[grid], x, weight.codes, block_scales(weight.scales), weight.levels)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    if tiles.splits > 1:
        # The parts are summed afterwards. Atomic additions come in any order, so results would not be reproducible.
        parts = x.new_empty(tiles.splits, tokens, outputs, dtype=torch.float32)
        launch(parts, None, tokens, 0, **fixed, **options)
        return parts.sum(0).to(dtype) if into is None else into.add_(parts.sum(0))
    out = x.new_empty(tokens, outputs) if into is None else into.to(x.dtype)
    launch(out, None, tokens, int(into is not None), **fixed, **options)
    return into.copy_(out) if into is not None and emulate_bf16 else out.to(dtype)
