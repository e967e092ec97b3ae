"""LLaMA-Pro: inserts trainable copies of some layers, which at first pass their input on unchanged."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .skeleton import find_layers
from .sources import Constant, Sources

MARK = "llama_pro_layers"  # in an expanded model's config: the indices of the new layers
# What writes into the residual stream, by its names in the families that we know.
OUTPUTS = re.compile(
    r"(^|\.)(o_proj|down_proj|c_proj|out_proj|dense|dense_4h_to_h|fc2|fc_out|w2)(\.weight|\.bias|_bias)?$"
)
OUTPUT_NORMS = (
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
)


@dataclass(frozen=True)
class Expansion:
    origins: list[int]  # for each layer of the expanded model, the layer that it is or copies

    @classmethod
    def plan(cls, architecture: Any, rate: float) -> "Expansion":
        layers = architecture.get_text_config().num_hidden_layers
        added = max(1, int(round(layers * rate, 6)))
        every = layers // added
        return cls(sorted([*range(layers), *range(every - 1, every * added, every)]))

    @property
    def new_layers(self) -> list[int]:
        return [index for index in range(1, len(self.origins)) if self.origins[index] == self.origins[index - 1]]

    def architecture(self, original: Any) -> Any:
        expanded = copy.deepcopy(original)
        text = expanded.get_text_config()
        for name, value in list(vars(text).items()):
            if isinstance(value, list) and len(value) == text.num_hidden_layers and re.search("layer|block", name):
                vars(text)[name] = [value[origin] for origin in self.origins]  # such as `layer_types`
        text.num_hidden_layers = len(self.origins)
        setattr(expanded, MARK, self.new_layers)
        return expanded

    def sources(self, original: Sources, model: Any) -> Sources:
        """Takes the sources and the skeleton of the model before it is expanded."""
        prefix, layers = find_layers(model)
        expanded = {name: source for name, source in original.items() if not name.startswith(f"{prefix}.")}
        for index, origin in enumerate(self.origins):
            silenced = _silencing_values(layers[origin]) if index in self.new_layers else {}
            for name in layers[origin].state_dict():
                source = original[f"{prefix}.{origin}.{name}"]
                expanded[f"{prefix}.{index}.{name}"] = Constant(source, silenced[name]) if name in silenced else source
        return expanded


def _silencing_values(layer: nn.Module) -> dict[str, float]:
    """The weights to overwrite so that the layer adds nothing to the residual stream."""
    for norms in OUTPUT_NORMS:
        if all(hasattr(layer, norm) for norm in norms):
            # A norm would blow a zeroed projection's first small update up to full size, so its gain is zeroed instead.
            return {f"{norm}.weight": _weight_of_zero_gain(layer.get_submodule(norm)) for norm in norms}
    return {name: 0.0 for name in layer.state_dict() if OUTPUTS.search(name)}


def _weight_of_zero_gain(norm: Any) -> float:
    """Gemma's norms multiply by 1 + weight."""
    zeros = torch.zeros(norm.weight.shape)
    return -1.0 if torch.func.functional_call(norm, {"weight": zeros}, (zeros + 1,)).any() else 0.0
