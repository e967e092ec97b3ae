"""Loads a model's vision tower with its projector, whole and frozen, and runs it on one image at a time."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.data.images.image import Image
from fsdpqlora.data.images.pixels import decode
from fsdpqlora.errors import UserError
from fsdpqlora.model.hf.meta_model import init_on_meta
from fsdpqlora.model.hf.modules import text_modules
from fsdpqlora.model.hf.weight_mapping import map_weights
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.weights.lazy import LazyStateDict, read_full
from fsdpqlora.weights.random_init import random_sources


def tower_dtype(spec: ModelSpec) -> torch.dtype:
    """Returns bf16 or fp32, because Gemma's tower overflows in fp16."""
    return torch.bfloat16 if spec.precision.frozen == torch.bfloat16 else torch.float32


def whole_model_on_meta(spec: ModelSpec) -> Any:
    hf_config = spec.pretrained.hf_config
    return init_on_meta(hf_config, tower_dtype(spec), None, spec.config.trust_remote_code, with_vision=True).eval()


def tower_state(whole: Any) -> dict[str, Tensor]:
    """Returns the weights that are neither the text model's nor for sound."""
    of_text = {id(tensor) for tensor in text_modules(whole).state_dict(keep_vars=True).values()}
    state = whole.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if id(tensor) not in of_text and "audio" not in name}


class Tower:
    """Joins no collective, so a rank without images skips nothing that the others wait for."""

    def __init__(self, spec: ModelSpec, stored: LazyStateDict | None, device: torch.device) -> None:
        assert spec.pretrained.image_processor and spec.images
        self._processor = spec.pretrained.image_processor
        self._levels = spec.images.rules.levels
        self._dtype = tower_dtype(spec)
        self._device = device
        self._name = spec.pretrained.files.name
        whole = whole_model_on_meta(spec)
        sources = map_weights(whole, stored, self._name) if stored else random_sources(whole, spec.config.seed, device)
        for name, tensor in tower_state(whole).items():
            owner, _, attribute = name.rpartition(".")
            values = read_full(sources[name]).to(device, tensor.dtype, copy=True)
            setattr(whole.get_submodule(owner), attribute, nn.Parameter(values, False) if tensor.is_meta else values)
        _drop_unloaded_modules(whole)
        self._model = (whole.base_model if hasattr(whole.base_model, "get_image_features") else whole).to(device)
        if device.type == "cpu" and self._dtype == torch.float32 and torch.backends.mkldnn.is_available():
            for linear in (module for module in self._model.modules() if type(module) is nn.Linear):
                linear.forward = partial(_onednn_linear, linear.weight, linear.bias)  # type: ignore[method-assign]

    @torch.no_grad()
    def __call__(self, image: Image) -> Tensor:
        """Returns [levels, tokens, hidden_size]. Alone in its batch, an image always gets the same bits."""
        wanted = inspect.signature(self._model.get_image_features).parameters
        inputs = {
            name: tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)
            for name, tensor in self._processor.inputs(decode(image.read(), image.name)).items()
            if name in wanted
        }
        with torch.autocast(self._device.type, enabled=False):
            outputs = self._model.get_image_features(**inputs, return_dict=True)
        features = torch.stack(
            [_as_rows(each) for each in (outputs.pooler_output, *outputs.get("deepstack_features", ()))]
        )
        if features.shape[:2] != (self._levels, image.expansion.tokens):
            raise UserError(
                f"The processor of {self._name} gives {image.name} {image.expansion.tokens:,} tokens, and the vision "
                f"tower gives it {features.shape[1]:,} features.",
                "Check that the processor's settings belong to this model.",
            )
        return features.to(self._dtype)


def _onednn_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """On AMD's CPUs, this is twice as fast as torch's own choice, MKL."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _drop_unloaded_modules(root: nn.Module) -> None:
    """Removes what is still on the meta device, such as the decoder."""
    for name, child in list(root.named_children()):
        on_meta = [weight.is_meta for weight in child.parameters()]
        if on_meta and all(on_meta):
            setattr(root, name, None)
        elif any(on_meta):
            _drop_unloaded_modules(child)
    for name, weight in list(root.named_parameters(recurse=False)):
        if weight.is_meta:
            setattr(root, name, None)


def _as_rows(features: Any) -> Tensor:
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])
