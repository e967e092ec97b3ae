"""Decides which rows make up each step, and splits them over ranks and micro-steps."""

import heapq
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from fsdpqlora.data.batch import START, MicroBatch, Position, Step, collate, with_common_prefixes
from fsdpqlora.data.document import IGNORED, Document, Side
from fsdpqlora.data.images.image import Delivery
from fsdpqlora.data.sampler import PackedRow, Sampler
from fsdpqlora.errors import UserError

Collate = Callable[[list[Document], int, bool], MicroBatch[np.ndarray]]


class StepRows(NamedTuple):
    """Holds a step's examples before they are split over ranks."""

    rows: list[PackedRow]
    salt: int = 0  # seeds the dropout masks
    after: Position = START


@dataclass(frozen=True)
class Loader:
    """Builds each step for all ranks. A step's rows depend only on the seed and `rows_per_step`, not on the ranks."""

    sampler: Sampler
    batch_size: int
    rows_per_step: int
    ranks: int
    supports_varlen: bool = True  # whether the model can keep documents apart
    shares_prefixes: bool = False  # whether the model can compute a prefix once for several sequences
    context_length: int | None = None
    shares_across_examples: bool = False  # whether it also does so for the examples of a micro-batch
    image_delivery: Delivery = None

    def epoch(self, start: Position = START, salt: int = 0) -> Iterator[StepRows]:
        rows = self.sampler.epoch(*start)
        taken = start.rows
        upcoming = list(islice(rows, self.rows_per_step))
        if not upcoming:
            raise UserError(
                f"The data now ends before row {taken + 1:,}, where the run stopped.", "Pass the same data."
            )
        while current := upcoming:
            upcoming = list(islice(rows, self.rows_per_step))
            taken += len(current)
            yield StepRows(current, salt, Position(start.epoch, taken) if upcoming else Position(start.epoch + 1))

    def endless(self, seed: int, start: Position = START) -> Iterator[StepRows]:
        for epoch in count(start.epoch):
            yield from self.epoch(max(start, Position(epoch)), salt=zlib.crc32(f"{seed} {epoch}".encode()))

    def split_step(self, step: StepRows, collate: Collate = collate) -> list[Step]:
        """Returns each rank's part of the step."""
        documents = [document for row in step.rows for document in row]
        batches = [collate(contents, step.salt, self.shares_prefixes) for contents in self._bins(step.rows)]
        if self.shares_across_examples:
            batches = list(map(with_common_prefixes, batches))
        batches = [self._with_images_to_send(batch) if batch.images else batch for batch in batches]
        batches = self._with_padded_lens(batches)
        # The count includes a prefix that examples share, or it would depend on how the step is split.
        tokens = _tokens(documents) - (sum(each.shared_tokens for each in documents) if self.shares_prefixes else 0)
        targets = sum(document.targets for document in documents)
        return [
            Step(batches[rank :: self.ranks], tokens, targets, len(documents), step.after) for rank in range(self.ranks)
        ]

    def _with_images_to_send(self, batch: MicroBatch[np.ndarray]) -> MicroBatch[np.ndarray]:
        return replace(batch, images=tuple(image.to_send(self.image_delivery) for image in batch.images))

    def _with_padded_lens(self, batches: list[MicroBatch[np.ndarray]]) -> list[MicroBatch[np.ndarray]]:
        """Tells each micro-batch how many tokens the other ranks have, which experts in place need to know."""
        calls = [(len(batch.input_ids),) if self.supports_varlen else batch.seq_lens for batch in batches]
        most = [tuple(np.max(calls[first:][: self.ranks], 0).tolist()) for first in range(0, len(calls), self.ranks)]
        return [replace(batch, padded_lens=most[index // self.ranks]) for index, batch in enumerate(batches)]

    def _bins(self, rows: list[PackedRow]) -> list[list[Document]]:
        """Returns the documents of each micro-batch."""
        filler = _filler(rows[0][0])
        if not self.supports_varlen:  # only the answers of a preference example must stay in one micro-batch
            documents = [document for row in rows for document in row]
            rows = [[part] for each in documents for part in (each.sequences() if each.side == Side.NONE else [each])]
        bins = fill_bins(rows, math.ceil(len(rows) / (self.batch_size * self.ranks)) * self.ranks)
        bins = [contents or [filler] for contents in bins]
        if not self.supports_varlen:  # each sequence is a forward pass, and all ranks must run equally many
            calls = [sum(len(document.sequences()) for document in contents) for contents in bins]
            bins = [contents + [filler] * (max(calls) - own) for contents, own in zip(bins, calls, strict=True)]
        return bins


def _filler(document: Document) -> Document:
    """Returns two tokens without targets, for a rank that has no rows but must still join every collective.

    The tokens are real, because a padding token's embedding can be zero, which makes some models' gradients NaN.
    """
    tokens = np.resize(document.tokens[document.tokens[:, 0] >= 0], (2, 2))  # a placeholder would need its image
    tokens[:, 1] = IGNORED
    return Document(tokens, 0)


def max_tokens(lengths: np.ndarray, batch_size: int, rows_per_step: int, ranks: int) -> int:
    """Returns a bound on the tokens of any micro-batch in an epoch whose rows, in order, have these lengths."""
    steps = np.pad(lengths, (0, -len(lengths) % rows_per_step)).reshape(-1, rows_per_step)
    steps = np.pad(-np.sort(-steps), ((0, 0), (0, 1)))  # longest first, and then a zero
    bins = np.ceil(np.count_nonzero(steps, axis=1) / (batch_size * ranks)).astype(int) * ranks
    # The longest rows get a bin each. Every later row joins a bin that is no heavier than the average.
    joining = np.take_along_axis(steps, np.minimum(bins, rows_per_step)[:, None], 1)[:, 0]
    dealt = np.maximum(steps[:, 0], (steps.sum(1) - joining) // bins + joining)
    return max(2, int(np.minimum(dealt, steps[:, :batch_size].sum(1)).max()))


def max_rows(lengths: np.ndarray, tokens: int, rows_per_step: int) -> int:
    """Returns a bound on the rows in a micro-batch of at most `tokens` tokens, from each step's shortest rows."""
    too_long = tokens + 1
    steps = np.pad(lengths.astype(np.int64), (0, -len(lengths) % rows_per_step), constant_values=too_long)
    totals = np.sort(steps.reshape(-1, rows_per_step)).cumsum(1)
    return max(1, int((totals <= tokens).sum(1).max()))


def _tokens(documents: list[Document]) -> int:
    return sum(len(document.tokens) for document in documents)


def fill_bins(rows: list[PackedRow], bins: int) -> list[list[Document]]:
    """Puts each row, longest first, into the lightest bin. No bin outweighs the `batch_size` longest rows."""
    heap: list[tuple[int, int, list[Document]]] = [(0, index, []) for index in range(bins)]
    for row in sorted(rows, key=lambda row: -_tokens(row)):
        tokens, index, contents = heap[0]
        heapq.heapreplace(heap, (tokens + _tokens(row), index, contents + row))
    # Ranks wait for each other at every layer, so bins of similar weight go into the same micro-step.
    return [contents for *_, contents in sorted(heap, reverse=True)]
