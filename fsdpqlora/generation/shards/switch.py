"""Switches a model from FSDP's all-gathers to computing on its shards, and back. The shards are never written to.

The adapters, and small weights such as norms, are gathered once. Everything else stays where it is.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdpqlora.distributed.dtensor import full_tensor, local_tensor
from fsdpqlora.generation.peers import Peers
from fsdpqlora.generation.shards.experts import LocalExperts
from fsdpqlora.generation.shards.linears import FrozenLinear, GatheredGroup, QuantizedShard, multiply_all
from fsdpqlora.generation.shards.merged import MergedGroup
from fsdpqlora.generation.swaps import Swaps
from fsdpqlora.kernels.quantized_weight import NESTED_BLOCK
from fsdpqlora.model.adapters.apply import shared_inputs
from fsdpqlora.model.adapters.linear import AdaptedLinear
from fsdpqlora.model.adapters.lora import Lora
from fsdpqlora.model.build import Model
from fsdpqlora.model.experts.layer import Experts
from fsdpqlora.model.parallel.block import Block
from fsdpqlora.model.parallel.fsdp import reshard
from fsdpqlora.model.parallel.placement import Slot, expert_slots, slots_of
from fsdpqlora.model.parallel.weight_offload import WeightOffloader
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.model.quantization.int8 import exact_matmuls
from fsdpqlora.model.quantization.linear import WORD, QuantizedLinear
from fsdpqlora.system.logging import log
from fsdpqlora.weights.cache.file import CachedTensor


@contextmanager
def on_shards(
    model: Model, peers: Peers, device: torch.device, adapters: bool = True, merges: bool = False
) -> Iterator[None]:
    """All ranks must enter together. Without `adapters`, the model computes what its base does."""
    module = model.module
    reshard(module)
    with Swaps() as swaps, exact_matmuls(module):
        swaps.callback(module.train, module.training)
        swaps.callback(model.use_slices, module.slice_tokens)
        module.eval()
        model.use_slices(0)
        with torch.no_grad():
            _Switch(model, peers, device, adapters, merges, swaps).apply()
        yield


class _Switch:
    def __init__(
        self, model: Model, peers: Peers, device: torch.device, adapters: bool, merges: bool, swaps: Swaps
    ) -> None:
        self._merges = merges
        self._model = model
        self._peers = peers
        self._device = device
        self._uses_adapters = adapters
        self._swaps = swaps
        self._in_place: set[Slot] = set()  # the weights that are not gathered
        probe = model.spec.probe
        # The first two kinds of layer are read without being called, and the last kind is tiny.
        self._whole_linears = {*probe.unused_linears, *probe.nonstandard_linears, *model.unquantized_linears}
        self._offloaded = model.offloader.release() if model.offloader else {}
        on_disk = model.disk_reader.weights.values() if model.disk_reader else ()
        self._on_disk = {slot: tensor for layer in on_disk for slot, tensor in layer.items()}

    def apply(self) -> None:
        model = self._model
        for slot, source in self._offloaded.items():
            self._swaps.weight(slot, source)
        fetched = {}
        for index, block in enumerate(model.blocks):
            for module in (block, block.layer):  # FSDP's and the offloader's hooks
                self._swaps.attribute(module, "_forward_pre_hooks", OrderedDict())
                self._swaps.attribute(module, "_forward_hooks", OrderedDict())
            is_on_host = index in model.layers_on_host
            self._switch_linears(block)
            routed = self._switch_experts(block, is_on_host)
            self._gather_adapters(block)
            away = (
                slot
                for slot in slots_of(block.layer)
                if slot in self._offloaded or (is_on_host and slot in self._in_place)
            )
            if slots := [slot for slot in away if slot not in routed]:
                fetched[index] = slots
        self._gather_the_rest()
        head = model.module.head
        if self._merges and head.is_plain:  # the run's fastest matmul is up to three times as fast as torch's
            self._swaps.attribute(head.linear, "forward", FrozenLinear(head.linear, head.kernels).multiply)
        if fetched:
            reader = model.disk_reader and model.disk_reader.only({slot for own in fetched.values() for slot in own})
            prefetches = not model.offloader or model.offloader.prefetches
            self._swaps.callback(WeightOffloader(model.blocks, fetched, self._device, reader, prefetches).release)

    def _switch_linears(self, block: Block) -> None:
        for path, parent in block.layer.named_modules():
            if isinstance(parent, AdaptedLinear):
                continue
            layers: dict[str, tuple[FrozenLinear, Lora | None]] = {}
            for name, child in parent.named_children():
                base = child.base if isinstance(child, AdaptedLinear) else child
                adapter = child.adapter if isinstance(child, AdaptedLinear) and self._uses_adapters else None
                is_plain = isinstance(base, QuantizedLinear) or type(base) is nn.Linear
                if is_plain and f"{path}.{name}".lstrip(".") not in self._whole_linears:
                    layers[name] = self._keep_in_place(base), adapter
                elif base is not child:
                    layers[name] = FrozenLinear(base, self._model.module.kernels), adapter
            groups = shared_inputs({name: frozen.base for name, (frozen, _) in layers.items()})
            for names in groups:
                members = {getattr(parent, name): layers[name] for name in names}
                group = (MergedGroup if self._merges else GatheredGroup)(
                    members, self._peers, self._model.spec.precision.compute
                )
                for member, (frozen, adapter) in members.items():
                    self._swaps.attribute(member, "forward", partial(group.output_of, member))
                    if adapter:
                        self._swaps.attribute(adapter, "multiply_frozen", partial(self._whole_product, frozen))

    def _whole_product(self, frozen: FrozenLinear, x: Tensor, base: Any) -> Tensor:
        return multiply_all([frozen], x, self._peers)[0]

    def _keep_in_place(self, base: Any) -> FrozenLinear:
        peers = self._peers
        kernels = self._model.module.kernels
        sharded = {slot: slot.tensor for slot in slots_of(base) if slot.name != "bias"}
        for slot, tensor in sharded.items():
            is_packed = peers.size > 1 and slot.is_quantized and len(tensor) != base.blocks
            if not (is_packed and self._gather_packed_scales(slot)):
                self._use_own_rows(slot)
        if peers.size == 1:
            return FrozenLinear(base, kernels)
        if not isinstance(base, QuantizedLinear):
            return FrozenLinear(base, kernels, [peers.part_of(base.out_features, rank) for rank in range(peers.size)])

        def gathered() -> Any:  # for a model that reads the layer's `weight` too
            whole = {slot.name: full_tensor(tensor) for slot, tensor in sharded.items()}
            return base.view_of(SimpleNamespace(**whole, **dict(base.named_buffers(recurse=False))), ())

        self._swaps.attribute(base, "quantized_weight", gathered)
        return QuantizedShard(base, kernels, peers)

    def _use_own_rows(self, slot: Slot) -> None:
        tensor = slot.tensor
        if isinstance(tensor, DTensor) or self._peers.size == 1:
            self._swaps.weight(slot, local_tensor(tensor))
        else:  # the planner's model is not sharded
            own = self._peers.part_of(len(tensor))
            self._swaps.weight(slot, tensor.detach()[own.start : own.stop])
        self._in_place.add(slot)

    def _gather_packed_scales(self, slot: Slot) -> bool:
        """Returns False if the scales, which are packed four to a row, are already on the ranks of their blocks."""
        peers = self._peers
        blocks = slot.module.blocks
        assert isinstance(blocks, int)
        if not blocks % (peers.size * NESTED_BLOCK):
            return False
        own = peers.part_of(blocks)
        first = own.start // NESTED_BLOCK * NESTED_BLOCK
        rows = slice(first // WORD.itemsize, math.ceil(own.stop / WORD.itemsize))
        self._swaps.weight(slot, full_tensor(slot.tensor)[rows].clone())
        return True

    def _switch_experts(self, block: Block, is_on_host: bool) -> set[Slot]:
        """Returns the weights that the experts fetch by themselves."""
        routed: set[Slot] = set()
        for experts in (module for module in block.layer.modules() if isinstance(module, Experts)):
            if not self._uses_adapters:
                self._swaps.attribute(experts, "adapters", {})
            slots = expert_slots(experts)
            routed.update(slots)
            if not experts.exchange and experts.layout.num_experts % self._peers.size:
                self._gather_for_each_pass(experts, slots)
                continue
            is_offloaded = slots[0] in self._offloaded or (is_on_host and not experts.exchange)
            if not experts.exchange:
                self._use_own_experts(experts, slots)
            sources: dict[Slot, Tensor | CachedTensor] = {}
            if is_offloaded:
                sources = {slot: self._on_disk.get(slot, slot.tensor) for slot in slots}
            if sources or self._peers.size > 1:
                self._swaps.attribute(experts, "forward", LocalExperts(experts, self._peers, sources))
        return routed

    def _use_own_experts(self, experts: Experts, slots: list[Slot]) -> None:
        """Uses FSDP's shards as experts in place. Each shard holds whole experts."""
        size = self._peers.size
        self._swaps.attribute(experts, "own", self._peers.part_of(experts.layout.num_experts))
        for slot in slots:
            self._use_own_rows(slot)
        for stack in (module for module in experts.children() if isinstance(module, QuantizedExperts)):
            self._swaps.attribute(stack, "matrices", stack.matrices // size)
            self._swaps.attribute(stack, "experts", stack.experts // size)

    def _gather_for_each_pass(self, experts: Experts, slots: list[Slot]) -> None:
        if self._peers.assumed_load is None:  # the planner may trace this layout and then choose another
            log.warning(
                f"{self._peers.size} ranks cannot split {experts.layout.num_experts} experts evenly, so the experts "
                "are all-gathered for every token, which is slow. Use a --world_size that divides them."
            )
        self._in_place.update(slots)
        forward = experts.forward

        def gathering(*args: Any, **kwargs: Any) -> Tensor:
            with Swaps() as swaps:
                for slot in slots:
                    swaps.weight(slot, full_tensor(slot.tensor))
                return forward(*args, **kwargs)

        self._swaps.attribute(experts, "forward", gathering)

    def _gather_adapters(self, block: Block) -> None:
        for adapter in block.adapters:
            slots = slots_of(adapter)
            if not self._uses_adapters:
                self._in_place.update(slots)
                continue
            needs_fp32 = isinstance(adapter, Lora) and adapter.rescales
            for slot in slots:
                whole = full_tensor(slot.tensor)
                self._swaps.weight(slot, whole if needs_fp32 else whole.to(self._model.spec.precision.compute))

    def _gather_the_rest(self) -> None:
        gathered: dict[Tensor, Tensor] = {}  # tied weights stay tied
        for slot in slots_of(self._model.module):
            tensor = slot.tensor
            if isinstance(tensor, DTensor) and slot not in self._in_place:
                if tensor not in gathered:
                    whole = full_tensor(tensor)
                    # FSDP casts the weights that train.
                    gathered[tensor] = whole.to(self._model.spec.precision.frozen) if tensor.requires_grad else whole
                self._swaps.weight(slot, gathered[tensor])
