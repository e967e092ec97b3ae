"""Dropout from keys, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from .reference import Mask

CONSTANTS = {"TILE_ROWS": 16, "TILE_COLUMNS": 256}


@triton.jit(do_not_specialize=["tokens", "salt", "threshold"])
def dropout_kernel(
    x: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    out: tl.tensor,
    tokens: int,
    width: int,
    salt: int,
    threshold: int,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    row_key = tl.load(row_keys + row, mask=row < tokens, other=0) * salt
    kept = row_key * tl.load(column_keys + column, mask=column < width, other=0) > threshold
    position, inside = row * width + column, (row < tokens) & (column < width)
    values = tl.load(x + position, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + position, tl.where(kept, values, 0.0).to(out.dtype.element_ty), mask=inside)


def dropout(x: Tensor, mask: Mask, out: Tensor) -> Tensor:
    tokens, width = x.shape
    grid = (triton.cdiv(tokens, CONSTANTS["TILE_ROWS"]), triton.cdiv(width, CONSTANTS["TILE_COLUMNS"]))
    dropout_kernel[grid](
        x.contiguous(), mask.rows, mask.columns, out, tokens, width, mask.salt, mask.threshold, **CONSTANTS
    )
    return out
