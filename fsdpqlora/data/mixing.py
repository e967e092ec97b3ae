"""Mixes several datasets into one epoch."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, filterfalse, islice

import numpy as np

from fsdpqlora.data.document import Document
from fsdpqlora.data.encode import BATCH_ROWS, Advance, Encoder
from fsdpqlora.data.readers.resolve import DataSource
from fsdpqlora.data.stats import DataStats
from fsdpqlora.errors import UserError

MAX_REPEATS = 2**26  # rows that weights may add to an epoch

IsHeld = Callable[[Document], bool]


class CachedMix:
    """Gives each dataset its share of an epoch by repeating examples, never by dropping any.

    If a share is not a multiple of the dataset's size, different examples get the extra repeat in each epoch.
    """

    def __init__(self, parts: list[np.ndarray], weights: list[float] | None = None) -> None:
        """Takes the indices of each dataset's documents."""
        sizes = [len(part) for part in parts]
        self._shares = list(zip(parts, _epoch_sizes(sizes, weights) if weights else sizes, strict=True))
        self.has_extra_repeats = any(size % len(part) for part, size in self._shares if size)

    def epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the epoch's documents in order, and the extra repeats that are among them."""
        chosen = []
        extra = [np.empty(0, np.int32)]
        for part, size in self._shares:
            repeats, remainder = divmod(size, max(1, len(part)))
            counts = np.full(len(part), repeats)
            if remainder:
                # The first epoch's extra repeats are spread evenly over the dataset. Later epochs take the rest.
                first_counts = np.bincount(np.arange(size) * len(part) // size)
                queue = np.argsort(-first_counts, kind="stable")
                turn = np.roll(queue, -epoch * remainder)[:remainder]
                counts[turn] += 1
                extra.append(part[turn])
            chosen.append(np.repeat(part, counts))
        return np.concatenate(chosen), np.concatenate(extra)


class WeightedStreams:
    """Weights streams as `CachedMix` weights cached data. Each dataset continues where the previous epoch stopped."""

    def __init__(self, encoder: Encoder, sources: list[DataSource], weights: list[float]) -> None:
        self._encoder = encoder
        self._sources = sources
        self._weights = weights
        self._counts: list[tuple[int, int]] = []  # each dataset's size and its rows in an epoch, once they are known
        first_rows = (islice(encoder.documents(source, DataStats()), BATCH_ROWS) for source in sources)
        _epoch_sizes([sum(1 for _ in rows) for rows in first_rows], weights)  # refuses an epoch that would never end

    def epoch(
        self, epoch: int, is_held: IsHeld, all_stats: list[DataStats], advance: Advance = lambda _: None
    ) -> Iterator[Document]:
        if epoch and not self._counts:  # a resumed run has not read its first epoch
            deque(self.epoch(0, is_held, [DataStats() for _ in self._sources]), maxlen=0)
        indices = range(len(self._sources))
        starts = [epoch * rows % max(1, size) for size, rows in self._counts] or [0 for _ in indices]

        def one_pass(index: int, stats: DataStats, advance: Advance) -> Iterator[Document]:
            source = self._sources[index]
            rest = filterfalse(is_held, self._encoder.documents(source, stats, advance))
            start = filterfalse(is_held, self._encoder.documents(source, DataStats()))
            return chain(islice(rest, starts[index], None), islice(start, starts[index]))

        streams = [one_pass(index, all_stats[index], advance) for index in indices]
        taken = [0 for _ in indices]
        sizes = dict[int, int]()  # known once a dataset has been read to its end
        while len(sizes) < len(streams):
            usable = (index for index in indices if sizes.get(index) != 0)  # a whole dataset may be held out
            index = min(usable, key=lambda at: (taken[at] + 0.5) / self._weights[at])
            if document := next(streams[index], None):
                taken[index] += 1
                yield document
            else:
                sizes.setdefault(index, taken[index])
                streams[index] = one_pass(index, DataStats(), lambda _: None)
        self._counts = [(sizes[index], taken[index]) for index in indices]


def interleaved(
    encoder: Encoder, sources: list[DataSource], all_stats: list[DataStats], advance: Advance = lambda _: None
) -> Iterator[Document]:
    """Reads each dataset once, interleaved in proportion to their sizes."""
    streams = [encoder.documents(source, stats, advance) for source, stats in zip(sources, all_stats, strict=True)]
    sizes = [source.rows.size() or 0 for source in sources]
    paces = sizes if all(sizes) else [1] * len(sources)
    taken = [0] * len(sources)
    unfinished = list(range(len(sources)))
    while unfinished:
        index = min(unfinished, key=lambda at: (taken[at] + 0.5) / paces[at])
        if document := next(streams[index], None):
            taken[index] += 1
            yield document
        else:
            unfinished.remove(index)


def total_size(sources: list[DataSource]) -> int | None:
    sizes = [source.rows.size() or 0 for source in sources]
    return sum(sizes) if all(sizes) else None


def _epoch_sizes(sizes: list[int], weights: list[float]) -> list[int]:
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    shares = [scale * weight if size else 0 for size, weight in zip(sizes, weights, strict=True)]
    if not sum(shares) - sum(sizes) <= MAX_REPEATS:
        raise UserError(
            f"--dataset_weights {' '.join(f'{weight:g}' for weight in weights)} would make an epoch of over "
            f"{MAX_REPEATS:,} rows, because an epoch includes every row of every dataset.",
            "Bring the weights closer together, or take fewer rows with --dataset_samples.",
        )
    return [round(share) for share in shares]
