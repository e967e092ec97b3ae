"""LoRA: the adapters, and the pass that attaches them to a model's linear layers."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from ..errors import UserError, suggestion
from .quantized import QuantizedLinear
from .shards import fill_from_whole, local
from .skeleton import modules_of_layers

DEFAULT_TARGETS = ("q_proj", "v_proj")


@dataclass(frozen=True)
class AdapterSettings:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]


class Lora(nn.Module):
    """The weights are fp32 and are cast for each use: in bf16, most small updates would round to nothing."""

    def __init__(self, base: Any, settings: AdapterSettings, dtype: torch.dtype) -> None:
        super().__init__()
        self.scale, self.dropout, self.compute_dtype = settings.alpha / settings.rank, settings.dropout, dtype
        self.a = nn.Parameter(torch.empty(settings.rank, base.in_features, device="meta"))
        self.b = nn.Parameter(torch.empty(base.out_features, settings.rank, device="meta"))

    def initialize(self, generator: torch.Generator) -> None:
        # Drawn whole and then sliced, so that it is the same on any number of ranks.
        bound = self.a.shape[1] ** -0.5
        fill_from_whole(self.a, torch.empty(self.a.shape).uniform_(-bound, bound, generator=generator))
        local(self.b).zero_()

    def forward(self, x: Tensor, base: nn.Module) -> Tensor:
        x = x.to(self.compute_dtype)
        narrow = linear(dropout(x, self.dropout, self.training), self.a.to(x.dtype)) * self.scale
        update = linear(narrow, self.b.to(x.dtype))
        # The frozen matmul saves no tensor. Running it last lets recomputation stop before a layer's final one.
        return update + base(x)


class Adapted(nn.Module):
    def __init__(self, base: nn.Module, adapter: Lora) -> None:
        super().__init__()
        self.base = base
        # In a tuple, and so not a submodule: the adapter belongs to another FSDP group than the frozen layer.
        self._adapter = (adapter,)

    def forward(self, x: Tensor) -> Tensor:
        return self._adapter[0](x, self.base)


def adapt(model: Any, settings: AdapterSettings, dtype: torch.dtype) -> dict[str, Lora]:
    """The pass. Returns the adapters by the names of their linear layers."""
    linears = modules_of_layers(model, (nn.Linear, QuantizedLinear))
    adapters = {name: Lora(linears[name], settings, dtype) for name in _select(list(linears), settings.targets)}
    for name, adapter in adapters.items():
        model.set_submodule(name, Adapted(linears[name], adapter))
    return adapters


def initialize_adapters(adapters: dict[str, Lora], seed: int) -> None:
    for name, adapter in adapters.items():
        adapter.initialize(torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())))


def is_named_by(name: str, target: str) -> bool:
    """PEFT's rule."""
    return name == target or name.endswith(f".{target}")


def _select(names: list[str], targets: tuple[str, ...]) -> list[str]:
    if targets == ("all",):
        return names
    if targets == ("default",):
        targets = DEFAULT_TARGETS
    for target in targets:
        if not any(is_named_by(name, target) for name in names):
            known = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise UserError(
                f"The adapter's target {target} is no linear layer in this model's blocks.{suggestion(target, known)} "
                f"They are: {', '.join(known)}."
            )
    return [name for name in names if any(is_named_by(name, target) for target in targets)]
