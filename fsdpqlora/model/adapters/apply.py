"""Attaches adapters to a model's linear layers."""

import zlib
from collections.abc import Mapping

import torch
from torch import nn

from fsdpqlora.config.recipes import RECIPES
from fsdpqlora.model.adapters.dora import Dora
from fsdpqlora.model.adapters.dropout import DropoutKeys
from fsdpqlora.model.adapters.experts import ExpertLora
from fsdpqlora.model.adapters.linear import AdaptedLinear, LinearGroup
from fsdpqlora.model.adapters.lora import AdapterSettings, Lora
from fsdpqlora.model.hf.modules import linear_shape

SHARED_INPUTS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
ADAPTERS: dict[str, type[Lora]] = {"lora": Lora, "dora": Dora}


def adapter_kinds() -> dict[str, type[Lora]]:
    """Returns the adapter's class for each train type that has one."""
    return {train_type: ADAPTERS[recipe.adapter] for train_type, recipe in RECIPES.items() if recipe.adapter}


def apply_adapters(
    model: nn.Module, names: list[str], settings: AdapterSettings, dtype: torch.dtype
) -> tuple[dict[str, Lora], DropoutKeys]:
    """Attaches the adapters. Returns them by linear layer name, and the dropout keys that they share."""
    bases = {name: model.get_submodule(name) for name in names}
    keys = DropoutKeys(max((linear_shape(base)[1] for base in bases.values()), default=1))
    adapters = {}
    for name, base in bases.items():
        adapters[name] = settings.kind(name, base, settings, keys, dtype)
        model.set_submodule(name, AdaptedLinear(base, adapters[name]))
    for parent in dict.fromkeys(name.rpartition(".")[0] for name in names):
        _group_shared_inputs(model.get_submodule(parent))
    return adapters, keys


def _group_shared_inputs(parent: nn.Module) -> None:
    adapted = {name: child for name, child in parent.named_children() if isinstance(child, AdaptedLinear)}
    for names in shared_inputs({name: child.base for name, child in adapted.items()}):
        group = LinearGroup([adapted[name] for name in names])
        for member in group.members:
            member.group = group


def shared_inputs(linears: Mapping[str, nn.Module]) -> list[list[str]]:
    """Groups the names of one module's linear layers by the input that they are called on."""
    groups = [[name for name in names if name in linears] for names in SHARED_INPUTS]
    groups = [names for names in groups if len({linear_shape(linears[name])[1] for name in names}) == 1]
    return groups + [[name] for name in linears if not any(name in names for names in groups)]


def initialize_adapters(adapters: Mapping[str, Lora | ExpertLora], seed: int) -> None:
    for name, adapter in adapters.items():
        adapter.initialize(torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())))
