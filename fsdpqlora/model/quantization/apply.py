"""The pass that replaces the frozen linear layers by quantized ones."""

import importlib
from dataclasses import replace
from typing import Any

import torch

from ..config import Config, recipe_of
from ..console import log
from ..errors import some
from .experts import Experts
from .packed import Packed, Packing
from .quantized import QuantizedLinear
from .skeleton import find_layers, is_transposed, linear_layers, within_layer
from .sources import Sources, transposed

LARGE = 2**22  # weights: more than any norm or router has


def quantizer_of(config: Config) -> type[QuantizedLinear] | None:
    """`hqq` is the class `HqqLinear` in `hqq.py`."""
    name = recipe_of(config).quantizer
    return getattr(importlib.import_module(f".{name}", __package__), f"{name.title()}Linear") if name else None


def check_quantizer(config: Config, device: torch.device) -> None:
    """Its library would otherwise first be needed after the download."""
    if quantizer := quantizer_of(config):
        quantizer.check_library(device)


def quantize(
    model: Any, sources: Sources, config: Config, dtype: torch.dtype, odd: frozenset[str], packing: Packing | None
) -> None:
    linears, quantizer = linear_layers(model, odd), quantizer_of(config)
    assert quantizer
    weights = {name: sources[f"{name}.weight"] for name in linears}
    weights = {name: transposed(source) if is_transposed(linears[name]) else source for name, source in weights.items()}
    nests = {name: source.nested is not None for name, source in weights.items() if isinstance(source, Packed)}
    if packing and not nests:  # before the download, config.json tells what the files will hold
        nests = {name: packing.double_quant for name in linears if packing.covers(name)}
    # What the maker of a quantized checkpoint left in 16 bits, they left on purpose. Not so a mixture's experts,
    # which transformers cannot quantize at all.
    experts = {name for name in linears if isinstance(model.get_submodule(name.rsplit(".", 2)[0]), Experts)}
    packed, as_stored = set(nests), {nested: replace(config, double_quant=nested) for nested in set(nests.values())}
    wanted = linears.keys() if not packed else packed if packed & experts else packed | experts
    for name, linear in linears.items():
        if linear.weight.requires_grad or name not in wanted:
            continue
        settings = as_stored[nests[name]] if name in nests else config
        model.set_submodule(name, quantizer.replacing(linear, settings, dtype))
        sources[f"{name}.codes"] = weights[name]
    _warn_of_dense_weights(model)


def _warn_of_dense_weights(model: Any) -> None:
    prefix, layers = find_layers(model)
    dense = {
        within_layer(f"{name}.{attribute}", prefix)
        for name, module in layers.named_modules(prefix=prefix)
        for attribute, weight in module.named_parameters(recurse=False)
        if weight.numel() > LARGE and not weight.requires_grad and not isinstance(module, QuantizedLinear)
    }
    if dense:
        log.warning(f"Not quantized, and so taking their full size in memory: {some(dense)}.")
