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
    """The documents' indices for each row. A row takes the longest that waits, and then whichever fill it best."""
    waiting: dict[int, list[int]] = {}
    for index in reversed(range(len(lengths))):
        waiting.setdefault(lengths[index], []).append(index)
    sizes, rows = sorted(waiting), []

    def take(size: int) -> int:
        if len(waiting[size]) == 1:
            del sizes[bisect_right(sizes, size) - 1]
        return waiting[size].pop()

    while sizes:
        room, row = capacity, list[int]()
        while sizes and (not row or room >= 8 * sizes[-1]):  # with that much room, the choice does not matter yet
            room -= sizes[-1]
            row.append(take(sizes[-1]))
        fitting = reversed(sizes[: bisect_right(sizes, room)])
        offered = (size for size in fitting for _ in range(min(len(waiting[size]), room // size)))
        rows.append(sorted(row + [take(size) for size in _fullest(offered, room)]))
    return sorted(rows)


def _fullest(sizes: Iterable[int], room: int) -> list[int]:
    """Those whose sum comes closest to `room`, taken from as early as possible. Bit n of `sums` says that n is one."""
    sums, within, steps = 1, 2 ** (room + 1) - 1, []
    for size in sizes:
        steps.append((size, sums))
        if (sums := (sums | sums << size) & within) >> room:
            break
    total, chosen = sums.bit_length() - 1, []
    for size, without in reversed(steps):
        if not without >> total & 1:
            chosen.append(size)
            total -= size
    return chosen
