"""Decides what a decoder layer keeps for the backward pass, and where: gradient checkpointing and activation offload.

Each call of a layer keeps its own state, so a layer may run several times before any backward pass.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdpqlora.model.context import current_context, forward_context
from fsdpqlora.model.parallel.block import Block
from fsdpqlora.model.parallel.host_memory import HostMemory
from fsdpqlora.model.parallel.streams import CopyStream, before_backward


def apply_checkpointing(blocks: Iterable[Block], reentrant: bool) -> None:
    # Wrapping `forward` puts the checkpoint inside FSDP's hooks, so recomputing uses the backward pass's all-gather.
    for block in blocks:
        block.layer.forward = partial(_checkpointed, block.layer.forward, reentrant)


def _checkpointed(forward: Callable[..., Any], reentrant: bool, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    hidden, *rest = args or [kwargs.pop("hidden_states")]
    if reentrant and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()  # or the first layer's adapters would get no gradient
    # Recomputing needs this call's `ForwardContext` and no other context variable: transformers collects outputs in
    # a context variable, which would keep every recomputed layer alive.
    first_context = [copy_context()]
    context = current_context()

    def in_our_context(hidden: Tensor) -> Any:
        with forward_context(context):
            return forward(hidden, *rest, **kwargs)

    def run(hidden: Tensor) -> Any:
        return (first_context.pop() if first_context else Context()).run(in_our_context, hidden)

    return checkpoint(run, hidden, use_reentrant=reentrant)


def offload_activations(
    blocks: list[Block], chosen: Sequence[int], max_tokens: int, host: HostMemory, device: torch.device
) -> None:
    """Moves the chosen layers' saved tensors to the host. They return during the next layer's backward pass.

    After `apply_checkpointing`, all that a layer saves is its input.
    """
    copy_stream = CopyStream(device)
    is_reserved = False

    def input_buffer_bytes(hidden: Tensor) -> int:
        """Returns the bytes of the largest micro-batch's input. The first call reserves a buffer for each layer."""
        nonlocal is_reserved
        size = max(hidden.nbytes, max_tokens * hidden.shape[-1] * hidden.itemsize)
        if not is_reserved:
            host.reserve([size] * len(chosen))
            is_reserved = True
        return size

    for index in chosen:
        layer = blocks[index].layer
        offloader = _ActivationOffloader(copy_stream, input_buffer_bytes, host, device)
        layer.forward = partial(offloader.run, layer.forward)
        if index + 1 < len(blocks):
            before_backward(blocks[index + 1], offloader.prefetch)


class _OffloadedStorage:
    """Stands for one storage, however many views of it were saved."""

    def __init__(self, on_host: Tensor, release: Callable[[], None], copy_stream: CopyStream) -> None:
        self.on_host = on_host
        self.on_device: Tensor | None = None
        self._release = release
        self._copy_stream = copy_stream
        self._arrival: Any = None

    def fetch(self, device: torch.device) -> None:
        if self.on_device is None:
            self.on_device = torch.empty_like(self.on_host, device=device)
            self._arrival = self._copy_stream.start([(self.on_device, self.on_host)])
            self._release()  # a later copy into the buffer queues behind this one

    def wait(self) -> None:
        if self._arrival is not None:
            self._copy_stream.wait(self._arrival)
        self._arrival = None

    # A storage that the backward pass never uses must not be freed while the copy still writes to it.
    __del__ = wait


@dataclass(eq=False)
class _ActivationOffloader:
    _copy_stream: CopyStream
    _input_buffer_bytes: Callable[[Tensor], int]
    _host: HostMemory
    _device: torch.device

    def __post_init__(self) -> None:
        # Buffers are reused by the order in which a call saves tensors. torch's cache would keep a set for each size.
        self._free_buffers: dict[int, list[Tensor]] = defaultdict(list)
        self._latest: list[_OffloadedStorage] = []  # the last call's storages, until they are prefetched

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        # A tensor of the input's size gets a buffer that is large enough for the largest micro-batch.
        buffer_bytes = {hidden.nbytes: self._input_buffer_bytes(hidden)}
        # Using a storage as a key also keeps it alive until its copy is done.
        offloaded: dict[tuple[Any, torch.dtype], _OffloadedStorage] = {}
        copies = []

        def pack(tensor: Tensor) -> Any:
            is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
            if is_weight or tensor.device != self._device or not tensor.numel():
                return tensor.detach()
            storage = tensor.untyped_storage()
            key = (storage, tensor.dtype)
            if key not in offloaded:
                flat = tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
                offloaded[key] = self._reserve(len(offloaded), flat, buffer_bytes.get(flat.nbytes, flat.nbytes))
                copies.append(self._copy_stream.start([(offloaded[key].on_host, flat)]))
            return offloaded[key], (tensor.shape, tensor.stride(), tensor.storage_offset())

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            outputs = forward(*args, **kwargs)
        if copies:
            self._copy_stream.wait(copies[-1])  # the copies have overlapped with the layer's compute
        self._latest = list(offloaded.values())
        offloaded.clear()  # autograd may keep `pack`
        return outputs

    def prefetch(self) -> None:
        for storage in reversed(self._latest):
            storage.fetch(self._device)
        self._latest = []

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        storage, view = packed
        self.prefetch()
        storage.fetch(self._device)
        storage.wait()
        return storage.on_device.as_strided(*view)

    def _reserve(self, position: int, like: Tensor, buffer_bytes: int) -> _OffloadedStorage:
        free = self._free_buffers[position]
        buffer = free.pop() if free else None
        if buffer is None or len(buffer) < like.nbytes:
            buffer = self._host.empty([buffer_bytes], torch.uint8)
        on_host = buffer[: like.nbytes].view(like.dtype)
        return _OffloadedStorage(on_host, partial(free.append, buffer), self._copy_stream)
