"""Replaces the frozen linear layers by quantized ones."""

from dataclasses import replace
from typing import Any

import torch

from fsdpqlora.config.flags import recipe_of
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.errors import UserError, short_list
from fsdpqlora.kernels.int8_reference import fits_int8
from fsdpqlora.model.hf.modules import find_layers, is_transposed, linear_layers, within_layer
from fsdpqlora.model.hf.moe import is_router
from fsdpqlora.model.quantization.bnb import BnbLinear
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.model.quantization.hqq import HqqLinear
from fsdpqlora.model.quantization.int8 import Int8Matmul, LastInput, int8_matmuls
from fsdpqlora.model.quantization.linear import QuantizedLinear
from fsdpqlora.system.logging import log
from fsdpqlora.weights.bnb_checkpoint import BnbSettings
from fsdpqlora.weights.lazy import LazyStateDict, transposed
from fsdpqlora.weights.quantized_files import stored_format

LARGE_WEIGHT_NUMEL = 2**22  # more than any norm or router has
# These layers and the routers stay in 16 bits. They are tiny, and a small error in them changes other layers' inputs.
SENSITIVE = (".in_proj_a", ".in_proj_b", ".in_proj_ba", ".shared_expert_gate")
QUANTIZERS: dict[str, type[QuantizedLinear]] = {"bnb": BnbLinear, "hqq": HqqLinear}


def quantizer_of(config: ModelConfig) -> type[QuantizedLinear] | None:
    name = recipe_of(config).quantizer
    return QUANTIZERS[name] if name else None


def check_quantizer(config: ModelConfig, device: torch.device) -> None:
    """Tries the quantizer's library, which would otherwise first be needed after the download."""
    if quantizer := quantizer_of(config):
        quantizer.check_library(device)


def is_sensitive(model: Any, name: str) -> bool:
    """Returns whether this linear layer should stay in 16 bits."""
    return name.endswith(SENSITIVE) or is_router(model, name)


def quantize(
    model: Any,
    sources: LazyStateDict,
    config: ModelConfig,
    dtype: torch.dtype,
    nonstandard_linears: frozenset[str],
    bnb_settings: BnbSettings | None,
) -> list[str]:
    """Replaces the frozen linear layers that `sources` has, and adds a source for the `codes` of each.

    Returns the sensitive layers that stay in 16 bits, by their names within a decoder layer.
    """
    quantizer = quantizer_of(config)
    assert quantizer
    linears = linear_layers(model, nonstandard_linears)
    linears = {name: linear for name, linear in linears.items() if f"{name}.weight" in sources}
    weights = {}
    for name, linear in linears.items():
        source = sources[f"{name}.weight"]
        weights[name] = transposed(source) if is_transposed(linear) else source
    # Maps each layer that the files hold quantized to whether it has double quantization.
    formats = {name: stored_format(source) for name, source in weights.items()}
    prequantized = {name: form == "bnb_nested" for name, form in formats.items() if "bnb" in form}
    if bnb_settings and not prequantized:  # before the download, config.json tells what the files will hold
        prequantized = {name: bnb_settings.double_quant for name in linears if bnb_settings.covers(name)}
    as_stored = {nested: replace(config, double_quant=nested) for nested in set(prequantized.values())}
    wanted = set(prequantized or linears)  # the maker of a quantized checkpoint left the others in 16 bits on purpose
    prefix, _ = find_layers(model)
    if config.unquantized_linears is not None:
        sensitive = {name for name in wanted if within_layer(name, prefix) in config.unquantized_linears}
    else:
        sensitive = {name for name in wanted if not prequantized and is_sensitive(model, name)}
    wanted -= sensitive
    for name, linear in linears.items():
        if linear.weight.requires_grad or name not in wanted:
            continue
        settings = as_stored[prequantized[name]] if name in prequantized else config
        model.set_submodule(name, quantizer.replacing(linear, settings, dtype))
        sources[f"{name}.codes"] = weights[name]
    return sorted({within_layer(name, prefix) for name in sensitive})


def apply_int8(model: Any) -> None:
    """Gives each quantized layer an INT8 matmul if its dimensions are multiples of 64. MoE experts stay exact."""
    last_input = LastInput()
    for module in list(model.modules()):
        if isinstance(module, QuantizedLinear) and fits_int8(module.shape):
            module.int8 = Int8Matmul(module.shape, last_input)
    if not int8_matmuls(model):
        raise UserError(
            "--int8_matmul needs layers whose dimensions are multiples of 64, and this model has none.", "Leave it out."
        )


def warn_of_dense_weights(model: Any) -> None:
    prefix, layers = find_layers(model)
    dense = {
        within_layer(f"{name}.{attribute}", prefix)
        for name, module in layers.named_modules(prefix=prefix)
        for attribute, weight in module.named_parameters(recurse=False)
        if weight.numel() > LARGE_WEIGHT_NUMEL
        and not weight.requires_grad
        and not isinstance(module, QuantizedLinear | QuantizedExperts)
    }
    if dense:
        log.warning(f"Not quantized, and so taking their full size in memory: {short_list(dense)}.")
