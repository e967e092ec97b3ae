"""Decides where each layer's frozen weights live: on the device, in RAM or on the disk, and in FSDP's groups or not."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsdpqlora.model.experts.layer import Experts
from fsdpqlora.model.parallel.block import Block, movable_layers
from fsdpqlora.model.parallel.host_memory import HostMemory
from fsdpqlora.model.parallel.memory_policy import MemoryPolicy
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.model.quantization.linear import QuantizedLinear


class Slot(NamedTuple):
    """Names a parameter by its module, because giving it memory replaces it."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.module, QuantizedLinear | QuantizedExperts) and self.name != "bias"

    def set(self, tensor: Tensor) -> None:
        setattr(self.module, self.name, nn.Parameter(tensor, requires_grad=False))


def slots_of(root: nn.Module) -> list[Slot]:
    return [Slot(module, name) for module in root.modules() for name, _ in module.named_parameters(recurse=False)]


def own_experts(layer: nn.Module) -> list[Slot]:
    """Returns the weights of a layer's experts in place. They are in no FSDP group."""
    in_place = (module for module in layer.modules() if isinstance(module, Experts) and module.exchange)
    return [slot for experts in in_place for slot in expert_slots(experts)]


def expert_slots(experts: Experts) -> list[Slot]:
    """Returns the weights of the experts' projections, without their biases."""
    slots = []
    for name in experts.layout.shapes:
        weight = getattr(experts, name)
        slots += slots_of(weight) if isinstance(weight, QuantizedExperts) else [Slot(experts, name)]
    return slots


def streamable_weights(block: Block, shards: int) -> list[Slot]:
    """Returns the weights that can stream from the weight cache: the quantized ones that FSDP does not gather."""
    unsharded = own_experts(block.layer) if shards > 1 else slots_of(block.layer)
    return [] if block.trains else [slot for slot in unsharded if slot.is_quantized]


class Placement:
    """A layer with experts in place offloads only those experts.

    The rest of it is small. Its all-gather would wait for the copy of the experts, and hold up the exchange of tokens.
    """

    def __init__(self, blocks: list[Block], policy: MemoryPolicy, shards: int) -> None:
        streamable = [streamable_weights(block, shards) for block in blocks]
        on_disk = policy.disk_layers([index for index, slots in enumerate(streamable) if slots])
        away = {*on_disk, *policy.offloaded_layers(movable_layers([block.trains for block in blocks]), on_disk)}
        experts = [own_experts(block.layer) for block in blocks]
        self.on_disk = {index: streamable[index] for index in on_disk}
        self.layers_on_host = {index for index in away if not experts[index]}  # except their weights on the disk
        # The weights that `WeightOffloader` brings to the device. FSDP does that for a layer in its group.
        self.fetched = {
            index: experts[index] or slots_of(blocks[index].layer)
            for index in sorted(away)
            if experts[index] or (shards == 1 and not blocks[index].trains)
        }
        self._streamed = {slot for slots in self.on_disk.values() for slot in slots}
        self._experts_on_host = [slot for index in sorted(away) for slot in experts[index]]
        self._experts_on_device = [slot for index, slots in enumerate(experts) if index not in away for slot in slots]

    @contextmanager
    def allocating(self, host: HostMemory, device: torch.device) -> Iterator[None]:
        """Hides the experts in place and the weights on the disk from FSDP, and then gives the experts their memory."""
        apart = {slot: slot.tensor for slot in (*self._streamed, *self._experts_on_host, *self._experts_on_device)}
        for slot in apart:
            setattr(slot.module, slot.name, None)
        yield
        for slot, on_meta in apart.items():
            slot.set(on_meta)
        on_host = [slot for slot in self._experts_on_host if slot not in self._streamed]
        host.reserve(slot.tensor.nbytes for slot in on_host)
        _allocate(on_host, lambda like: host.empty(like.shape, like.dtype))
        _allocate(self._experts_on_device, lambda like: torch.empty_like(like, device=device))


def _allocate(slots: Iterable[Slot], empty_like: Callable[[Tensor], Tensor]) -> None:
    for slot in slots:
        slot.set(empty_like(slot.tensor))
