"""Builds the real model with only one layer of each kind, and measures its weights."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from fsdpqlora.model.build import MetaModel, assemble, build_meta_model
from fsdpqlora.model.experts.exchange import TokenExchange
from fsdpqlora.model.hf.modules import find_layers
from fsdpqlora.model.parallel.block import Block
from fsdpqlora.model.parallel.placement import Slot, own_experts
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.model.quantization.linear import QuantizedLinear
from fsdpqlora.model.spec import ModelSpec

QUANTIZED = (QuantizedLinear, QuantizedExperts)


class WeightShape(NamedTuple):
    rows: int
    row_values: int
    itemsize: int
    is_quantized: bool = False

    @classmethod
    def of(cls, tensor: Tensor, is_quantized: bool = False) -> "WeightShape":
        return cls(len(tensor), math.prod(tensor.shape[1:]), tensor.itemsize, is_quantized)

    def shard_bytes(self, shards: int) -> int:
        return math.ceil(self.rows / shards) * self.row_values * self.itemsize


@dataclass(frozen=True)
class WeightShapes:
    """Holds the shapes of one layer's weights, or of the weights outside the layers."""

    frozen: list[WeightShape]
    own_experts: list[WeightShape]  # this rank's experts in place, which are not among `frozen`
    trained: list[WeightShape]
    adapters: list[WeightShape]
    buffer_bytes: int
    quantized_values: int

    @classmethod
    def of(cls, modules: list[nn.Module], adapters: list[nn.Parameter], experts: list[Slot]) -> "WeightShapes":
        slots = (Slot(module, name) for module in modules for name, _ in module.named_parameters(recurse=False))
        apart = {*adapters, *(slot.tensor for slot in experts)}
        weights = {slot.tensor: slot.is_quantized for slot in slots if slot.tensor not in apart}
        return cls(
            [WeightShape.of(weight, weights[weight]) for weight in weights if not weight.requires_grad],
            [WeightShape.of(slot.tensor, slot.is_quantized) for slot in experts],
            [WeightShape.of(weight) for weight in weights if weight.requires_grad],
            [WeightShape.of(weight) for weight in adapters],
            sum(max(512, buffer.nbytes) for module in modules for buffer in module.buffers(recurse=False)),
            sum(math.prod(module.shape) for module in modules if isinstance(module, QUANTIZED)),
        )


class ProxyModel:
    def __init__(self, spec: ModelSpec, expert_shards: int = 1, trains: bool = True) -> None:
        """With `expert_shards` above 1, the experts stay in place on that many ranks."""
        meta_model = build_meta_model(spec)
        self.spec = spec
        self.values = sum(weight.numel() for weight in meta_model.model.parameters())
        self.kinds = _first_of_each_kind(meta_model, spec)  # for each layer, the index of the first similar layer
        self.model = assemble(spec, _without_repeats(meta_model, self.kinds))
        self.expert_shards = expert_shards
        if not trains:
            self.model.freeze()
        if expert_shards > 1:
            self.model.keep_experts_in_place(TokenExchange(None, 0, expert_shards))
        self.blocks: dict[int, Block] = {kind: self.model.blocks[kind] for kind in self.kinds}
        self.layers = {
            kind: WeightShapes.of(list(block.modules()), list(block.adapters.parameters()), own_experts(block.layer))
            for kind, block in self.blocks.items()
        }
        inside = {module for block in self.model.blocks for module in block.modules()}
        outside = [module for module in self.model.module.modules() if module not in inside]
        self.outside = WeightShapes.of(outside, [], [])
        embedding = self.model.movable_embedding
        self.movable_embedding_bytes = embedding.weight.nbytes if embedding else 0
        self.weight_kinds = self.model.weight_kinds


def _first_of_each_kind(meta_model: MetaModel, spec: ModelSpec) -> list[int]:
    prefix, layers = find_layers(meta_model.model)
    text_config = meta_model.hf_config.get_text_config()
    types = getattr(text_config, "layer_types", None) or []
    sharing_modes = getattr(text_config, "kv_sharing_modes", None) or []
    targets = set(meta_model.adapter_spec.targets if meta_model.adapter_spec else ())
    bnb_settings = spec.pretrained.bnb_settings

    def traits(index: int, name: str, weight: Tensor) -> tuple[Any, ...]:
        owner = f"{prefix}.{index}.{name}".rpartition(".")[0]
        return name, weight.shape, weight.requires_grad, owner in targets, bnb_settings and bnb_settings.covers(owner)

    first_with: dict[Any, int] = {}
    kinds = []
    for index, layer in enumerate(layers):
        layer_type = types[index] if index < len(types) else None
        sharing = sharing_modes[index] if index < len(sharing_modes) else None
        if sharing == "store":  # later layers read this very layer's keys and values, so it is a kind of its own
            sharing = index
        weights = tuple(traits(index, name, weight) for name, weight in layer.named_parameters())
        kinds.append(first_with.setdefault((layer_type, sharing, weights), index))
    return kinds


def _without_repeats(meta_model: MetaModel, kinds: list[int]) -> MetaModel:
    """Empties the repeated layers. The empty modules stay, because a decoder finds a layer's settings by its index."""
    _, layers = find_layers(meta_model.model)
    for index, layer in enumerate(layers):
        if kinds[index] != index:
            for members in (layer._modules, layer._parameters, layer._buffers):
                members.clear()
    left = dict(meta_model.model.named_modules())
    experts = {name: shape for name, shape in meta_model.experts.items() if name in left}
    adapter_spec = meta_model.adapter_spec
    if adapter_spec:
        adapter_spec = replace(
            adapter_spec,
            targets=[name for name in adapter_spec.targets if name in left],
            expert_targets=[target for target in adapter_spec.expert_targets if target.module in left],
        )
    return replace(meta_model, experts=experts, adapter_spec=adapter_spec)
