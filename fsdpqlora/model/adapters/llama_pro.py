"""Implements LLaMA-Pro, which inserts trainable copies of some layers that at first pass their input on unchanged."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fsdpqlora.model.hf.modules import find_layers
from fsdpqlora.model.hf.weight_mapping import FileLayout
from fsdpqlora.weights.lazy import Constant, LazyStateDict

BLOCKS = "llama_pro_blocks"
BLOCKS_CONFIG = "llama_pro_config.json"
LLAMA_PRO_KEY = "llama_pro_layers"  # in an expanded model's config: the indices of the new layers
# The layers that write to the residual stream, by their names in the known architectures.
OUTPUT_PROJECTIONS = re.compile(
    r"(^|\.)(o_proj|down_proj|c_proj|out_proj|dense|dense_4h_to_h|fc2|fc_out|w2)(\.weight|\.bias|_bias)?$"
)
LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
OUTPUT_NORMS = (
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
)


@dataclass(frozen=True)
class Expansion:
    origins: list[int]  # for each layer of the expanded model, the index of the original layer behind it

    @classmethod
    def of(cls, hf_config: Any, expansion_rate: float) -> "Expansion":
        layers = hf_config.get_text_config().num_hidden_layers
        added = max(1, int(round(layers * expansion_rate, 6)))
        every = layers // added
        return cls(sorted([*range(layers), *range(every - 1, every * added, every)]))

    @property
    def new_layers(self) -> list[int]:
        return [index for index in range(1, len(self.origins)) if self.origins[index] == self.origins[index - 1]]

    def expand_config(self, original: Any) -> Any:
        expanded = copy.deepcopy(original)
        text = expanded.get_text_config()
        for name, value in list(vars(text).items()):
            if isinstance(value, list) and len(value) == text.num_hidden_layers and re.search("layer|block", name):
                vars(text)[name] = [value[origin] for origin in self.origins]  # such as `layer_types`
        text.num_hidden_layers = len(self.origins)
        setattr(expanded, LLAMA_PRO_KEY, self.new_layers)
        return expanded

    def expand_sources(self, original: LazyStateDict, model: Any) -> LazyStateDict:
        """Returns the expanded model's sources, from the sources and the meta model before the expansion."""
        prefix, layers = find_layers(model)
        expanded = {name: source for name, source in original.items() if not name.startswith(f"{prefix}.")}
        for index, origin in enumerate(self.origins):
            overrides = _identity_overrides(layers[origin]) if index in self.new_layers else {}
            for name in layers[origin].state_dict():
                source = original[f"{prefix}.{origin}.{name}"]
                if name in overrides:
                    source = Constant(source, overrides[name])
                expanded[f"{prefix}.{index}.{name}"] = source
        return expanded

    def expand_layout(self, original: FileLayout, model: Any) -> FileLayout:
        """Returns the expanded model's file layout. A draft head that is stored as an extra layer stays last."""
        prefix, layers = find_layers(model)
        parts = {name: copies for name, copies in original.parts.items() if not name.startswith(f"{prefix}.")}
        for index, origin in enumerate(self.origins):
            for name, copies in original.parts.items():
                if name.startswith(f"{prefix}.{origin}."):
                    moved = [[part._replace(key=_in_layer(part.key, index)) for part in copy] for copy in copies]
                    parts[name.replace(f"{prefix}.{origin}.", f"{prefix}.{index}.", 1)] = moved
        first_copies = next(copies for name, copies in original.parts.items() if name.startswith(f"{prefix}."))
        stem = LAYER_NUMBER.split(first_copies[0][0].key)[0]
        others = {}
        for key, source in original.others.items():
            if not key.startswith(stem) or not (number := LAYER_NUMBER.match(key, len(stem))):
                others[key] = source
            elif int(number[0]) >= len(layers):  # extra keys of real layers are constants that models now compute
                others[_in_layer(key, int(number[0]) + len(self.new_layers))] = source
        return FileLayout(parts, others)


def _in_layer(key: str, index: int) -> str:
    return LAYER_NUMBER.sub(str(index), key, count=1)


def _identity_overrides(layer: nn.Module) -> dict[str, float]:
    """Returns the weights to overwrite so that the layer adds nothing to the residual stream."""
    for norms in OUTPUT_NORMS:
        if all(hasattr(layer, norm) for norm in norms):
            # A norm would blow a zeroed projection's first small update up to full size, so its gain is zeroed instead.
            return {f"{norm}.weight": _weight_of_zero_gain(layer.get_submodule(norm)) for norm in norms}
    return {name: 0.0 for name in layer.state_dict() if OUTPUT_PROJECTIONS.search(name)}


def _weight_of_zero_gain(norm: Any) -> float:
    """Returns the weight for which a norm gives zero. Gemma's norms multiply by 1 + weight."""
    zeros = torch.zeros(norm.weight.shape)
    return -1.0 if torch.func.functional_call(norm, {"weight": zeros}, (zeros + 1,)).any() else 0.0
