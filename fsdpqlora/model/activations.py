"""The passes that decide what a decoder layer keeps for the backward pass, and where."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .blocks import Block
from .transfer import CopyLane, HostMemory, before_backward


def recompute(blocks: Iterable[Block], reentrant: bool) -> None:
    # Inside `forward`, and so inside FSDP's hooks: recomputing then uses the backward pass's gather.
    for block in blocks:
        block.layer.forward = partial(_checkpointed, block.layer.forward, reentrant)


def _checkpointed(forward: Callable[..., Any], reentrant: bool, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    hidden, *rest = args or [kwargs.pop("hidden_states")]
    if reentrant and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()  # or the first layer's adapters would get no gradient
    return checkpoint(lambda hidden: forward(hidden, *rest, **kwargs), hidden, use_reentrant=reentrant)


def offload_activations(
    blocks: list[Block], chosen: Iterable[int], most_tokens: int, host: HostMemory, device: torch.device
) -> None:
    """After `recompute`, all that a layer keeps is its input. It comes back during the next layer's backward pass."""
    lane = CopyLane(device)
    for index in chosen:
        layer, store = blocks[index].layer, _Store(lane, most_tokens, host, device)
        layer.forward = partial(store.run, layer.forward)
        if index + 1 < len(blocks):
            before_backward(blocks[index + 1], store.fetch)


@dataclass
class _Stored:
    """One storage, however many views of it were saved."""

    host: Tensor
    lane: CopyLane
    returned: Tensor | None = None
    arrival: Any = None

    def wait(self) -> None:
        if self.arrival is not None:
            self.lane.wait(self.arrival)
        self.arrival = None

    # One that the backward pass never asks for must not be freed while the copy still writes to it.
    __del__ = wait


class _Store:
    def __init__(self, lane: CopyLane, most_tokens: int, host: HostMemory, device: torch.device) -> None:
        self._lane, self._most_tokens, self._host, self._device = lane, most_tokens, host, device
        # Reused by every micro-step. The allocator's own cache would keep a set for each size of batch.
        self._buffers: dict[int, Tensor] = {}
        self._largest: dict[int, int] = {}  # what a tensor of the input's size will be in the largest batch
        self._leaving: dict[tuple[Any, torch.dtype], _Stored] = {}
        self._away: list[_Stored] = []
        self._departure: Any = None

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        self._largest = {hidden.nbytes: max(hidden.nbytes, self._most_tokens * hidden.shape[-1] * hidden.itemsize)}
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            outputs = forward(*args, **kwargs)
        if self._leaving:
            self._lane.wait(self._departure)  # behind the layer's compute, which has hidden the copies
        self._away, self._leaving = list(self._leaving.values()), {}
        return outputs

    def fetch(self) -> None:
        for stored in reversed(self._away):
            stored.returned = torch.empty_like(stored.host, device=self._device)
            stored.arrival = self._lane.start([(stored.returned, stored.host)])
        self._away = []

    def _pack(self, tensor: Tensor) -> Any:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if is_weight or tensor.device != self._device or not tensor.numel():
            return tensor.detach()
        storage = tensor.untyped_storage()  # as a key, it also keeps the memory until the copy is done
        if (key := (storage, tensor.dtype)) not in self._leaving:
            whole = tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            self._leaving[key] = _Stored(self._buffer(len(self._leaving), whole.nbytes).view(tensor.dtype), self._lane)
            self._departure = self._lane.start([(self._leaving[key].host, whole)])
        return self._leaving[key], (tensor.shape, tensor.stride(), tensor.storage_offset())

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        self.fetch()
        stored, view = packed
        stored.wait()
        return stored.returned.as_strided(*view)

    def _buffer(self, number: int, size: int) -> Tensor:
        if number not in self._buffers or len(self._buffers[number]) < size:
            self._buffers[number] = self._host.empty([self._largest.get(size, size)], torch.uint8)
        return self._buffers[number][:size]
