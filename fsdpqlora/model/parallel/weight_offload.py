"""Offloads frozen weights that FSDP does not gather. FSDP would copy each in just as it is needed, and wait for it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.model.parallel.block import Block
from fsdpqlora.model.parallel.disk_reader import DiskReader
from fsdpqlora.model.parallel.placement import Slot
from fsdpqlora.model.parallel.streams import CopyStream, before_backward


class WeightOffloader:
    """Keeps two layers at most on the device: the one in use and, if it `prefetches`, the next."""

    def __init__(
        self,
        blocks: list[Block],
        offloaded: dict[int, list[Slot]],
        device: torch.device,
        reader: DiskReader | None = None,
        prefetches: bool = True,
    ) -> None:
        """Replaces the weights, which are on the host or on the disk, by tensors on the device that have no storage."""
        self._copy_stream = CopyStream(device)
        self._present = dict[int, Any]()
        self._sources = {slot: slot.tensor for slots in offloaded.values() for slot in slots}
        self.prefetches = prefetches
        self._weights = {index: _replace_with_empty(slots, device) for index, slots in offloaded.items()}
        self._reader = reader
        self._room = 2 if prefetches else 1
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(lambda *_, index=index: self.enter(index))
            before_backward(block, partial(self.enter, index, backward=True))

    def enter(self, index: int, backward: bool = False) -> None:
        """Waits for this layer's weights, starts fetching the next offloaded layer, and frees the others."""
        in_order = sorted(self._weights, reverse=backward)
        ahead = [layer for layer in in_order if (layer < index if backward else layer > index)]
        wanted = ([index, *ahead] if index in self._weights else ahead[:1])[: self._room]
        # A pass ends where the next one begins, so its last layers can stay.
        staying = wanted if ahead else in_order[-self._room :]
        for done in self._present.keys() - {*wanted, *staying}:
            self._free(done)
        turns_around = backward or torch.is_grad_enabled()
        next_pass = in_order[::-1][self._room :] if turns_around else in_order
        upcoming = [layer for layer in dict.fromkeys([*wanted, *ahead]) if layer not in self._present] + next_pass
        for needed in wanted:
            if needed not in self._present:
                self._fetch(upcoming)
                upcoming = upcoming[1:]
        if index in self._weights:
            self._copy_stream.wait(self._present[index])

    def release(self) -> dict[Slot, Tensor]:
        """Frees the layers on the device. Returns the weights on the host, with meta tensors for those on the disk."""
        for index in list(self._present):
            self._free(index)
        return self._sources

    def _free(self, index: int) -> None:
        self._copy_stream.wait(self._present.pop(index))
        for weight, _ in self._weights[index]:
            weight.untyped_storage().resize_(0)

    def _fetch(self, upcoming: list[int]) -> None:
        """Fetches the first of the layers that will be fetched next."""
        weights = self._weights[upcoming[0]]
        for weight, _ in weights:
            weight.untyped_storage().resize_(weight.nbytes)
        if self._reader:
            self._reader.copy_first(upcoming, self._copy_stream)
        # Copying through `data` keeps autograd from seeing an in-place change to a saved weight.
        copies = ((weight.data, host) for weight, host in weights if not host.is_meta)
        self._present[upcoming[0]] = self._copy_stream.start(copies)


def _replace_with_empty(slots: list[Slot], device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Returns each new weight with the old one, which is on the meta device if the weight is on the disk."""
    pairs = []
    for slot in slots:
        old = slot.tensor
        slot.set(torch.empty_like(old, device=device))
        slot.tensor.untyped_storage().resize_(0)
        pairs.append((slot.tensor, old))
    return pairs
