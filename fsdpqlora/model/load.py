"""Streams each rank's own part of each tensor into its shard, a few megabytes at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.distributed.dtensor import local_rows, local_tensor
from fsdpqlora.model.experts.layer import Experts
from fsdpqlora.model.hf.modules import text_modules
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.model.quantization.linear import QuantizedLinear, ShardWriter
from fsdpqlora.system.logging import Progress
from fsdpqlora.weights.cache.converted import cached_state
from fsdpqlora.weights.cache.file import CachedTensor
from fsdpqlora.weights.lazy import LazyStateDict, LazyTensor, Transposed, Window, chunk_ranges


@dataclass(frozen=True)
class LoadTarget:
    """Says where a source goes. FSDP replaces parameters, so this holds their module instead."""

    name: str
    source: LazyTensor
    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)


def list_load_targets(model: Any, sources: LazyStateDict) -> list[LoadTarget]:
    """Returns a target for each weight of the text model. Call it before adapters and blocks rename the modules."""
    pending = {id(tensor) for tensor in text_modules(model).state_dict(keep_vars=True).values()}
    load_targets = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        is_quantized = isinstance(module, QuantizedLinear | QuantizedExperts)
        is_written_with_codes = is_quantized and attribute not in ("codes", "bias")
        if id(tensor) in pending and not is_written_with_codes:
            pending.remove(id(tensor))  # a tied weight is loaded once
            load_targets.append(LoadTarget(name, sources[name], module, attribute))
    return load_targets


def load_weights(
    load_targets: list[LoadTarget],
    device: torch.device,
    shards: int,
    workers: int,
    read_ahead: int,
    label: str | None = "Loading weights",
) -> None:
    # Sorting puts similar weights together, so that ranks that take turns quantizing get equal work.
    load_targets = sorted(load_targets, key=lambda target: (target.attribute, target.source.shape))
    writers = [_writers_for(target, device, turn) for turn, target in enumerate(load_targets)]
    reads = (partial(source.read, piece) for source, writer in chain(*writers) for piece in _pieces(source, writer))
    total = sum(math.prod(target.source.shape) for target in load_targets)
    with ThreadPoolExecutor(workers) as pool, Progress(label, total) as progress:
        values = _read_ahead(pool, reads, depth=workers * read_ahead)
        # Finishing can wait for other ranks, so each rank first does its share of a whole round.
        for first in range(0, len(load_targets), shards):
            turns = range(len(load_targets))[first : first + shards]
            for turn in turns:
                for source, writer in writers[turn]:
                    for piece in _pieces(source, writer):
                        writer.write(piece.start - writer.span.start, next(values))
                    if writer is not writers[turn][-1][1]:  # an expert's writer never waits for other ranks
                        writer.finish()
            for turn in turns:
                for _, writer in writers[turn][-1:]:
                    writer.finish()
                progress.advance(math.prod(load_targets[turn].source.shape))


class _DenseWriter:
    def __init__(self, parameter: Tensor) -> None:
        self._local = local_tensor(parameter).view(-1)
        first = local_rows(parameter).start * math.prod(parameter.shape[1:]) if parameter.ndim else 0
        self.span = range(first, first + len(self._local))

    def write(self, offset: int, values: Tensor) -> None:
        self._local[offset : offset + len(values)].copy_(values)

    def finish(self) -> None:
        pass


def own_part(module: nn.Module, name: str, state: dict[str, CachedTensor]) -> CachedTensor:
    """Returns the cached form of a quantized module's tensor. Experts in place hold only a part of what is cached."""
    tensor = getattr(module, name)
    cached = state[name]
    if isinstance(module, QuantizedExperts) and isinstance(tensor, nn.Parameter):
        cached = cached.rows(module.part * len(tensor), len(tensor))
    assert (cached.shape, cached.dtype) == (tensor.shape, tensor.dtype), f"the cache has another layout of {name}"
    return cached


def _writers_for(target: LoadTarget, device: torch.device, turn: int) -> list[tuple[LazyTensor, ShardWriter]]:
    """Returns the target's writers, each with its source. A cached weight or an MoE's experts have several."""
    if target.attribute == "codes" and (state := cached_state(target.source)):
        tensors = {name: getattr(target.module, name) for name in state}
        loaded = {name: each for name, each in tensors.items() if not each.is_meta}  # the others stream from the disk
        return [(own_part(target.module, name, state), _DenseWriter(each)) for name, each in loaded.items()]
    if isinstance(target.module, Experts) and target.attribute in target.module.layout.shapes:
        first = target.module.own.start * math.prod(target.source.shape[1:])
        return [(Window(target.source, first, target.tensor.shape), _DenseWriter(target.tensor))]
    if isinstance(target.module, QuantizedExperts):
        return target.module.shard_writers(target.source, device)
    if isinstance(target.module, QuantizedLinear) and target.attribute == "codes":
        return [(target.source, target.module.shard_writer(target.source, device, turn))]
    return [(target.source, _DenseWriter(target.tensor))]


def _pieces(source: LazyTensor, writer: ShardWriter) -> list[range]:
    if isinstance(source, Transposed) and writer.span:  # a transposed source would be read whole for each piece
        return [writer.span]
    return chunk_ranges(writer.span)


def _read_ahead(pool: ThreadPoolExecutor, reads: Iterable[Callable[[], Tensor]], depth: int) -> Iterator[Tensor]:
    pending: deque[Future[Tensor]] = deque()
    for read in reads:
        pending.append(pool.submit(read))
        if len(pending) > depth:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
