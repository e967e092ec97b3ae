"""Which rows make up each step, and how they are dealt to ranks and micro-steps as flat batches."""

import heapq
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from .encode import Documents
from .formats import IGNORED


@dataclass(frozen=True)
class MicroBatch:
    """Documents end to end in one row, without padding."""

    input_ids: Tensor
    position_ids: Tensor
    lengths: tuple[int, ...]  # Python integers: reading a tensor back would wait for the GPU at every layer
    offsets: Tensor  # where each document starts, and the last one ends
    dropout_keys: Tensor  # random, and fixed by the seed, the epoch and the token's place in the data
    predictors: Tensor  # the positions whose next token is a target
    targets: Tensor

    def tensors(self) -> tuple[Tensor, ...]:
        return self.input_ids, self.position_ids, self.offsets, self.dropout_keys, self.predictors, self.targets


@dataclass(frozen=True)
class Step:
    micro_batches: list[MicroBatch]  # this rank's. Every rank has equally many
    tokens: int  # over all ranks
    target_tokens: int


@dataclass(frozen=True)
class Loader:
    documents: Documents
    batch_size: int
    rows_per_step: int
    rank: int
    ranks: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.documents) // self.rows_per_step)

    def epoch(self, order: Sequence[int], salt: int = 0) -> Iterator[Step]:
        for first in range(0, len(order), self.rows_per_step):
            yield self._step(order[first : first + self.rows_per_step], salt)

    def endless(self, seed: int, shuffle: bool) -> Iterator[Step]:
        """A step's rows depend only on the seed and the rows per step, not on how they are split."""
        for epoch in count():
            order = epoch_order(len(self.documents), seed, epoch, shuffle)
            yield from self.epoch(order.tolist(), salt=zlib.crc32(f"{seed} {epoch}".encode()))

    def _step(self, rows: Sequence[int], salt: int) -> Step:
        micro_steps = -(-len(rows) // (self.batch_size * self.ranks))
        hands = _deal({row: self.documents.length(row) for row in rows}, micro_steps * self.ranks)
        return Step(
            [_flatten(self.documents, hand, salt) for hand in hands[self.rank :: self.ranks]],
            tokens=sum(map(self.documents.length, rows)),
            target_tokens=sum(map(self.documents.target_count, rows)),
        )


def epoch_order(rows: int, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
    generator = np.random.RandomState([*divmod(seed, 2**32), epoch])  # a frozen algorithm
    return generator.permutation(rows) if shuffle else np.arange(rows)


def one_ahead(steps: Iterator[Step]) -> Iterator[Step]:
    """Makes each step while the one before it trains."""
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(next, steps, None)
        while step := upcoming.result():
            upcoming = pool.submit(next, steps, None)
            yield step


def most_tokens(lengths: np.ndarray, batch_size: int, rows_per_step: int, ranks: int) -> int:
    """A bound on the tokens of any micro-batch in an epoch whose rows, in order, have these lengths."""
    steps = np.pad(lengths, (0, -len(lengths) % rows_per_step)).reshape(-1, rows_per_step)
    steps = np.pad(-np.sort(-steps), ((0, 0), (0, 1)))  # longest first, and then a zero
    hands = -(-np.count_nonzero(steps, axis=1) // (batch_size * ranks)) * ranks
    # The first rows get a hand each. Any other joins one that is no heavier than the average.
    joining = np.take_along_axis(steps, np.minimum(hands, rows_per_step)[:, None], 1)[:, 0]
    dealt = np.maximum(steps[:, 0], (steps.sum(1) - joining) // hands + joining)
    return max(2, int(np.minimum(dealt, steps[:, :batch_size].sum(1)).max()))


def filler_batch(tokens: int, longest: int, vocabulary: int) -> MicroBatch:
    """The most that a micro-batch of so many tokens can ask: the longest documents, and every token a target."""
    starts, ids = np.array([*range(0, tokens, longest), tokens]), np.arange(tokens) % vocabulary
    labels = np.where(np.arange(tokens) % longest, ids, IGNORED)
    return _flatten(Documents(ids, labels, starts, []), list(range(len(starts) - 1)), salt=0)


def _deal(lengths: dict[int, int], hands: int) -> list[list[int]]:
    """Longest row first, each to the lightest hand. No hand gets more tokens than `batch_size` longest rows have."""
    heap: list[tuple[int, int, list[int]]] = [(0, index, []) for index in range(hands)]
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        tokens, index, hand = heap[0]
        heapq.heapreplace(heap, (tokens + lengths[row], index, [*hand, row]))
    # Ranks wait for each other at every layer, so hands of like weight go into the same micro-step.
    return [hand for *_, hand in sorted(heap, reverse=True)]


def _flatten(documents: Documents, rows: list[int], salt: int) -> MicroBatch:
    # A rank without rows must still join every collective, so it runs a few tokens that have no target.
    spans = [np.arange(*documents.starts[row : row + 2]) for row in rows] or [np.arange(2)]
    places, lengths = np.concatenate(spans), tuple(map(len, spans))
    labels = documents.labels[places] if rows else np.full(2, IGNORED)
    positions = np.flatnonzero(labels != IGNORED)

    def tensor(values: np.ndarray, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype)

    return MicroBatch(
        input_ids=tensor(documents.input_ids[places]),
        position_ids=tensor(np.concatenate([np.arange(length) for length in lengths])),
        lengths=lengths,
        offsets=tensor(np.cumsum([0, *lengths]), torch.int32),
        dropout_keys=tensor(_scramble(places.astype(np.uint64) + np.uint64(salt << 32)) | 1, torch.int32),
        predictors=tensor(positions - 1),
        targets=tensor(labels[positions]),
    )


def _scramble(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing function, cut to 32 bits."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return (numbers >> np.uint64(32)).astype(np.int32)
