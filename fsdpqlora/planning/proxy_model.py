"""The engine's own model with one layer of each kind left in it, and the sizes of its weights."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..model.blocks import Block
from ..model.build import Blueprint, Outline, assemble, outline
from ..model.quantized import QuantizedLinear
from ..model.skeleton import find_layers


class Weight(NamedTuple):
    rows: int
    row_values: int
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Weight":
        return cls(len(tensor), math.prod(tensor.shape[1:]), tensor.itemsize)

    def shard_bytes(self, shards: int) -> int:
        return -(-self.rows // shards) * self.row_values * self.itemsize


@dataclass(frozen=True)
class Weights:
    """Those of a layer, or those outside the layers."""

    frozen: list[Weight]
    trained: list[Weight]
    adapters: list[Weight]
    buffer_bytes: int
    quantized_values: int

    @classmethod
    def of(cls, modules: list[nn.Module], adapters: list[nn.Parameter]) -> "Weights":
        in_order = dict.fromkeys(weight for module in modules for weight in module.parameters(recurse=False))
        weights = [weight for weight in in_order if weight not in set(adapters)]
        return cls(
            [Weight.of(weight) for weight in weights if not weight.requires_grad],
            [Weight.of(weight) for weight in weights if weight.requires_grad],
            [Weight.of(weight) for weight in adapters],
            sum(max(512, buffer.nbytes) for module in modules for buffer in module.buffers(recurse=False)),
            sum(math.prod(module.shape) for module in modules if isinstance(module, QuantizedLinear)),
        )


class Sample:
    def __init__(self, blueprint: Blueprint) -> None:
        whole = outline(blueprint)
        self.blueprint, self.values = blueprint, sum(weight.numel() for weight in whole.model.parameters())
        self.kinds = _first_of_each_kind(whole, blueprint)  # for each layer, the one that stands for it
        self.model = assemble(blueprint, _without_repeats(whole, self.kinds))
        self.blocks: dict[int, Block] = {kind: self.model.blocks[kind] for kind in self.kinds}
        self.layers = {
            kind: Weights.of(list(block.modules()), list(block.adapters.parameters()))
            for kind, block in self.blocks.items()
        }
        inside = {module for block in self.model.blocks for module in block.modules()}
        self.outside = Weights.of([module for module in self.model.loss.modules() if module not in inside], [])
        quantized = (module for module in self.model.loss.modules() if isinstance(module, QuantizedLinear))
        self.weight_kinds = sorted({module.kind for module in quantized})


def _first_of_each_kind(whole: Outline, blueprint: Blueprint) -> list[int]:
    prefix, layers = find_layers(whole.model)
    types = getattr(whole.architecture.get_text_config(), "layer_types", None) or []
    targets, packing = set(whole.plan.targets if whole.plan else ()), blueprint.pretrained.packing

    def traits(index: int, name: str, weight: Tensor) -> tuple[Any, ...]:
        owner = f"{prefix}.{index}.{name}".rpartition(".")[0]
        return name, weight.shape, weight.requires_grad, owner in targets, packing and packing.covers(owner)

    first: dict[Any, int] = {}
    return [
        first.setdefault(
            (*types[index : index + 1], *(traits(index, *named) for named in layer.named_parameters())), index
        )
        for index, layer in enumerate(layers)
    ]


def _without_repeats(whole: Outline, kinds: list[int]) -> Outline:
    """The others stay as empty shells, since a decoder looks layers' settings up by their place."""
    for index, layer in enumerate(find_layers(whole.model)[1]):
        if kinds[index] != index:
            for members in (layer._modules, layer._parameters, layer._buffers):
                members.clear()
    if not whole.plan:
        return whole
    left = dict(whole.model.named_modules())
    return replace(whole, plan=replace(whole.plan, targets=[name for name in whole.plan.targets if name in left]))
