"""Multiplies each expert's rows by its own matrix in Triton, in one launch whatever the number of experts.

    grouped_matmul:       out[rows of e] += x[rows of e] @ W[e].T, or @ W[e] in the backward pass. W is quantized
    grouped_dense_matmul: out[rows of e] = x[rows of e] @ matrices[e]
    grouped_weight_grad:  out[e] = x[rows of e].T @ grad_out[rows of e]

Each returns None for a case that it cannot take.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsdpqlora.kernels.gpu import matmul
from fsdpqlora.kernels.gpu.dequantize import needs_bf16_emulation
from fsdpqlora.kernels.gpu.groups import MAX_EXPERTS, count_tiles, find_group
from fsdpqlora.kernels.gpu.scales import block_scales
from fsdpqlora.kernels.grouped_reference import Groups
from fsdpqlora.kernels.quantized_weight import QuantizedStack, can_fuse

TILE_ROWS = 64


def _can_take(x: Tensor, groups: Groups) -> bool:
    return (x.is_cpu or x.dtype != torch.float32) and groups.experts <= MAX_EXPERTS  # a GPU would compute fp32 in TF32


def _operand(x: Tensor) -> Tensor:
    return x.float() if needs_bf16_emulation(x.dtype, x.device) else x


def grouped_matmul(
    candidates: dict[str, matmul.Tiles],
    x: Tensor,
    stack: QuantizedStack,
    groups: Groups,
    backward: bool,
    into: Tensor | None,
) -> Tensor | None:
    weight = stack.all
    if not (_can_take(x, groups) and can_fuse(weight)):
        return None
    fills_a_large_tile = len(x) >= stack.experts * candidates["large"].tokens
    tiles = candidates["large" if fills_a_large_tile else "small"]
    fixed = matmul.constants(weight.shape, backward, tiles, needs_bf16_emulation(x.dtype, x.device))
    fixed |= matmul.format_of(weight) | {"EXPERTS": stack.experts}
    rows = _operand(x).contiguous()
    out = rows.new_empty(len(x), fixed["OUTPUTS"]) if into is None else _operand(into)
    grid = (math.ceil(fixed["OUTPUTS"] / tiles.outputs), count_tiles(len(x), stack.experts, tiles.tokens))
    matmul.matmul_kernel[grid](
        rows,
        weight.codes,
        block_scales(weight.scales),
        weight.levels,
        out,
        groups.offsets,
        len(x),
        int(into is not None),
        **fixed,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out.to(x.dtype) if into is None or out is into else into.copy_(out)


@triton.jit
def grouped_dense_kernel(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    expert, first_row, end = find_group(offsets, tl.program_id(1), EXPERTS, TILE_ROWS)
    if first_row >= end:
        return
    row = (first_row + tl.arange(0, TILE_ROWS))[:, None]
    output = (tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    matrix = matrices + expert * EXPERT_STRIDE + output * OUTPUT_STRIDE
    accumulator = tl.full((TILE_ROWS, TILE_OUTPUTS), 0.0, tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        summed = first + tl.arange(0, TILE_INPUTS)
        x_tile = tl.load(x + row * INPUTS + summed[None, :], mask=(row < end) & (summed < INPUTS)[None, :], other=0.0)
        is_inside = (summed < INPUTS)[:, None] & (output < OUTPUTS)
        matrix_tile = tl.load(matrix + summed[:, None] * INPUT_STRIDE, mask=is_inside, other=0.0)
        accumulator = tl.dot(x_tile, matrix_tile, accumulator)
    tl.store(out + row * OUTPUTS + output, accumulator.to(out.dtype.element_ty), mask=(row < end) & (output < OUTPUTS))


@triton.jit
def grouped_weight_grad_kernel(
    x: tl.tensor,
    grad_out: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    expert = tl.program_id(2).to(tl.int64)
    column = tl.program_id(0) * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
    output = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    first = tl.load(offsets + expert).to(tl.int64)
    end = tl.load(offsets + expert + 1)
    accumulator = tl.full((TILE_INPUTS, TILE_OUTPUTS), 0.0, tl.float32)
    while first < end:  # the interpreter of Triton 3.6 cannot take a range between loaded values
        row = (first + tl.arange(0, TILE_ROWS))[:, None]
        x_tile = tl.load(x + row * INPUTS + column[None, :], mask=(row < end) & (column < INPUTS)[None, :], other=0.0)
        grad_tile = tl.load(grad_out + row * OUTPUTS + output, mask=(row < end) & (output < OUTPUTS), other=0.0)
        accumulator = tl.dot(tl.trans(x_tile), grad_tile, accumulator)
        first += TILE_ROWS
    place = out + (expert * INPUTS + column[:, None]) * OUTPUTS + output
    tl.store(place, accumulator.to(out.dtype.element_ty), mask=(column < INPUTS)[:, None] & (output < OUTPUTS))


def constants(inputs: int, outputs: int) -> dict[str, int]:
    """Returns tiles that suit an adapter's narrow side too. Triton's dot needs sides of at least 16."""
    return {
        "INPUTS": inputs,
        "OUTPUTS": outputs,
        "TILE_ROWS": TILE_ROWS,
        "TILE_INPUTS": 16 if inputs <= 16 else 64,
        "TILE_OUTPUTS": 16 if outputs <= 16 else 64,
    }


def grouped_dense_matmul(x: Tensor, matrices: Tensor, groups: Groups) -> Tensor | None:
    if not _can_take(x, groups):
        return None
    experts, inputs, outputs = matrices.shape
    fixed = constants(inputs, outputs)
    matrices = _operand(matrices)
    out = matrices.new_empty(len(x), outputs)
    grid = (math.ceil(outputs / fixed["TILE_OUTPUTS"]), count_tiles(len(x), experts, TILE_ROWS))
    strides = dict(zip(("EXPERT_STRIDE", "INPUT_STRIDE", "OUTPUT_STRIDE"), matrices.stride(), strict=True))
    grouped_dense_kernel[grid](_operand(x).contiguous(), matrices, out, groups.offsets, experts, **fixed, **strides)
    return out.to(x.dtype)


def grouped_weight_grad(x: Tensor, grad_out: Tensor, groups: Groups) -> Tensor | None:
    if not _can_take(x, groups):
        return None
    inputs = x.shape[1]
    outputs = grad_out.shape[1]
    fixed = constants(inputs, outputs)
    rows = _operand(x).contiguous()
    out = rows.new_empty(groups.experts, inputs, outputs)
    grid = (math.ceil(inputs / fixed["TILE_INPUTS"]), math.ceil(outputs / fixed["TILE_OUTPUTS"]), groups.experts)
    grouped_weight_grad_kernel[grid](rows, _operand(grad_out).contiguous(), out, groups.offsets, **fixed)
    return out.to(x.dtype)
