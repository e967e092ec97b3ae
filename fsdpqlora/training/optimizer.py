"""Builds the optimizer, and gives the learning rate of each step."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.config.sections import OptimizerConfig


def make_optimizer(
    config: OptimizerConfig, weights: dict[str, Tensor], without_decay: Collection[str] = ()
) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [weight for name, weight in weights.items() if name not in without_decay]},
        {"params": [weight for name, weight in weights.items() if name in without_decay], "weight_decay": 0.0},
    ]
    options = config.adam | {"fused": True} if config.adam else {}  # unfused Adam makes a temporary copy of its state
    kind = getattr(torch.optim, config.kind.torch_name)
    return kind([group for group in groups if group["params"]], lr=config.lr, weight_decay=config.wd, **options)


def learning_rate(config: OptimizerConfig, steps_done: int) -> float:
    """Returns the learning rate. It is zero on the first warm-up step, as in transformers' schedules."""
    warmup = config.lr_warmup_steps
    if steps_done < warmup:
        return config.lr * steps_done / warmup
    progress = (steps_done - warmup) / max(1, config.steps - warmup)
    curves = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * curves[config.lr_scheduler])


def norms_and_biases(root: nn.Module, weights: dict[str, Tensor]) -> set[str]:
    """Returns the names of the weights that transformers' Trainer exempts from weight decay."""
    exempt = {
        id(parameter)
        for module in root.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if "Norm" in type(module).__name__ or "bias" in name
    }
    return {name for name, weight in weights.items() if id(weight) in exempt}
