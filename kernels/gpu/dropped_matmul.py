"""Computes the adapters' three matmuls with dropout inside them, in Triton, so that no dropped copy is written.

For v [tokens, WIDTH], drop(v) keeps v[i, j] if row_keys[i] * salt * column_keys[j] > threshold, in wrapping int32.

    "x":       out [tokens, RANK] = drop(left) @ right
    "matrix":  out [RANK, WIDTH] = left @ drop(right)
    "product": out [tokens, WIDTH] += drop(left @ right)
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsdpqlora.kernels.dropout_mask import DropTarget, Mask
from fsdpqlora.kernels.gpu.dequantize import needs_bf16_emulation

# Each tile is (rows, summed values, columns). "x" and "matrix" have small outputs, so need small tiles to fill the SMs.
TILES = {"x": (16, 128, 16), "matrix": (16, 128, 64), "product": (64, 16, 128)}


@triton.jit
def _drop(
    values: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    token: tl.tensor,
    feature: tl.tensor,
    tokens: int,
    salt: int,
    threshold: int,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    row_key = tl.load(row_keys + token, mask=token < tokens, other=0) * salt
    column_key = tl.load(column_keys + feature, mask=feature < WIDTH, other=0)
    return tl.where(row_key[:, None] * column_key[None, :] > threshold, values, 0.0).to(values.dtype)


@triton.jit(do_not_specialize=["tokens", "salt", "threshold", "accumulate"])
def dropped_matmul_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    tokens: int,
    salt: int,
    threshold: int,
    accumulate: int,
    LEFT_DOWN: tl.constexpr,
    LEFT_ACROSS: tl.constexpr,
    RIGHT_DOWN: tl.constexpr,
    RIGHT_ACROSS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    KNOWN_DEPTH: tl.constexpr,
    DROP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_SUMMED: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    if DROP == "x":
        rows, depth, columns = tokens, WIDTH, RANK
    elif DROP == "matrix":
        rows, depth, columns = RANK, tokens, WIDTH
    else:
        rows, depth, columns = tokens, RANK, WIDTH
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    is_row = (row < rows)[:, None]
    is_column = (column < columns)[None, :]

    accumulator = tl.full((TILE_ROWS, TILE_COLUMNS), 0.0, tl.float32)
    for first in range(0, KNOWN_DEPTH if KNOWN_DEPTH else tokens, TILE_SUMMED):
        summed = (first + tl.arange(0, TILE_SUMMED)).to(tl.int64)
        left_place = left + row[:, None] * LEFT_DOWN + summed[None, :] * LEFT_ACROSS
        right_place = right + summed[:, None] * RIGHT_DOWN + column[None, :] * RIGHT_ACROSS
        left_tile = tl.load(left_place, mask=is_row & (summed < depth)[None, :], other=0.0)
        right_tile = tl.load(right_place, mask=(summed < depth)[:, None] & is_column, other=0.0)
        if DROP == "x":
            left_tile = _drop(left_tile, row_keys, column_keys, row, summed, tokens, salt, threshold, WIDTH)
        if DROP == "matrix":
            right_tile = _drop(right_tile, row_keys, column_keys, summed, column, tokens, salt, threshold, WIDTH)
        accumulator = tl.dot(left_tile, right_tile, accumulator)

    if DROP == "product":
        accumulator = _drop(accumulator, row_keys, column_keys, row, column, tokens, salt, threshold, WIDTH)
    place = out + row[:, None] * columns + column[None, :]
    if accumulate:
        accumulator += tl.load(place, mask=is_row & is_column, other=0.0)
    tl.store(place, accumulator.to(out.dtype.element_ty), mask=is_row & is_column)


def constants(drop: DropTarget, width: int, rank: int, strides: tuple[int, ...]) -> dict[str, int | str]:
    names = ("LEFT_DOWN", "LEFT_ACROSS", "RIGHT_DOWN", "RIGHT_ACROSS", "TILE_ROWS", "TILE_SUMMED", "TILE_COLUMNS")
    known_depth = {"x": width, "matrix": 0, "product": rank}[drop]
    return {
        "WIDTH": width,
        "RANK": rank,
        "KNOWN_DEPTH": known_depth,
        "DROP": drop,
        **dict(zip(names, (*strides, *TILES[drop]), strict=True)),
    }


def dropped_matmul(
    x: Tensor, matrix: Tensor, mask: Mask, drop: DropTarget, into: Tensor | None = None
) -> Tensor | None:
    """Does `Kernels.dropped_matmul`. Returns None for fp32 on a GPU, which would be computed in TF32."""
    dtype = x.dtype
    if dtype == torch.float32 and not x.is_cpu:
        return None
    if needs_bf16_emulation(dtype, x.device):
        x = x.float()
        matrix = matrix.float()
    rows, depth = x.shape
    columns = matrix.shape[1]
    # Strides are constants, so none may depend on the token count, or each micro-batch would be compiled anew.
    if drop == "matrix":
        rank, tokens, width = rows, depth, columns
        x = x if x.stride(0) == 1 else x.T.contiguous().T
        matrix = matrix.contiguous()
    else:
        tokens = rows
        width, rank = (depth, columns) if drop == "x" else (columns, depth)
        x = x if x.stride(1) == 1 else x.contiguous()
    out = x.new_empty(rows, columns) if into is None else into.to(x.dtype)
    fixed = constants(drop, width, rank, (*x.stride(), *matrix.stride()))
    if x.is_cpu:  # the interpreter of Triton 3.6 needs constant loop bounds
        fixed["KNOWN_DEPTH"] = depth
    tile_rows, _, tile_columns = TILES[drop]
    dropped_matmul_kernel[(math.ceil(rows / tile_rows), math.ceil(columns / tile_columns))](
        x,
        matrix,
        out,
        mask.rows,
        mask.columns,
        tokens,
        mask.salt,
        mask.threshold,
        int(into is not None),
        **fixed,
    )
    return out.to(dtype) if into is None or out is into else into.copy_(out)
