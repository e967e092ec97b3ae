"""Copies between a device and the host that run beside its compute."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..console import log
from ..errors import first_line

HOST = torch.device("cpu")


class HostMemory:
    """Pinned, until the driver refuses, as WSL's does beyond a limit."""

    def __init__(self, device: torch.device) -> None:
        self.pins = device != HOST

    def empty(self, shape: Iterable[int], dtype: torch.dtype) -> Tensor:
        if self.pins:
            try:
                return torch.empty(tuple(shape), dtype=dtype, pin_memory=True)
            except RuntimeError as error:
                self.pins = False
                log.warning(f"Host memory cannot be pinned here ({first_line(error)}), so offload will be slower.")
        return torch.empty(tuple(shape), dtype=dtype)


class CopyLane:
    """A stream for copies. Their device tensors belong to the compute stream, and must live until it has waited."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream()

    @contextmanager
    def _after_compute_so_far(self) -> Iterator[None]:
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream), torch.no_grad():
            yield

    def start(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Any:
        """Copies into the first of each pair from the second. Returns what to `wait` for."""
        pairs = list(pairs)  # whatever makes them must allocate on the compute stream
        with self._after_compute_so_far():
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, copies: Any) -> None:
        """It is the compute stream that waits, not the host."""
        self._module.current_stream().wait_event(copies)


def before_backward(module: nn.Module, callback: Callable[[], object]) -> None:
    def watch(module: nn.Module, inputs: Any, outputs: Any) -> None:
        if tensors := [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.requires_grad]:
            tensors[0].register_hook(notify)

    def notify(gradient: Tensor) -> None:
        callback()

    module.register_forward_hook(watch)
