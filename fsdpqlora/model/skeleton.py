"""The first pass: transformers' own model, with parameters that hold no memory."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM

from .attention import register_document_attention


def build_skeleton(architecture: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Parameters are frozen and on the meta device. Buffers, such as rotary frequencies, keep their real values."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(torch.empty_like(parameter, device="meta"))

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(architecture),
            dtype=dtype,
            attn_implementation=register_document_attention(),
            trust_remote_code=trust_remote_code,
        )
    return model.requires_grad_(False)


def find_layers(model: Any) -> tuple[str, nn.ModuleList]:
    """The list of decoder layers, and its name in the model."""
    layers = model.get_decoder().layers
    return next(name for name, module in model.named_modules() if module is layers), layers


def modules_of_layers(model: Any, kinds: Any) -> dict[str, Any]:
    """The modules of these kinds inside the decoder layers, by their names in the model."""
    prefix, layers = find_layers(model)
    return {name: module for name, module in layers.named_modules(prefix=prefix) if isinstance(module, kinds)}
