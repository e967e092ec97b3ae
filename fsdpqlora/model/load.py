"""The last pass: each rank streams its own part of each tensor into its shard, a few megabytes at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ..console import Progress
from .match import Slot
from .nf4 import Nf4Target
from .quantized import QuantizedLinear
from .shards import local, own_rows
from .weights import StoredTensor

PIECE = 2**22  # values read at a time; a whole number of quantization blocks


class Target(Protocol):
    span: range  # this rank's values of the flattened tensor

    def write(self, offset: int, values: Tensor) -> None:
        """Takes the values from `offset` within the span. Pieces arrive in order."""

    def finish(self) -> None:
        """Called on every rank, even one whose span is empty."""


class _PlainTarget:
    def __init__(self, parameter: Tensor) -> None:
        self._local = local(parameter).view(-1)
        first = own_rows(parameter).start * math.prod(parameter.shape[1:]) if parameter.ndim else 0
        self.span = range(first, first + len(self._local))

    def write(self, offset: int, values: Tensor) -> None:
        self._local[offset : offset + len(values)].copy_(values)

    def finish(self) -> None:
        pass


def load(pairs: list[tuple[Slot, StoredTensor]], device: torch.device, workers: int, low_memory: bool) -> None:
    targets = [(_target(slot, device), tensor) for slot, tensor in pairs]
    reads = (partial(tensor.read, piece) for target, tensor in targets for piece in _pieces(target.span))
    total = sum(len(target.span) for target, _ in targets)
    with ThreadPoolExecutor(workers) as pool, Progress("Loading weights", total) as progress:
        values = _read_ahead(pool, reads, depth=workers * (1 if low_memory else 16))
        for target, _ in targets:
            for piece in _pieces(target.span):
                target.write(piece.start - target.span.start, next(values))
                progress.advance(len(piece))
            target.finish()


def _target(slot: Slot, device: torch.device) -> Target:
    if isinstance(slot.module, QuantizedLinear) and slot.attribute == "weight":
        return Nf4Target(slot.module, device)
    return _PlainTarget(getattr(slot.module, slot.attribute))


def _pieces(span: range) -> list[range]:
    return [span[first : first + PIECE] for first in range(0, len(span), PIECE)]


def _read_ahead(pool: ThreadPoolExecutor, reads: Iterable[Callable[[], Tensor]], depth: int) -> Iterator[Tensor]:
    pending: deque[Future[Tensor]] = deque()
    for read in reads:
        pending.append(pool.submit(read))
        if len(pending) > depth:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
