"""LLaMA-Pro: inserts trainable copies of some layers, which at first pass their input on unchanged."""

import copy
import re
from dataclasses import dataclass
from typing import Any

from .sources import Sources, Zeros

MARK = "llama_pro_layers"  # in an expanded model's config: the indices of the new layers
# What writes into the residual stream, by its names in the families that we know.
OUTPUTS = re.compile(
    r"(^|\.)(o_proj|down_proj|c_proj|out_proj|dense|dense_4h_to_h|fc2|fc_out|w2)(\.weight|\.bias|_bias)?$"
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

    def sources(self, original: Sources, prefix: str) -> Sources:
        """`prefix` is the name of the list of layers."""
        expanded = {name: source for name, source in original.items() if not name.startswith(f"{prefix}.")}
        for index, origin in enumerate(self.origins):
            for name, source in original.items():
                if (within := name.removeprefix(f"{prefix}.{origin}.")) != name:
                    zeroed = index in self.new_layers and OUTPUTS.search(within)
                    expanded[f"{prefix}.{index}.{within}"] = Zeros(source) if zeroed else source
        return expanded
