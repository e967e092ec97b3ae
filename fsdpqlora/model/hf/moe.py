"""Finds an MoE's fused experts in transformers' model, and says how they are laid out."""

import re
from typing import Any, NamedTuple

from fsdpqlora.model.hf.modules import modules_of_layers

TOP_K = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk", "moe_k")


class ExpertsLayout(NamedTuple):
    num_experts: int
    shapes: dict[str, tuple[int, int]]  # of the two projections, as (out, in), in the module's order
    is_transposed: bool  # stored as [experts, in, out]
    has_bias: bool
    is_llama4: bool  # Llama 4's experts have their own interface

    @property
    def up(self) -> str:
        return next(name for name in self.shapes if name != "down_proj")

    @property
    def is_plain(self) -> bool:
        """Returns whether the weights can be stored as a gate, an up and a down matrix for each expert."""
        return self.up == "gate_up_proj" and not (self.is_transposed or self.has_bias)


def find_experts(model: Any) -> dict[str, ExpertsLayout]:
    """Returns each module of fused experts that holds nothing but two projections and their biases, by its name."""
    found = {}
    for name, module in modules_of_layers(model).items():
        is_llama4 = type(module).__name__ == "Llama4TextExperts"
        if not (is_llama4 or hasattr(module, "_apply_gate")) or getattr(module, "has_post_expert_norm", False):
            continue
        weights = dict(module.named_parameters())
        matrices = {key: weight for key, weight in weights.items() if not key.endswith("_proj_bias")}
        if matrices.keys() not in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"}):
            continue
        is_transposed = is_llama4 or getattr(module, "is_transposed", False)
        shapes = {key: tuple((weight.mT if is_transposed else weight).shape[1:]) for key, weight in matrices.items()}
        has_bias = len(weights) > len(matrices)
        found[name] = ExpertsLayout(len(weights["down_proj"]), shapes, is_transposed, has_bias, is_llama4)
    return found


def experts_per_token(text_config: Any) -> int | None:
    count = next(filter(None, (getattr(text_config, name, None) for name in TOP_K)), None)
    return max(count) if isinstance(count, list) else count


def is_router(model: Any, name: str) -> bool:
    """Returns whether this module is a `router`, or a `gate` beside `experts`, or lies inside one."""
    found = re.match(r"(.*?)\.(gate|router)(\.|$)", name)
    if not found:
        return False
    return found[2] == "router" or hasattr(model.get_submodule(found[1]), "experts")
