"""Puts whole documents together into rows that are nearly full."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
POOL_ROWS, POOL_TOKENS, POOL_ROWS_PACKED = 2**13, 2**21, 64


def pools(items: Iterable[T], length: Callable[[T], int], capacity: int) -> Iterator[list[T]]:
    """Runs of neighbours that are few enough to hold, and enough to fill many rows."""
    pool, tokens = [], 0
    for item in items:
        pool.append(item)
        tokens += length(item)
        if tokens >= POOL_ROWS_PACKED * capacity and (tokens >= POOL_TOKENS or len(pool) >= POOL_ROWS):
            yield pool
            pool, tokens = [], 0
    if pool:
        yield pool


def pack(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """The documents' indices for each row, with the rows in the order of their first documents."""
    waiting = sorted(range(len(lengths)), key=lambda index: (lengths[index], -index))
    sizes, rows = [lengths[index] for index in waiting], []
    while waiting:
        row, room = list[int](), capacity
        while (at := bisect_right(sizes, room) - 1) >= 0:
            if row and 0 < room - sizes[at] < sizes[0] and room >= 2 * sizes[0]:
                # The longest that fits would leave a gap that none can fill. Two shorter ones usually come closer.
                half = bisect_right(sizes, room // 2) - 1
                others = (
                    other for other in range(bisect_right(sizes, room - sizes[half]) - 1, -1, -1) if other != half
                )
                if (other := next(others, None)) is not None and sizes[half] + sizes[other] > sizes[at]:
                    at = half
            room -= sizes.pop(at)
            row.append(waiting.pop(at))
        rows.append(sorted(row))
    return sorted(rows)
