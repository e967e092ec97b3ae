"""Offload for frozen layers that are not sharded. FSDP would copy each in just as it is needed, and wait for it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .blocks import Block
from .transfer import CopyLane, before_backward


class LayerStream:
    """Keeps two offloaded layers at most on the device: the one in use, and the next, which arrives meanwhile."""

    def __init__(self, blocks: list[Block], offloaded: list[int], device: torch.device) -> None:
        """The layers' weights are on the host, and are replaced by hollow ones on the device."""
        self._lane, self._present = CopyLane(device), dict[int, Any]()
        self._weights = {index: _hollow_out(blocks[index].layer, device) for index in offloaded}
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(lambda *_, index=index: self.enter(index))
            before_backward(block, partial(self.enter, index, backward=True))

    def enter(self, index: int, backward: bool = False) -> None:
        ahead = sorted((i for i in self._weights if (i < index if backward else i > index)), reverse=backward)
        wanted = [index] * (index in self._weights) + ahead[:1]
        # A pass ends where the next one begins, so its last two layers can stay.
        staying = sorted(self._weights, reverse=not backward)[:2] if not ahead else wanted
        for done in self._present.keys() - {*wanted, *staying}:
            self._lane.wait(self._present.pop(done))
            for weight, _ in self._weights[done]:
                weight.untyped_storage().resize_(0)
        for needed in (i for i in wanted if i not in self._present):
            for weight, _ in self._weights[needed]:
                weight.untyped_storage().resize_(weight.nbytes)
            # Through `data`, or autograd would take a weight that it has saved for changed.
            self._present[needed] = self._lane.start((weight.data, host) for weight, host in self._weights[needed])
        if index in self._weights:
            self._lane.wait(self._present[index])


def _hollow_out(layer: nn.Module, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    pairs: list[tuple[Tensor, Tensor]] = []
    for module in layer.modules():
        for name, host in list(module.named_parameters(recurse=False)):
            setattr(module, name, weight := nn.Parameter(torch.empty_like(host, device=device), requires_grad=False))
            weight.untyped_storage().resize_(0)
            pairs.append((weight, host))
    return pairs
