"""The first pass: transformers' own model, with parameters that hold no memory. And the way around any such model."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D


def build_skeleton(architecture: Any, dtype: torch.dtype, attention: str | None, trust_remote_code: bool) -> Any:
    """Parameters are frozen and on the meta device. Buffers, such as rotary frequencies, keep their real values."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(torch.empty_like(parameter, device="meta"))

    # A vision-language model is built whole, so that its modules have the names under which PEFT will look for them.
    sees_images = type(architecture) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    causal = type(architecture) in AutoModelForCausalLM._model_mapping or not sees_images
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = (AutoModelForCausalLM if causal else AutoModelForImageTextToText).from_config(
            copy.deepcopy(architecture),
            dtype=dtype,
            attn_implementation=attention,
            experts_implementation="eager",
            trust_remote_code=trust_remote_code,
        )
    return model.requires_grad_(False)


def name_of(model: nn.Module, wanted: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is wanted)


def find_decoder(model: Any) -> Any:
    """From the embedding to the last norm."""
    decoder, embedding = model.get_decoder(), model.get_input_embeddings()
    while model.get_output_embeddings() in decoder.modules():  # `get_decoder` can stop short, at a model with a head
        decoder = next(child for child in decoder.children() if embedding in child.modules())
    return decoder


def text_modules(model: Any) -> nn.ModuleList:
    """All that text passes through. A vision tower is no part of it, and is never loaded."""
    return nn.ModuleList([find_decoder(model), model.get_output_embeddings()])


def find_layers(model: Any) -> tuple[str, nn.ModuleList]:
    """The list of decoder layers, and its name in the model."""
    decoder = find_decoder(model)
    lists = {name: module for name, module in decoder.named_children() if isinstance(module, nn.ModuleList)}
    if not lists:
        raise ValueError("it has no list of decoder layers")
    if "_layers_name" not in vars(decoder):  # the largest, found once: later passes shrink the layers
        decoder._layers_name = max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
    layers = lists[decoder._layers_name]
    return name_of(model, layers), layers


def modules_of_layers(model: Any) -> dict[str, Any]:
    prefix, layers = find_layers(model)
    return dict(layers.named_modules(prefix=prefix))


def within_layer(name: str, model_prefix: str) -> str:
    """`mlp.up_proj` from `model.layers.7.mlp.up_proj`."""
    return name.removeprefix(f"{model_prefix}.").partition(".")[2]


def is_transposed(linear: nn.Module) -> bool:
    """GPT-2's linear layers store inputs by outputs."""
    return isinstance(linear, Conv1D)


def linear_shape(linear: Any) -> tuple[int, int]:
    """Outputs and inputs."""
    return (linear.nf, linear.nx) if is_transposed(linear) else (linear.out_features, linear.in_features)


def linear_layers(model: Any, besides: frozenset[str] = frozenset()) -> dict[str, Any]:
    """Those inside decoder layers, `besides` those of these names within a layer."""
    prefix = find_layers(model)[0]
    return {
        name: module
        for name, module in modules_of_layers(model).items()
        if isinstance(module, nn.Linear | Conv1D) and within_layer(name, prefix) not in besides
    }


def unfreeze(module: nn.Module) -> None:
    """Trainable weights are fp32, whatever the compute dtype."""
    module.requires_grad_(True)
    for parameter in module.parameters():
        parameter.data = parameter.data.float()
