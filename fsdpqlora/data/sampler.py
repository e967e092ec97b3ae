"""Yields each epoch's rows in order, from the cache or a stream. A row is one document, or several with packing."""

import hashlib
import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, islice
from typing import NamedTuple

import numpy as np

from fsdpqlora.data.cache import CachedDocuments
from fsdpqlora.data.document import Document
from fsdpqlora.data.encode import Advance, Encoder
from fsdpqlora.data.hold_out import StreamHoldOut
from fsdpqlora.data.images.image import Image
from fsdpqlora.data.mixing import CachedMix, WeightedStreams, interleaved, total_size
from fsdpqlora.data.packing import fills_a_pool, pack, pools
from fsdpqlora.data.readers.resolve import DataSource
from fsdpqlora.data.stats import DataStats
from fsdpqlora.system.logging import Progress, log

PackedRow = list[Document]
ROWS_IN_A_FINGERPRINT = 256
ROTATING = " with rotating repeats"  # a fingerprint suffix, if each epoch repeats different examples


@dataclass(frozen=True)
class Order:
    seed: int | None  # None keeps the source's order
    capacity: int | None  # tokens in a packed row. None turns packing off

    def of(self, count: int, *stream: int) -> np.ndarray:
        if self.seed is None:
            return np.arange(count)
        return np.random.RandomState([*divmod(self.seed, 2**32), *stream]).permutation(count)  # stable across versions


class _Layout(NamedTuple):
    """Row i holds the documents `members[bounds[i] : bounds[i + 1]]`. Without packing, it holds one."""

    members: np.ndarray
    bounds: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.bounds) - 1


class CachedSampler:
    """Shuffles cached documents. Every epoch has equally many rows."""

    def __init__(self, cached: CachedDocuments, mix: CachedMix, order: Order, variant: str = "") -> None:
        self._cached = cached
        self._mix = mix
        self._order = order
        self._chosen, _ = mix.epoch(0)
        self.all_stats = cached.all_stats  # one for each dataset
        self.stats = DataStats.total(cached.all_stats)
        self.first_epoch_fingerprint = cached.digest + variant
        self.fingerprint = self.first_epoch_fingerprint + (ROTATING if mix.has_extra_repeats else "")
        self.rows_of_each_set = np.histogram(self._chosen, [*cached.firsts, len(cached)])[0].tolist()
        self._first_layout = self._lay_out(self._chosen)
        self.rows = self._first_layout.rows
        self.tokens = int(cached.lengths()[self._chosen].sum())
        self.documents_per_row = int(np.diff(self._first_layout.bounds).max(initial=1))  # the maximum
        self.is_counted = True

    def documents(self) -> Iterator[Document]:
        return map(self._cached.__getitem__, self._chosen)

    def images(self) -> Iterator[Image]:
        """Yields the images of every epoch's documents. Later epochs repeat only documents that the first one has."""
        for index in np.unique(self._chosen).tolist() if self.stats.images else ():
            yield from self._cached.images(index)

    def prompt_keys(self) -> np.ndarray:
        return np.unique(self._cached.prompt_keys()[self._chosen])

    def lengths(self, epoch: int) -> np.ndarray:
        layout = self._layout(epoch)
        lengths = np.add.reduceat(self._cached.lengths()[layout.members], layout.bounds[:-1], dtype=np.int32)
        return lengths[self._order.of(layout.rows, epoch)]

    def epoch(self, epoch: int, first: int = 0) -> Iterator[PackedRow]:
        layout = self._layout(epoch)
        for row in self._order.of(layout.rows, epoch)[first:]:
            yield [self._cached[index] for index in layout.members[layout.bounds[row] : layout.bounds[row + 1]]]

    def _layout(self, epoch: int) -> _Layout:
        """Fits an epoch into as many rows as the first epoch has, because the run's step count assumes so."""
        if not epoch or not self._mix.has_extra_repeats:
            return self._first_layout
        chosen, extra = self._mix.epoch(epoch)
        layout = self._lay_out(chosen)
        while layout.rows > self.rows and len(extra):  # these extra repeats pack into more rows, so some must go
            surplus = max(1, (layout.rows - self.rows) * len(chosen) // layout.rows // 2)
            chosen = np.delete(chosen, np.searchsorted(chosen, extra[-surplus:]))
            extra = extra[:-surplus]
            layout = self._lay_out(chosen)
        if layout.rows < self.rows:  # some documents get a row of their own
            splits = np.setdiff1d(np.arange(len(chosen)), layout.bounds)[: self.rows - layout.rows]
            return _Layout(layout.members, np.union1d(layout.bounds, splits))
        return layout

    def _lay_out(self, chosen: np.ndarray) -> _Layout:
        if not (capacity := self._order.capacity):
            return _Layout(chosen, np.arange(len(chosen) + 1, dtype=np.int32))
        sizes = self._cached.lengths()
        members = array("i")
        bounds = array("i", [0])
        for pool in pools(chosen[self._order.of(len(chosen), 0, 0)], lambda index: int(sizes[index]), capacity):
            for row in pack(sizes[pool].clip(max=capacity).tolist(), capacity):
                members.extend(pool[index] for index in row)
                bounds.append(len(members))
        return _Layout(np.array(members), np.array(bounds))


class StreamingSampler:
    """Holds one pool of documents at a time, and packs and shuffles within it. It resumes by rereading the stream."""

    def __init__(self, sources: list[DataSource], encoder: Encoder, order: Order, counts: bool) -> None:
        """Reads the first pool, so that bad data stops the run early. With `counts`, it reads the whole stream."""
        self._sources = sources
        self._encoder = encoder
        self._order = order
        weights = encoder.config.dataset_weights
        self._weighted = WeightedStreams(encoder, sources, weights) if weights else None
        self.hold_out = StreamHoldOut(sources, encoder)
        self._prompt_keys = array("q")
        self.all_stats = [DataStats() for _ in sources]
        self.rows = 0
        self.tokens = 0
        self.documents_per_row = 1  # the maximum among the rows that were read
        documents = 0
        with Progress("Counting the rows", total_size(sources)) as progress:
            every = self._pools(self._read(0, self.all_stats, progress.advance))
            for pool in islice(every, None if counts else 1):
                self.rows += len(pool)
                self.tokens += sum(len(document.tokens) for row in pool for document in row)
                self.documents_per_row = max(self.documents_per_row, *map(len, pool))
                documents += sum(map(len, pool))
                self._prompt_keys.extend({document.prompt_key for row in pool for document in row})
        self.stats = DataStats.total(self.all_stats)
        self.is_counted = counts or not fills_a_pool(documents, self.tokens, order.capacity or 0)

    @property
    def fingerprint(self) -> str:
        return self.first_epoch_fingerprint + (ROTATING if self._weighted else "")

    @cached_property
    def first_epoch_fingerprint(self) -> str:
        digest = hashlib.sha256("".join(json.dumps(source.rows.fingerprint()) for source in self._sources).encode())
        for document in islice(self.documents(), ROWS_IN_A_FINGERPRINT):
            digest.update(document.tokens.tobytes() + bytes(branch.side for branch in document.branches))
            digest.update(array("q", [document.key] if document.row else []))
        # A stream's later rows are not hashed, so a suffix records the rule that decides which of them are trained.
        is_held_before_weights = self._weighted and self._encoder.config.eval_fraction
        return digest.hexdigest() + (" held out before weighting" if is_held_before_weights else "")

    def documents(self) -> Iterator[Document]:
        return self._read(0, [DataStats() for _ in self._sources])

    def prompt_keys(self) -> np.ndarray:
        """Returns the distinct prompt keys. Unless `is_counted`, they cover only the first pool."""
        return np.unique(self._prompt_keys)

    def epoch(self, epoch: int, first: int = 0) -> Iterator[PackedRow]:
        if first:
            log.info(f"Reading the stream up to row {first:,}")
        return islice(self._shuffled(epoch), first, None)

    def _shuffled(self, epoch: int) -> Iterator[PackedRow]:
        all_stats = [DataStats() for _ in self._sources]
        for number, pool in enumerate(self._pools(self._read(epoch, all_stats))):
            yield from (pool[index] for index in self._order.of(len(pool), epoch, number))
        for source, stats, start in zip(self._sources, all_stats, self.all_stats, strict=True):
            if not epoch and stats.rows > start.rows:
                stats.report(source.name, self._encoder.context_length)

    def _read(self, epoch: int, all_stats: list[DataStats], advance: Advance = lambda _: None) -> Iterator[Document]:
        is_held = self.hold_out.for_one_pass(is_weighted=bool(self._weighted))
        if self._weighted:
            return self._weighted.epoch(epoch, is_held, all_stats, advance)
        return filterfalse(is_held, interleaved(self._encoder, self._sources, all_stats, advance))

    def _pools(self, documents: Iterator[Document]) -> Iterator[list[PackedRow]]:
        capacity = self._order.capacity
        for pool in pools(documents, lambda document: len(document.tokens), capacity or 0):
            lengths = [min(len(document.tokens), capacity or 0) for document in pool]  # a pair may be longer
            rows = pack(lengths, capacity) if capacity else [[index] for index in range(len(pool))]
            yield [[pool[index] for index in row] for row in rows]


Sampler = CachedSampler | StreamingSampler


def spread_documents(sampler: Sampler, most: int) -> Iterator[Document]:
    """Yields the same documents on every start of a run. Even their first half spans a file, which may be sorted."""
    if isinstance(sampler, StreamingSampler):
        yield from islice(sampler.documents(), most)
        return
    count = min(most, sampler.rows)
    for number in (*range(0, count, 2), *range(1, count, 2)):
        yield next(sampler.epoch(0, number * sampler.rows // count))[0]
