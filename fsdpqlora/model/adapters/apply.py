"""The pass that attaches adapters to a model's linear layers."""

import importlib
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from ..config import RECIPES
from .dropout import DropoutKeys
from .lora import AdapterSettings, Lora
from .skeleton import linear_shape

LINEAR_ATTRIBUTES = ("weight", "bias", "in_features", "out_features")


def adapter_kinds() -> dict[str, type[Lora]]:
    """By train type. `dora` is the class `Dora` in `dora.py`."""
    return {
        train_type: getattr(importlib.import_module(f".{recipe.adapter}", __package__), recipe.adapter.title())
        for train_type, recipe in RECIPES.items()
        if recipe.adapter
    }


class Adapted(nn.Module):
    def __init__(self, base: nn.Module, adapter: Lora) -> None:
        super().__init__()
        self.base: Any = base
        # In a tuple, and so not a submodule: the adapter belongs to another FSDP group than the frozen layer.
        self._adapter = (adapter,)

    @property
    def adapter(self) -> Lora:
        return self._adapter[0]

    def __getattr__(self, name: str) -> Any:
        """Models look at their layers' weights, biases and sizes."""
        return getattr(self.base, name) if name in LINEAR_ATTRIBUTES else super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        return self.adapter(x, self.base)


def adapt(
    model: nn.Module, names: list[str], settings: AdapterSettings, dtype: torch.dtype
) -> tuple[dict[str, Lora], DropoutKeys]:
    """The pass. Returns the adapters by the names of their linear layers."""
    bases = {name: model.get_submodule(name) for name in names}
    keys, adapters = DropoutKeys(max(linear_shape(base)[1] for base in bases.values())), {}
    for name, base in bases.items():
        adapters[name] = settings.kind(name, base, settings, keys, dtype)
        model.set_submodule(name, Adapted(base, adapters[name]))
    return adapters, keys


def initialize_adapters(adapters: dict[str, Lora], seed: int) -> None:
    for name, adapter in adapters.items():
        adapter.initialize(torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())))
