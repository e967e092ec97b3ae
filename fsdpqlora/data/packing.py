"""Puts whole documents together into rows that are nearly full."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
POOL_ROWS, POOL_TOKENS, POOL_ROWS_PACKED = 2**13, 2**21, 64
FULL, SLACKS = 0.99, (0.02, 0.04, 0.08, 0.16)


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
    """The documents' indices for each row."""
    rows = _fill_rows(lengths, capacity, 0)
    # Where few documents share a row, filling the first rows to the brim uses up the short ones that the last need.
    for share in SLACKS if sum(lengths) < FULL * capacity * (len(rows) - 1) else ():
        rows = min(rows, _fill_rows(lengths, capacity, int(share * capacity)), key=len)
    return rows


def _fill_rows(lengths: Sequence[int], capacity: int, slack: int) -> list[list[int]]:
    """A row takes the longest that waits, and then the longest ones that fill it to within `slack`."""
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
        rows.append(sorted(row + [take(size) for size in _fullest(offered, room, slack)]))
    return sorted(rows)


def _fullest(sizes: Iterable[int], room: int, slack: int) -> list[int]:
    """Those whose sum comes closest to `room`, taken from as early as possible. Bit n of `sums` says that n is one."""
    sums, within, steps = 1, 2 ** (room + 1) - 1, []
    for size in sizes:
        steps.append((size, sums))
        if (sums := (sums | sums << size) & within) >> max(0, room - slack):
            break
    total, chosen = sums.bit_length() - 1, []
    for size, without in reversed(steps):
        if not without >> total & 1:
            chosen.append(size)
            total -= size
    return chosen
