"""The pass that turns a mixture's 3-D expert weights into linear layers, so that they can be quantized like any."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .skeleton import modules_of_layers
from .sources import Sources, window


def split_experts(model: Any, sources: Sources) -> None:
    """Adds the new layers' weights to `sources`. Experts in any other than transformers' usual form are left alone."""
    for name, fused in modules_of_layers(model).items():
        if not _has_usual_form(fused):
            continue
        count, width, inner = fused.down_proj.shape
        model.set_submodule(name, Experts(count, width, inner, fused._apply_gate, fused.down_proj.dtype))
        gate_up, down, each = sources[f"{name}.gate_up_proj"], sources[f"{name}.down_proj"], width * inner
        for index in range(count):
            sources[f"{name}.{index}.gate.weight"] = window(gate_up, 2 * index * each, (inner, width))
            sources[f"{name}.{index}.up.weight"] = window(gate_up, (2 * index + 1) * each, (inner, width))
            sources[f"{name}.{index}.down.weight"] = window(down, index * each, (width, inner))


def _has_usual_form(module: nn.Module) -> bool:
    weights = dict(module.named_parameters())
    return (
        weights.keys() == {"gate_up_proj", "down_proj"}
        and not any(weight.requires_grad for weight in weights.values())
        and hasattr(module, "_apply_gate")
        and not getattr(module, "is_transposed", False)
    )


class Experts(nn.ModuleList):
    """Frozen, and gathered whole with their layer, so it does not matter which of them a rank's tokens reach."""

    def __init__(
        self, count: int, width: int, inner: int, gate: Callable[[Tensor], Tensor], dtype: torch.dtype
    ) -> None:
        shapes = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
        super().__init__(
            nn.ModuleDict({name: nn.Linear(*shape, False, "meta", dtype) for name, shape in shapes.items()})
            for _ in range(count)
        )
        self.requires_grad_(False)
        self._gate = gate

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        order, counts = top_k_index.flatten().argsort(stable=True), self.count_tokens(top_k_index)
        inputs = hidden_states.index_select(0, order // top_k_index.shape[1]).split(counts)
        outputs = torch.cat([self._run(expert, x) for expert, x in zip(self, inputs, strict=True) if len(x)])
        by_token = outputs.index_select(0, order.argsort()).view(*top_k_index.shape, -1)
        return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def count_tokens(self, chosen: Tensor) -> list[int]:
        return torch.bincount(chosen.flatten(), minlength=len(self)).tolist()  # waits for the device, once a layer

    def _run(self, expert: Any, x: Tensor) -> Tensor:
        return expert.down(self._gate(torch.cat([expert.gate(x), expert.up(x)], dim=-1)))
