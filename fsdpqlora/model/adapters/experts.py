"""Implements LoRA on an MoE's experts, in the form of PEFT's `target_parameters`."""

import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fsdpqlora.distributed.dtensor import copy_local_shard, local_tensor
from fsdpqlora.kernels.dispatch import TORCH_KERNELS
from fsdpqlora.kernels.grouped_reference import Groups
from fsdpqlora.model.adapters.targets import is_named_by
from fsdpqlora.model.experts.grouped import GroupedLinear
from fsdpqlora.model.hf.moe import ExpertsLayout


@dataclass(frozen=True)
class ExpertTarget:
    module: str
    projection: str
    peft_name: str  # PEFT's wrappers nest, so the first projection's wrapper is the second's `base_layer`
    rank: int
    alpha: float


@dataclass(frozen=True)
class ExpertSettings:
    """Holds the settings of PEFT's config that apply to `target_parameters`."""

    targets: tuple[str, ...]
    rank: int
    alpha: float
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    use_rslora: bool = False

    @classmethod
    def read(cls, config: dict[str, Any]) -> "ExpertSettings | None":
        if not (targets := config.get("target_parameters")):
            return None
        ranks = config.get("rank_pattern") or {}
        alphas = config.get("alpha_pattern") or {}
        return cls(tuple(targets), config["r"], config["lora_alpha"], ranks, alphas, bool(config.get("use_rslora")))

    def select(self, layouts: dict[str, ExpertsLayout], saved_name: Any) -> list[ExpertTarget]:
        """Returns the projections that `targets` match. `saved_name` maps a module's name to its name in PEFT."""
        selected = []
        for module, layout in layouts.items():
            names = {projection: f"{saved_name(module)}.{projection}" for projection in layout.shapes}
            wanted = [each for each, name in names.items() if any(is_named_by(name, target) for target in self.targets)]
            for index, projection in enumerate(wanted):
                rank = _by_pattern(self.rank_pattern, names[projection], self.rank)
                alpha = _by_pattern(self.alpha_pattern, names[projection], self.alpha)
                peft_name = module + ".base_layer" * (len(wanted) - 1 - index)
                if self.use_rslora:
                    alpha *= math.sqrt(rank)
                selected.append(ExpertTarget(module, projection, peft_name, rank, alpha))
        return selected


def _by_pattern(patterns: dict[str, Any], name: str, default: Any) -> Any:
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name)), default)


def expert_peft_config(
    targets: list[ExpertTarget], layouts: dict[str, ExpertsLayout], saved_name: Any
) -> dict[str, Any]:
    """Returns the entries of adapter_config.json. Identical layers share a name, such as `mlp.experts.down_proj`."""
    if not targets:
        return {}
    full = {f"{saved_name(target.module)}.{target.projection}": target for target in targets}
    short = {re.sub(r".*?\.\d+\.", "", name, count=1): target for name, target in full.items()}
    kinds = {(target.projection, target.rank, target.alpha) for target in targets}
    projections = {target.projection for target in targets}
    are_alike = len(kinds) == len(projections) and len(targets) == len(projections) * len(layouts)
    named = short if are_alike else full
    return {
        "target_parameters": list(named),
        "rank_pattern": {name: target.rank for name, target in named.items()},
        "alpha_pattern": {name: int(each.alpha) if each.alpha % 1 == 0 else each.alpha for name, each in named.items()},
    }


class ExpertLora(nn.Module):
    """Adds `alpha / rank * B[e] @ A[e]` to each expert's frozen projection.

    `a` is [experts * rank, in], expert by expert. `b` is [out, rank * experts], with the experts innermost.
    """

    peft_names: ClassVar[dict[str, str]] = {"a": ".lora_A.weight", "b": ".lora_B.weight"}

    def __init__(self, target: ExpertTarget, layout: ExpertsLayout, dtype: torch.dtype) -> None:
        super().__init__()
        self.scale = target.alpha / target.rank
        self.experts = layout.num_experts
        self.compute_dtype = dtype
        self.kernels = TORCH_KERNELS
        self._is_swapped = layout.is_llama4  # PEFT reads Llama 4's [in, out] weights as [out, in]
        out_features, in_features = layout.shapes[target.projection][:: -1 if self._is_swapped else 1]
        self.a = nn.Parameter(torch.empty(layout.num_experts * target.rank, in_features, device="meta"))
        self.b = nn.Parameter(torch.empty(out_features, target.rank * layout.num_experts, device="meta"))

    def initialize(self, generator: torch.Generator) -> None:
        bound = self.a.shape[1] ** -0.5
        copy_local_shard(self.a, torch.empty(self.a.shape).uniform_(-bound, bound, generator=generator))
        local_tensor(self.b).zero_()

    def factors(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the two factors as views of shape [experts, in, rank] and [experts, rank, out]."""
        a = a.unflatten(0, (self.experts, -1))
        b = b.unflatten(1, (-1, self.experts)).permute(2, 1, 0)
        return (b.mT, a) if self._is_swapped else (a.mT, b)

    def forward(self, x: Tensor, groups: Groups, experts: range) -> Tensor:
        """`groups` has the rows of these `experts`."""
        down, up = (factor[experts.start : experts.stop] for factor in self.factors(self.a, self.b))
        # The long dimension goes innermost, so that the kernels' loads are contiguous.
        down = down.mT.to(self.compute_dtype, copy=True, memory_format=torch.contiguous_format).mT
        up = up.to(self.compute_dtype, copy=True, memory_format=torch.contiguous_format)
        narrow = GroupedLinear.apply(x, down, groups, self.kernels)
        return GroupedLinear.apply(narrow * self.scale, up, groups, self.kernels)

    def merge_into(self, weight: Tensor, expert: int, saved: dict[str, Tensor]) -> None:
        """Adds the `saved` adapter to one expert's frozen matrix [out, in], in place."""
        down, up = self.factors(saved["a"], saved["b"])
        weight.addmm_(up[expert].T, down[expert].T, alpha=self.scale)


def apply_expert_adapters(model: nn.Module, targets: list[ExpertTarget], dtype: torch.dtype) -> dict[str, ExpertLora]:
    """Attaches the experts' adapters, and returns them by their names in PEFT."""
    adapters = {}
    for target in targets:
        experts: Any = model.get_submodule(target.module)
        adapters[target.peft_name] = ExpertLora(target, experts.layout, dtype)
        experts.adapters[target.projection] = adapters[target.peft_name]
    return adapters
