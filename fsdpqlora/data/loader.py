"""Which rows make up each step, and how they are dealt to ranks and micro-steps as flat batches."""

import heapq
from collections.abc import Iterator, Sequence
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
    predictors: Tensor  # the positions whose next token is a target
    targets: Tensor


@dataclass(frozen=True)
class Step:
    micro_batches: list[MicroBatch]  # this rank's. Every rank has equally many
    tokens: int  # over all ranks
    target_tokens: int


@dataclass(frozen=True)
class Loader:
    documents: Documents
    batch_size: int
    accumulation: int
    rank: int
    ranks: int

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.accumulation * self.ranks

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.documents) // self.rows_per_step)

    def epoch(self, order: Sequence[int]) -> Iterator[Step]:
        for first in range(0, len(order), self.rows_per_step):
            yield self._step(order[first : first + self.rows_per_step])

    def endless(self, seed: int, shuffle: bool) -> Iterator[Step]:
        """A step's rows depend only on the seed and the rows per step, not on how they are split."""
        rows = len(self.documents)
        for epoch in count():
            order = np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(rows)  # a frozen algorithm
            yield from self.epoch(order.tolist() if shuffle else range(rows))

    def _step(self, rows: Sequence[int]) -> Step:
        micro_steps = -(-len(rows) // (self.batch_size * self.ranks))
        hands = _deal({row: self.documents.length(row) for row in rows}, micro_steps * self.ranks)
        return Step(
            [_flatten(self.documents, hand) for hand in hands[self.rank :: self.ranks]],
            tokens=sum(map(self.documents.length, rows)),
            target_tokens=sum(map(self.documents.target_count, rows)),
        )


def _deal(lengths: dict[int, int], hands: int) -> list[list[int]]:
    """Longest row first, each to the lightest hand. No hand gets more tokens than `batch_size` longest rows have."""
    heap: list[tuple[int, int, list[int]]] = [(0, index, []) for index in range(hands)]
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        tokens, index, hand = heap[0]
        heapq.heapreplace(heap, (tokens + lengths[row], index, [*hand, row]))
    # Ranks wait for each other at every layer, so hands of like weight go into the same micro-step.
    return [hand for *_, hand in sorted(heap, reverse=True)]


def _flatten(documents: Documents, rows: list[int]) -> MicroBatch:
    # A rank without rows must still join every collective, so it runs a few tokens that have no target.
    inputs = [documents.input_ids[documents.span(row)] for row in rows] or [documents.input_ids[:2]]
    labels = np.concatenate([documents.labels[documents.span(row)] for row in rows] or [np.full(2, IGNORED)])
    positions = np.flatnonzero(labels != IGNORED)

    def tensor(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.long)

    return MicroBatch(
        input_ids=tensor(np.concatenate(inputs)),
        position_ids=tensor(np.concatenate([np.arange(len(ids)) for ids in inputs])),
        lengths=tuple(map(len, inputs)),
        predictors=tensor(positions - 1),
        targets=tensor(labels[positions]),
    )
