"""Puts whole documents together into rows that are nearly full."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
POOL_ROWS = 2**13
POOL_TOKENS = 2**21
POOL_ROWS_PACKED = 64
GOOD_FILL = 0.99
SLACKS = (0.02, 0.04, 0.08, 0.16)


def batches(items: Iterable[T], size: Callable[[T], int], is_full: Callable[[list[T], int], bool]) -> Iterator[list[T]]:
    """Groups consecutive items. `is_full` takes a batch and the sum of its items' sizes."""
    batch = []
    total = 0
    for item in items:
        batch.append(item)
        total += size(item)
        if is_full(batch, total):
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch


def pools(items: Iterable[T], length: Callable[[T], int], capacity: int) -> Iterator[list[T]]:
    """Yields pools: groups of consecutive documents that fit in memory and are enough to fill many rows."""
    return batches(items, length, lambda pool, tokens: fills_a_pool(len(pool), tokens, capacity))


def fills_a_pool(documents: int, tokens: int, capacity: int) -> bool:
    return tokens >= POOL_ROWS_PACKED * capacity and (tokens >= POOL_TOKENS or documents >= POOL_ROWS)


def pack(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Returns the documents' indices for each row."""
    rows = _fill_rows(lengths, capacity, 0)
    # If few documents fit in a row, filling early rows exactly uses up the short documents that later rows need.
    if sum(lengths) < GOOD_FILL * capacity * (len(rows) - 1):
        for share in SLACKS:
            rows = min(rows, _fill_rows(lengths, capacity, int(share * capacity)), key=len)
    return rows


def _fill_rows(lengths: Sequence[int], capacity: int, slack: int) -> list[list[int]]:
    """Starts each row with the longest remaining document, then fills it to within `slack` tokens, longest first."""
    waiting: dict[int, list[int]] = {}
    for index in reversed(range(len(lengths))):
        waiting.setdefault(lengths[index], []).append(index)
    sizes = sorted(waiting)
    rows = []

    def take(size: int) -> int:
        if len(waiting[size]) == 1:
            del sizes[bisect_right(sizes, size) - 1]
        return waiting[size].pop()

    while sizes:
        room = capacity
        row = list[int]()
        while sizes and (not row or room >= 8 * sizes[-1]):  # with that much room, the choice does not matter yet
            room -= sizes[-1]
            row.append(take(sizes[-1]))
        fitting = reversed(sizes[: bisect_right(sizes, room)])
        offered = (size for size in fitting for _ in range(min(len(waiting[size]), room // size)))
        rows.append(sorted(row + [take(size) for size in _closest_subset(offered, room, slack)]))
    return sorted(rows)


def _closest_subset(sizes: Iterable[int], room: int, slack: int) -> list[int]:
    """Solves subset sum for `room`, preferring earlier sizes. Bit n of `sums` is set if n is a reachable sum."""
    sums = 1
    within = 2 ** (room + 1) - 1
    steps = []
    for size in sizes:
        steps.append((size, sums))
        sums = (sums | sums << size) & within
        if sums >> max(0, room - slack):
            break
    total = sums.bit_length() - 1
    chosen = []
    for size, without in reversed(steps):
        if not without >> total & 1:
            chosen.append(size)
            total -= size
    return chosen
