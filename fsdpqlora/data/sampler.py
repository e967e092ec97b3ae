"""The rows of each epoch in their order, from cached tokens or from a stream. A row is a list of documents."""

import hashlib
import json
import math
import zlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import islice
from typing import TypeVar

import numpy as np

from ..console import Progress, log
from .cache import Cached
from .encode import Document, Encoder
from .packing import pack, pools
from .sources import Source
from .summary import Summary

T = TypeVar("T")
Row = list[Document]
ROWS_IN_A_FINGERPRINT = 256


def permutation(count: int, seed: int, *place: int) -> np.ndarray:
    return np.random.RandomState([*divmod(seed, 2**32), *place]).permutation(count)  # a frozen algorithm


def part_of(items: Iterable[T], fraction: float | None, held_out: bool) -> Iterator[T]:
    """One of every 1 / fraction is held out, from the first on. No count and no seed is needed to say which."""
    share, stratum, chosen, following = Fraction(str(fraction or 0)), 0, 0 if fraction else -1, 0
    for index, item in enumerate(items):
        if share and index == following:
            following = math.ceil((stratum + 1) / share)
            chosen, stratum = index + zlib.crc32(b"%d" % stratum) % (following - index) * bool(stratum), stratum + 1
        if (index == chosen) == held_out:
            yield item


@dataclass(frozen=True)
class Order:
    seed: int | None  # None keeps the source's order
    capacity: int | None  # of a packed row. None does not pack

    def of(self, count: int, *place: int) -> np.ndarray:
        return np.arange(count) if self.seed is None else permutation(count, self.seed, *place)


class Stored:
    """Documents are packed once, so that every epoch has equally many rows."""

    def __init__(self, cached: Cached, chosen: np.ndarray, order: Order) -> None:
        self.summary, self._cached, self._chosen, self._order = cached.summary, cached, chosen, order
        sizes = np.diff(cached.starts).astype(np.int32)
        self._members, self._bounds = chosen, np.arange(len(chosen) + 1, dtype=np.int32)
        if order.capacity:
            members, bounds = array("i"), array("i", [0])
            for pool in pools(chosen[order.of(len(chosen), 0, 0)], lambda index: int(sizes[index]), order.capacity):
                for row in pack(sizes[pool].tolist(), order.capacity):
                    members.extend(pool[index] for index in row)
                    bounds.append(len(members))
            self._members, self._bounds = np.array(members), np.array(bounds)
        self._lengths = np.add.reduceat(sizes[self._members], self._bounds[:-1], dtype=np.int32)
        self.rows, self.tokens = len(self._lengths), int(self._lengths.sum())

    @property
    def fingerprint(self) -> str:
        return self._cached.digest

    def documents(self) -> Iterator[Document]:
        return map(self._cached.__getitem__, self._chosen)

    def lengths(self, epoch: int) -> np.ndarray:
        return self._lengths[self._order.of(self.rows, epoch)]

    def epoch(self, epoch: int, first: int = 0) -> Iterator[Row]:
        for row in self._order.of(self.rows, epoch)[first:]:
            yield [self._cached[index] for index in self._members[self._bounds[row] : self._bounds[row + 1]]]


class Streamed:
    """Holds one pool of neighbours at a time, and packs and shuffles within it. It resumes by reading up to its row."""

    def __init__(self, source: Source, encoder: Encoder, fraction: float | None, order: Order, counts: bool) -> None:
        """Reads the first rows, so that a mistake in them stops the run now. With `counts`, it reads all."""
        self._source, self._encoder, self._fraction, self._order = source, encoder, fraction, order
        self.summary, self.rows, self.tokens = Summary(), 0, 0
        with Progress("Counting the rows", source.rows.size()) as progress:
            every = self._pools(encoder.documents(source, self.summary, progress.advance))
            for pool in every if counts else islice(every, 1):
                self.rows += len(pool)
                self.tokens += sum(len(document.tokens) for row in pool for document in row)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self._source.rows.fingerprint()).encode())
        for document in islice(self.documents(), ROWS_IN_A_FINGERPRINT):
            digest.update(document.tokens.tobytes())
        return digest.hexdigest()

    def documents(self) -> Iterator[Document]:
        return part_of(self._encoder.documents(self._source, Summary()), self._fraction, held_out=False)

    def epoch(self, epoch: int, first: int = 0) -> Iterator[Row]:
        if first:
            log.info(f"Reading the stream up to row {first:,}")
        return islice(self._shuffled(epoch), first, None)

    def _shuffled(self, epoch: int) -> Iterator[Row]:
        summary = Summary()
        for number, pool in enumerate(self._pools(self._encoder.documents(self._source, summary))):
            yield from (pool[index] for index in self._order.of(len(pool), epoch, number))
        if not epoch and summary.rows > self.summary.rows:
            summary.report(self._source.name, self._encoder.context_length)

    def _pools(self, documents: Iterator[Document]) -> Iterator[list[Row]]:
        capacity, kept = self._order.capacity, part_of(documents, self._fraction, held_out=False)
        for pool in pools(kept, lambda document: len(document.tokens), capacity or 0):
            lengths = [len(document.tokens) for document in pool]
            rows = pack(lengths, capacity) if capacity else [[index] for index in range(len(pool))]
            yield [[pool[index] for index in row] for row in rows]


Corpus = Stored | Streamed
