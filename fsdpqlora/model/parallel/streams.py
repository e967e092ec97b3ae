"""Runs copies between a device and the host so that they overlap with compute."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


class CopyStream:
    """Runs copies on a side stream. Their device tensors belong to the compute stream, and must live until `wait`."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream()

    def start(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Any:
        """Queues a copy of each (target, source) pair behind the current compute. Returns the event to `wait` for."""
        pairs = list(pairs)  # a generator of pairs must allocate on the compute stream
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream), torch.no_grad():
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, copies: Any) -> None:
        """Makes the compute stream wait, and not the host."""
        self._module.current_stream().wait_event(copies)

    @staticmethod
    def synchronize(copies: Any) -> None:
        """Makes the calling thread wait. On a CPU there is no event, because the copies are already done."""
        if copies is not None:
            copies.synchronize()


def before_backward(module: nn.Module, callback: Callable[[], None]) -> None:
    def watch(module: nn.Module, inputs: Any, outputs: Any) -> None:
        if tensors := [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.requires_grad]:
            tensors[0].register_hook(lambda gradient: callback())

    module.register_forward_hook(watch)
