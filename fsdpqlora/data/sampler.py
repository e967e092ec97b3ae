"""Yields the rows of each epoch in their order, from cached tokens or from a stream. A row is a list of documents."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from fsdpqlora.data.cache import CachedDocuments
from fsdpqlora.data.document import Document
from fsdpqlora.data.encode import Encoder
from fsdpqlora.data.mixing import interleaved, one_side, total_size
from fsdpqlora.data.packing import fills_a_pool, pack, pools
from fsdpqlora.data.readers.resolve import DataSource
from fsdpqlora.data.stats import DataStats
from fsdpqlora.system.logging import Progress, log

PackedRow = list[Document]
ROWS_IN_A_FINGERPRINT = 256


def permutation(count: int, seed: int, *place: int) -> np.ndarray:
    return np.random.RandomState([*divmod(seed, 2**32), *place]).permutation(count)  # a frozen algorithm


@dataclass(frozen=True)
class Order:
    seed: int | None  # None keeps the source's order
    capacity: int | None  # of a packed row. None does not pack

    def of(self, count: int, *place: int) -> np.ndarray:
        return np.arange(count) if self.seed is None else permutation(count, self.seed, *place)


class CachedSampler:
    """Shuffles cached documents. They are packed once, so that every epoch has equally many rows."""

    def __init__(self, cached: CachedDocuments, chosen: np.ndarray, order: Order, variant: str = "") -> None:
        self._cached = cached
        self._chosen = chosen
        self._order = order
        self.all_stats = cached.all_stats  # of each data set
        self.stats = DataStats.total(cached.all_stats)
        self.fingerprint = cached.digest + variant
        self.rows_of_each_set = np.histogram(chosen, [*cached.firsts, len(cached)])[0].tolist()
        sizes = cached.lengths()
        # Row i holds the documents `_members[_bounds[i] : _bounds[i + 1]]`. Without packing, that is one.
        self._members = chosen
        self._bounds = np.arange(len(chosen) + 1, dtype=np.int32)
        if order.capacity:
            members = array("i")
            bounds = array("i", [0])
            for pool in pools(chosen[order.of(len(chosen), 0, 0)], lambda index: int(sizes[index]), order.capacity):
                for row in pack(sizes[pool].clip(max=order.capacity).tolist(), order.capacity):
                    members.extend(pool[index] for index in row)
                    bounds.append(len(members))
            self._members = np.array(members)
            self._bounds = np.array(bounds)
        self._lengths = np.add.reduceat(sizes[self._members], self._bounds[:-1], dtype=np.int32)
        self.rows = len(self._lengths)
        self.tokens = int(self._lengths.sum())
        self.documents_per_row = int(np.diff(self._bounds).max(initial=1))  # at most
        self.is_counted = True

    def documents(self) -> Iterator[Document]:
        return map(self._cached.__getitem__, self._chosen)

    def lengths(self, epoch: int) -> np.ndarray:
        return self._lengths[self._order.of(self.rows, epoch)]

    def epoch(self, epoch: int, first: int = 0) -> Iterator[PackedRow]:
        for row in self._order.of(self.rows, epoch)[first:]:
            yield [self._cached[index] for index in self._members[self._bounds[row] : self._bounds[row + 1]]]


class StreamingSampler:
    """Holds one pool of neighbours at a time, and packs and shuffles within it. It resumes by reading up to its row."""

    def __init__(self, sources: list[DataSource], encoder: Encoder, order: Order, counts: bool) -> None:
        """Reads the first rows, so that a mistake in them stops the run now. With `counts`, it reads all."""
        self._sources = sources
        self._encoder = encoder
        self._order = order
        self.all_stats = [DataStats() for _ in sources]
        self.rows = 0
        self.tokens = 0
        self.documents_per_row = 1  # at most, in the rows that were read
        documents = 0
        with Progress("Counting the rows", total_size(sources)) as progress:
            every = self._pools(self._read(self.all_stats, progress.advance))
            for pool in islice(every, None if counts else 1):
                self.rows += len(pool)
                self.tokens += sum(len(document.tokens) for row in pool for document in row)
                self.documents_per_row = max(self.documents_per_row, *map(len, pool))
                documents += sum(map(len, pool))
        self.stats = DataStats.total(self.all_stats)
        self.is_counted = counts or not fills_a_pool(documents, self.tokens, order.capacity or 0)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256("".join(json.dumps(source.rows.fingerprint()) for source in self._sources).encode())
        for document in islice(self.documents(), ROWS_IN_A_FINGERPRINT):
            digest.update(document.tokens.tobytes() + bytes(branch.side for branch in document.branches))
        return digest.hexdigest()

    def documents(self) -> Iterator[Document]:
        return self._read([DataStats() for _ in self._sources])

    def epoch(self, epoch: int, first: int = 0) -> Iterator[PackedRow]:
        if first:
            log.info(f"Reading the stream up to row {first:,}")
        return islice(self._shuffled(epoch), first, None)

    def _shuffled(self, epoch: int) -> Iterator[PackedRow]:
        all_stats = [DataStats() for _ in self._sources]
        for number, pool in enumerate(self._pools(self._read(all_stats))):
            yield from (pool[index] for index in self._order.of(len(pool), epoch, number))
        for source, stats, start in zip(self._sources, all_stats, self.all_stats, strict=True):
            if not epoch and stats.rows > start.rows:
                stats.report(source.name, self._encoder.context_length)

    def _read(self, all_stats: list[DataStats], advance: Callable[[int], None] = lambda _: None) -> Iterator[Document]:
        config = self._encoder.config
        documents = interleaved(self._encoder, self._sources, all_stats, config.dataset_weights, advance)
        return one_side(documents, config.eval_fraction, held_out=False)

    def _pools(self, documents: Iterator[Document]) -> Iterator[list[PackedRow]]:
        capacity = self._order.capacity
        for pool in pools(documents, lambda document: len(document.tokens), capacity or 0):
            lengths = [min(len(document.tokens), capacity or 0) for document in pool]  # a pair may be longer
            rows = pack(lengths, capacity) if capacity else [[index] for index in range(len(pool))]
            yield [[pool[index] for index in row] for row in rows]


Sampler = CachedSampler | StreamingSampler
