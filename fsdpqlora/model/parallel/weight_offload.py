"""Offloads frozen layers that are not sharded. FSDP would copy each in just as it is needed, and wait for it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.model.parallel.block import Block
from fsdpqlora.model.parallel.streams import CopyStream, before_backward


class WeightOffloader:
    """Keeps two offloaded layers at most on the device: the one in use, and the next, which is prefetched."""

    def __init__(self, blocks: list[Block], offloaded: list[int], device: torch.device) -> None:
        """Replaces the layers' weights, which are on the host, by tensors on the device that have no storage."""
        self._copy_stream = CopyStream(device)
        self._present = dict[int, Any]()
        self._weights = {index: _replace_with_empty(blocks[index].layer, device) for index in offloaded}
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(lambda *_, index=index: self.enter(index))
            before_backward(block, partial(self.enter, index, backward=True))

    def enter(self, index: int, backward: bool = False) -> None:
        """Waits for this layer's weights, starts fetching the next offloaded layer, and frees the others."""
        in_order = sorted(self._weights, reverse=backward)
        ahead = [layer for layer in in_order if (layer < index if backward else layer > index)]
        wanted = [index, *ahead[:1]] if index in self._weights else ahead[:1]
        # A pass ends where the next one begins, so its last two layers can stay.
        staying = wanted if ahead else in_order[-2:]
        for done in self._present.keys() - {*wanted, *staying}:
            self._copy_stream.wait(self._present.pop(done))
            for weight, _ in self._weights[done]:
                weight.untyped_storage().resize_(0)
        for needed in wanted:
            if needed not in self._present:
                self._fetch(needed)
        if index in self._weights:
            self._copy_stream.wait(self._present[index])

    def _fetch(self, index: int) -> None:
        for weight, _ in self._weights[index]:
            weight.untyped_storage().resize_(weight.nbytes)
        # Copying through `data` keeps autograd from seeing an in-place change to a saved weight.
        self._present[index] = self._copy_stream.start((weight.data, host) for weight, host in self._weights[index])


def _replace_with_empty(layer: nn.Module, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    pairs: list[tuple[Tensor, Tensor]] = []
    for module in layer.modules():
        for name, host in list(module.named_parameters(recurse=False)):
            weight = nn.Parameter(torch.empty_like(host, device=device), requires_grad=False)
            setattr(module, name, weight)
            weight.untyped_storage().resize_(0)
            pairs.append((weight, host))
    return pairs
