"""Defines the frozen sections that components take instead of the whole `Config`.

A section's `of` method translates the flags that exist only for compatibility with fsdp_qlora, so that components need
not handle them. A flag group such as `MachineFlags` is a section too.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, TypeVar

from fsdpqlora.config.defaults import optimizer_defaults
from fsdpqlora.config.flags import (
    AdapterFlags,
    Config,
    DataFlags,
    EvaluationFlags,
    Flags,
    MemoryFlags,
    ModelFlags,
    OutputFlags,
    PreferenceFlags,
    RewardFlags,
    StepFlags,
    batch_size_of,
    evaluates,
    score_names,
)
from fsdpqlora.config.optimizers import OPTIMIZERS, OptimizerKind

Section = TypeVar("Section")


def section(kind: type[Section], flags: Flags, /, **resolved: Any) -> Section:
    """Builds a section from the `resolved` values, and fills its other fields from the flags of the same name."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{flag: value for flag, value in vars(flags).items() if flag in names} | resolved)


@dataclass(frozen=True, kw_only=True)
class DataConfig(EvaluationFlags, DataFlags):
    """Says how to read, tokenize and order the data."""

    seed: int = Flags.seed


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig(RewardFlags, PreferenceFlags):
    """Holds the settings that any objective may take. None leaves a setting to the objective's default."""

    max_new_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig(AdapterFlags, ModelFlags):
    """Says how to build and load the model."""

    seed: int
    context_length: int | None  # None means the model's limit
    use_gradient_checkpointing: Literal["auto"] | bool
    reentrant_checkpointing: bool
    weight_cache: Literal["auto"] | bool
    loading_workers: int
    read_ahead: int  # how many chunks of weights each loading worker may read ahead
    # Loading a saved run sets the next two fields, so that the model is quantized as it was in training.
    unquantized_linears: tuple[str, ...] | None = None  # None means routers and other sensitive layers
    quantized_experts: bool = True

    @classmethod
    def of(cls, flags: Flags, **resolved: Any) -> Self:
        workers = 2 if flags.loading_workers == -1 else flags.loading_workers
        return section(cls, flags, loading_workers=workers, read_ahead=1 if flags.low_memory else 16, **resolved)

    @classmethod
    def from_explicit(cls, flags: dict[str, Any]) -> Self:
        """Checks the flags of a command that takes only a few of them."""
        return cls.of(Config(**flags))


@dataclass(frozen=True, kw_only=True)
class PlanConfig(MemoryFlags, StepFlags):
    """Constrains the planner, which chooses a value for each `auto`."""

    batch_size: int | Literal["auto"]
    kernels: str
    optimizer: OptimizerKind
    keep_checkpoints: int
    save_model: bool
    keeps_best: bool
    min_offloaded: int = 0  # layers that `auto` offloads even if a step does not need it
    planned_batch: int = 0  # an earlier plan's `batch_size`, which is kept

    @classmethod
    def of(cls, flags: Flags) -> Self:
        batch_size = batch_size_of(flags)
        return section(cls, flags, batch_size=batch_size, optimizer=_optimizer(flags), keeps_best=_keeps_best(flags))


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """Says how gradients become updates, with every default filled in."""

    kind: OptimizerKind
    lr: float
    wd: float
    decay_norms_and_biases: bool
    adam: dict[str, Any]  # `betas` and `eps`, or empty for another optimizer
    max_grad_norm: float  # infinite without clipping
    no_sync: bool
    lr_scheduler: str
    steps: int
    lr_warmup_steps: int
    min_lr_ratio: float

    @classmethod
    def of(cls, flags: Flags, steps: int) -> Self:
        values = {"grad_norm": math.inf, "min_lr_ratio": 0.0} | optimizer_defaults(flags, steps)
        adam = {}
        if "adam_beta1" in values:
            adam = {"betas": (values["adam_beta1"], values["adam_beta2"]), "eps": values["adam_epsilon"]}
        if (warmup := flags.lr_warmup_steps) is None:
            warmup = math.floor(round(values["warmup_ratio"] * steps, 6))
        resolved = {name: values[name] for name in ("lr", "wd", "min_lr_ratio")}
        resolved |= {"max_grad_norm": values["grad_norm"], "lr_warmup_steps": warmup}
        return section(cls, flags, kind=_optimizer(flags), adam=adam, steps=steps, **resolved)


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(OutputFlags):
    """Says when the loop evaluates, saves and logs."""

    eval_steps: int | str | tuple[int, ...]  # the flag's value, or by default a tuple of the steps to evaluate after
    keeps_best: bool
    metrics: list[str]  # as from `score_names`
    early_stopping: int
    check_divergence: bool
    stall_seconds: float

    @classmethod
    def of(cls, flags: Flags, default_eval_steps: tuple[int, ...]) -> Self:
        eval_steps = flags.eval_steps or default_eval_steps
        return section(cls, flags, eval_steps=eval_steps, keeps_best=_keeps_best(flags), metrics=score_names(flags))


def _optimizer(flags: Flags) -> OptimizerKind:
    return OPTIMIZERS[flags.optimizer.removeprefix("fused_")]


def _keeps_best(flags: Flags) -> bool:
    return evaluates(flags) and flags.eval_steps != "never" and flags.save_model
