"""Which rows make up each step, and how they are dealt to ranks and micro-steps as flat batches."""

import heapq
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from .corpus import Corpus, Row
from .encode import Document
from .rows import IGNORED


@dataclass(frozen=True)
class MicroBatch:
    """Documents end to end in one row, without padding. Arrays are cheaper than tensors to send to a rank."""

    lengths: tuple[int, ...]  # Python integers: reading a tensor back would wait for the GPU at every layer
    input_ids: np.ndarray
    position_ids: np.ndarray
    offsets: np.ndarray  # where each document starts, and the last one ends
    dropout_keys: np.ndarray  # random, and fixed by the seed, the epoch and the token's place in the data
    predictors: np.ndarray  # the positions whose next token is a target
    targets: np.ndarray

    def tensors(self) -> list[Tensor]:
        arrays = self.input_ids, self.position_ids, self.offsets, self.dropout_keys, self.predictors, self.targets
        return [torch.tensor(values) for values in arrays]


class Position(NamedTuple):
    epoch: int = 0
    rows: int = 0  # that have been taken from it


START = Position()


@dataclass(frozen=True)
class Step:
    micro_batches: list[MicroBatch]  # one rank's. Every rank has equally many
    tokens: int  # over all ranks
    target_tokens: int
    after: Position = START


@dataclass(frozen=True)
class Loader:
    """Makes each step for all ranks. Its rows depend only on the seed and the rows per step, not on their split."""

    corpus: Corpus
    batch_size: int
    rows_per_step: int
    ranks: int
    flat: bool = True  # whether the model can keep documents apart

    def epoch(self, start: Position = START, salt: int = 0) -> Iterator[list[Step]]:
        rows, taken = self.corpus.epoch(*start), start.rows
        upcoming = list(islice(rows, self.rows_per_step))
        if not upcoming:
            raise UserError(f"The data now ends before row {taken + 1:,}, where the run stopped. Give the same data.")
        while current := upcoming:
            upcoming, taken = list(islice(rows, self.rows_per_step)), taken + len(current)
            yield self._deal(current, salt, Position(start.epoch, taken) if upcoming else Position(start.epoch + 1))

    def endless(self, seed: int, start: Position = START) -> Iterator[list[Step]]:
        for epoch in count(start.epoch):
            yield from self.epoch(max(start, Position(epoch)), salt=zlib.crc32(f"{seed} {epoch}".encode()))

    def _deal(self, rows: list[Row], salt: int, after: Position) -> list[Step]:
        documents = [document for row in rows for document in row]
        rows = rows if self.flat else [[document] for document in documents]
        hands = _hands(rows, -(-len(rows) // (self.batch_size * self.ranks)) * self.ranks)
        counts = _tokens(documents), sum(document.targets for document in documents)
        batches = [_flatten(hand, salt) for hand in hands]
        return [Step(batches[rank :: self.ranks], *counts, after) for rank in range(self.ranks)]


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
    ids = np.arange(tokens) % vocabulary
    pairs = np.stack([ids, np.where(np.arange(tokens) % longest, ids, IGNORED)], axis=1)
    return _flatten([Document(pairs[first : first + longest], first) for first in range(0, tokens, longest)], salt=0)


def _tokens(documents: list[Document]) -> int:
    return sum(len(document.tokens) for document in documents)


def _hands(rows: list[Row], hands: int) -> list[list[Document]]:
    """Longest row first, each to the lightest hand. No hand gets more tokens than `batch_size` longest rows have."""
    heap: list[tuple[int, int, list[Document]]] = [(0, index, []) for index in range(hands)]
    for row in sorted(rows, key=lambda row: -_tokens(row)):
        tokens, index, hand = heap[0]
        heapq.heapreplace(heap, (tokens + _tokens(row), index, hand + row))
    # Ranks wait for each other at every layer, so hands of like weight go into the same micro-step.
    return [hand for *_, hand in sorted(heap, reverse=True)]


def _flatten(documents: list[Document], salt: int) -> MicroBatch:
    # A rank without rows must still join every collective, so it runs a few tokens that have no target.
    documents = documents or [Document(np.array([[0, IGNORED], [1, IGNORED]]), 0)]
    lengths = tuple(len(document.tokens) for document in documents)
    input_ids, labels = np.concatenate([document.tokens for document in documents]).T.astype(np.int64, order="C")
    positions = np.concatenate([np.arange(length) for length in lengths])
    places = positions + np.repeat([document.offset for document in documents], lengths)
    targets = np.flatnonzero(labels != IGNORED)
    keys = _scramble(places.astype(np.uint64) + np.uint64(salt << 32)) | 1
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    return MicroBatch(lengths, input_ids, positions, offsets, keys, targets - 1, labels[targets])


def _scramble(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing function, cut to 32 bits."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return (numbers >> np.uint64(32)).astype(np.int32)
