"""Optimizers and learning-rate schedules."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .config import Config, recipe_of

T = TypeVar("T")


def _or(given: T | None, default: T) -> T:
    return default if given is None else given


def peak_learning_rate(config: Config) -> float:
    return _or(config.lr, 1e-4 if recipe_of(config).adapter else 1e-5)


def clipping_norm(config: Config) -> float | None:
    return _or(config.grad_norm, 0.3) if _or(config.apply_gradient_clipping, config.grad_norm is not None) else None


def _is_sharded(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor)


def make_optimizer(config: Config, parameters: list[Tensor]) -> torch.optim.Optimizer:
    name, lr = config.optimizer.removeprefix("fused_"), peak_learning_rate(config)
    decay = _or(config.wd, 0.1 if name == "adamw" else 0.0)
    # One call cannot take both sharded and plain tensors, and a lone rank may have both.
    groups = [{"params": list(alike)} for _, alike in groupby(sorted(parameters, key=_is_sharded), _is_sharded)]
    if name in ("sgd", "adadelta"):
        return (torch.optim.SGD if name == "sgd" else torch.optim.Adadelta)(groups, lr=lr, weight_decay=decay)
    kind, beta2, epsilon = (torch.optim.AdamW, 0.95, 1e-5) if name == "adamw" else (torch.optim.Adam, 0.999, 1e-8)
    return kind(
        groups,
        lr=lr,
        betas=(_or(config.adam_beta1, 0.9), _or(config.adam_beta2, beta2)),
        eps=_or(config.adam_epsilon, epsilon),
        weight_decay=decay,
        fused=True,  # the other form makes a temporary copy of its state
    )


@dataclass(frozen=True)
class OptimizerState:
    """By the weights' names, and so the same for any number of ranks and any grouping of the weights."""

    optimizer: torch.optim.Optimizer
    weights: dict[str, Tensor]

    def tensors(self) -> dict[str, Tensor]:
        states = {name: self.optimizer.state.get(weight, {}) for name, weight in self.weights.items()}
        return {
            f"{name}/{key}": value
            for name, state in states.items()
            for key, value in state.items()
            if value is not None
        }

    def allocate(self, keys: Iterable[str]) -> None:
        """What the optimizer would make on its first step, without taking one."""
        for name, key in (each.rsplit("/", 1) for each in keys):
            weight = self.weights[name]
            count_on = weight.device if self.optimizer.defaults.get("fused") else "cpu"
            self.optimizer.state[weight][key] = (
                torch.zeros((), device=count_on) if key == "step" else torch.zeros_like(weight)
            )


@dataclass(frozen=True)
class Schedule:
    """The same curves as transformers', so the first step of a warm-up has a rate of zero."""

    shape: str
    peak: float
    steps: int
    warmup: int
    floor: float

    @classmethod
    def from_config(cls, config: Config, steps: int) -> "Schedule":
        shape = config.lr_scheduler
        ratio = _or(config.warmup_ratio, 0.0 if shape == "constant" else 0.1)
        warmup = _or(config.lr_warmup_steps, math.floor(round(ratio * steps, 6)))
        floor = _or(config.min_lr_ratio, 0.1 if shape == "cosine" else 0.0)
        return cls(shape, peak_learning_rate(config), steps, warmup, floor)

    def rate(self, steps_done: int) -> float:
        if steps_done < self.warmup:
            return self.peak * steps_done / self.warmup
        progress = (steps_done - self.warmup) / max(1, self.steps - self.warmup)
        left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[self.shape]
        return self.peak * (self.floor + (1 - self.floor) * left)
