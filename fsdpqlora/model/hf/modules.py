"""Finds the decoder, its layers and their linear layers in any of transformers' models."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


def name_of(model: nn.Module, wanted: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is wanted)


def find_decoder(model: Any) -> Any:
    """Returns the module that goes from the embedding to the last norm."""
    decoder = model.get_decoder()
    embedding = model.get_input_embeddings()
    while model.get_output_embeddings() in decoder.modules():  # `get_decoder` can stop short, at a model with a head
        decoder = next(child for child in decoder.children() if embedding in child.modules())
    return decoder


def text_modules(model: Any) -> nn.ModuleList:
    """Returns the decoder and the head. A vision tower is left out."""
    return nn.ModuleList([find_decoder(model), model.get_output_embeddings()])


def find_layers(model: Any) -> tuple[str, nn.ModuleList]:
    """Returns the name of the list of decoder layers, and the list."""
    decoder = find_decoder(model)
    lists = {name: module for name, module in decoder.named_children() if isinstance(module, nn.ModuleList)}
    if not lists:
        raise ValueError("it has no list of decoder layers")
    if "_layers_name" not in vars(decoder):  # the largest list is remembered, because later passes shrink the layers
        decoder._layers_name = max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
    layers = lists[decoder._layers_name]
    return name_of(model, layers), layers


def modules_of_layers(model: Any) -> dict[str, Any]:
    prefix, layers = find_layers(model)
    return dict(layers.named_modules(prefix=prefix))


def within_layer(name: str, model_prefix: str) -> str:
    """Returns `mlp.up_proj` from `model.layers.7.mlp.up_proj`."""
    return name.removeprefix(f"{model_prefix}.").partition(".")[2]


def is_transposed(linear: nn.Module) -> bool:
    """Returns whether the layer stores its weight as [in_features, out_features], as GPT-2's layers do."""
    return isinstance(linear, Conv1D)


def linear_shape(linear: Any) -> tuple[int, int]:
    """Returns out_features and in_features."""
    return (linear.nf, linear.nx) if is_transposed(linear) else (linear.out_features, linear.in_features)


def linear_layers(model: Any, excluded: frozenset[str] = frozenset()) -> dict[str, Any]:
    """Returns the linear layers inside decoder layers, except any whose name within its layer is `excluded`."""
    prefix = find_layers(model)[0]
    return {
        name: module
        for name, module in modules_of_layers(model).items()
        if isinstance(module, nn.Linear | Conv1D) and within_layer(name, prefix) not in excluded
    }


def unfreeze(module: nn.Module) -> None:
    """Makes the weights trainable, and fp32 whatever the compute dtype."""
    module.requires_grad_(True)
    for parameter in module.parameters():
        parameter.data = parameter.data.float()
