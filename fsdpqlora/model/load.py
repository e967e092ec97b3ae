"""The last pass: each rank streams its own part of each tensor into its shard, a few megabytes at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..console import Progress
from .quantized import Filler, QuantizedLinear
from .shards import local, own_rows
from .skeleton import text_modules
from .sources import Source, Sources, pieces


@dataclass(frozen=True)
class Slot:
    """Where a source goes. FSDP replaces parameters, so this holds their module instead."""

    name: str
    source: Source
    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)


def list_slots(model: Any, sources: Sources) -> list[Slot]:
    """One for each weight of the text model. Call it before adapters and blocks change the modules' names."""
    waiting = {id(tensor) for tensor in text_modules(model).state_dict(keep_vars=True).values()}
    slots = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        comes_with_the_codes = isinstance(module, QuantizedLinear) and attribute not in ("codes", "bias")
        if id(tensor) in waiting and not comes_with_the_codes:
            waiting.remove(id(tensor))  # a tied weight is loaded once
            slots.append(Slot(name, sources[name], module, attribute))
    return slots


def load(
    slots: list[Slot],
    device: torch.device,
    shards: int,
    workers: int,
    low_memory: bool,
    label: str | None = "Loading weights",
) -> None:
    # Like weights side by side, so that ranks which take turns at them have like work.
    slots = sorted(slots, key=lambda slot: (slot.attribute, slot.source.shape))
    fillers = [_filler(slot, device, turn) for turn, slot in enumerate(slots)]
    reads = (
        partial(slot.source.read, piece)
        for slot, filler in zip(slots, fillers, strict=True)
        for piece in pieces(filler.span)
    )
    total = sum(math.prod(slot.source.shape) for slot in slots)
    with ThreadPoolExecutor(workers) as pool, Progress(label, total) as progress:
        values = _read_ahead(pool, reads, depth=workers * (1 if low_memory else 16))
        # Finishing can wait for other ranks, so each first does its share of a whole round.
        for first in range(0, len(slots), shards):
            turns = range(len(slots))[first : first + shards]
            for turn in turns:
                for piece in pieces(fillers[turn].span):
                    fillers[turn].write(piece.start - fillers[turn].span.start, next(values))
            for turn in turns:
                fillers[turn].finish()
                progress.advance(math.prod(slots[turn].source.shape))


class _PlainFiller:
    def __init__(self, parameter: Tensor) -> None:
        self._local = local(parameter).view(-1)
        first = own_rows(parameter).start * math.prod(parameter.shape[1:]) if parameter.ndim else 0
        self.span = range(first, first + len(self._local))

    def write(self, offset: int, values: Tensor) -> None:
        self._local[offset : offset + len(values)].copy_(values)

    def finish(self) -> None:
        pass


def _filler(slot: Slot, device: torch.device, turn: int) -> Filler:
    if isinstance(slot.module, QuantizedLinear) and slot.attribute == "codes":
        return slot.module.filler(slot.source, device, turn)
    return _PlainFiller(slot.tensor)


def _read_ahead(pool: ThreadPoolExecutor, reads: Iterable[Callable[[], Tensor]], depth: int) -> Iterator[Tensor]:
    pending: deque[Future[Tensor]] = deque()
    for read in reads:
        pending.append(pool.submit(read))
        if len(pending) > depth:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
