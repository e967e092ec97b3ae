"""Tells a program of a grouped kernel which expert's rows are its own, so that the host need not know their counts.

Expert e gets the tiles from `offsets[e] // TILE + e` on. That is enough for its rows, and may leave one tile empty.
"""

import triton
import triton.language as tl


def count_tiles(rows: int, experts: int, tile_rows: int) -> int:
    return rows // tile_rows + experts


@triton.jit
def find_group(
    offsets: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the tile's expert, its first row, and the end of that expert's rows. It is a binary search."""
    expert = tile * 0
    for level in tl.static_range(12):
        if (2048 >> level) < EXPERTS:
            candidate = tl.minimum(expert + (2048 >> level), EXPERTS - 1)
            expert = tl.where(tl.load(offsets + candidate) // TILE + candidate <= tile, candidate, expert)
    start = tl.load(offsets + expert)
    first = start + (tile - start // TILE - expert) * TILE
    return expert.to(tl.int64), first.to(tl.int64), tl.load(offsets + expert + 1).to(tl.int64)


MAX_EXPERTS = 4096  # the most that `find_group`'s binary search covers
