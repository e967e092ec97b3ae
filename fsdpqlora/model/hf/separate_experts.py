"""Joins experts that files store one by one, for model families that transformers loads only with fused experts."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.errors import UserError
from fsdpqlora.weights.lazy import Joined, LazyTensor, Transposed, read_full

ONE_EXPERT = re.compile(r"(?P<module>.*\.experts)\.(?P<expert>\d+)\.(?P<half>gate|up|down)_proj\.(?P<kind>weight|bias)")


def fused_keys(key: str) -> list[str]:
    """Returns the keys of the fused tensors that `key` may be a part of, in a gated or an ungated MLP."""
    if not (found := ONE_EXPERT.fullmatch(key)):
        return []
    projections = {"gate": ["gate_up"], "up": ["gate_up", "up"], "down": ["down"]}[found["half"]]
    suffix = "_bias" if found["kind"] == "bias" else ""
    return [f"{found['module']}.{projection}_proj{suffix}" for projection in projections]


def join_experts(model: Any, name: str, parts: dict[str, LazyTensor]) -> LazyTensor:
    """Returns the model's weight `name`, joined from the separate experts' `parts` in its module's layout."""
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    experts, *shape = getattr(module, attribute).shape
    # Llama 4's experts are transposed without saying so.
    is_transposed = len(shape) == 2 and getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts")
    whole = tuple(shape[::-1] if is_transposed else shape)
    halves = attribute.partition("_proj")[0].split("_")
    by_expert: dict[int, dict[str, LazyTensor]] = defaultdict(dict)
    for key, source in parts.items():
        found = ONE_EXPERT.fullmatch(key)
        assert found
        by_expert[int(found["expert"])][found["half"]] = source
    has_all = by_expert.keys() == set(range(experts)) and len(parts) == experts * len(halves)
    if not has_all or any(source.shape != (whole[0] // len(halves), *whole[1:]) for source in parts.values()):
        raise UserError(
            f"The experts' separate weights do not make up {name}: one is missing, left over or of another shape.",
            "Check that config.json and the weights belong to the same model.",
        )
    pieces: list[LazyTensor] = []
    for index in range(experts):
        own = [by_expert[index][half] for half in halves]
        if len(own) > 1 and not getattr(module, "is_concatenated", True):
            own = [_Interleaved(tuple(own), whole)]
        elif len(own) > 1 and is_transposed:
            own = [Joined(tuple(own), whole)]
        pieces += [Transposed(each) if is_transposed else each for each in own]
    return Joined(tuple(pieces), (experts, *shape))


@dataclass(frozen=True)
class _Interleaved:
    """Takes a row from each part in turn, as gpt-oss lays out its gate and up halves."""

    parts: tuple[LazyTensor, ...]
    shape: tuple[int, ...]

    def read(self, span: range) -> Tensor:
        return torch.stack([read_full(part) for part in self.parts], dim=1).flatten()[span.start : span.stop]
