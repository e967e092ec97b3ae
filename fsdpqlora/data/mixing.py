"""Mixes several datasets into one epoch, and chooses which of its rows are held out."""

import math
import zlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import count

import numpy as np

from fsdpqlora.data.document import Document
from fsdpqlora.data.encode import Encoder
from fsdpqlora.data.readers.resolve import DataSource
from fsdpqlora.data.stats import DataStats


def repeated(parts: list[np.ndarray], weights: list[float] | None) -> list[np.ndarray]:
    """Gives each dataset its share of the rows. None loses a row for that: the others repeat theirs, evenly."""
    if not weights:
        return parts
    scale = max(len(part) / weight for part, weight in zip(parts, weights, strict=True))
    sizes = [round(scale * weight) if len(part) else 0 for part, weight in zip(parts, weights, strict=True)]
    return [part[np.arange(size) * len(part) // max(1, size)] for part, size in zip(parts, sizes, strict=True)]


def interleaved(
    encoder: Encoder,
    sources: list[DataSource],
    all_stats: list[DataStats],
    weights: list[float] | None = None,
    advance: Callable[[int], None] = lambda _: None,
) -> Iterator[Document]:
    """Does for streams what `repeated` does.

    Without weights each dataset is read once, at a pace that suits its size.
    """
    streams = [encoder.documents(source, stats, advance) for source, stats in zip(sources, all_stats, strict=True)]
    sizes = [source.rows.size() or 0 for source in sources]
    paces = weights or (sizes if all(sizes) else [1] * len(sources))
    taken = [0] * len(sources)
    unfinished = list(range(len(sources)))
    while unfinished:
        index = min(range(len(sources)) if weights else unfinished, key=lambda at: (taken[at] + 0.5) / paces[at])
        if document := next(streams[index], None):
            taken[index] += 1
            yield document
            continue
        unfinished = [other for other in unfinished if other != index]
        streams[index] = encoder.documents(sources[index], DataStats())


def total_size(sources: list[DataSource]) -> int | None:
    sizes = [source.rows.size() or 0 for source in sources]
    return sum(sizes) if all(sizes) else None


def held_out_among(keys: np.ndarray, fraction: float | None) -> np.ndarray:
    """Returns whether each document is held out, by the key of its row. Equal rows fall on the same side."""
    if not fraction:
        return np.zeros(len(keys), bool)
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    sides = np.empty(len(firsts), bool)
    sides[np.argsort(firsts)] = np.fromiter(_sides(fraction), bool, len(firsts))
    return sides[groups]


def one_side(documents: Iterator[Document], fraction: float | None, held_out: bool) -> Iterator[Document]:
    """Makes the choice of `held_out_among` in a stream, and yields one side."""
    if not fraction:
        yield from () if held_out else documents
        return
    sides = _sides(fraction)
    seen = dict[int, bool]()
    for document in documents:
        if document.key not in seen:
            seen[document.key] = next(sides)
        if seen[document.key] == held_out:
            yield document


def _sides(fraction: float) -> Iterator[bool]:
    """Holds out one of every 1 / fraction, from the first on. No count and no seed is needed to say which."""
    share = Fraction(str(fraction))
    start = 0
    for stratum in count():
        stop = math.ceil((stratum + 1) / share)
        chosen = start + zlib.crc32(b"%d" % stratum) % (stop - start) if stratum else 0
        yield from (index == chosen for index in range(start, stop))
        start = stop
