"""Finds the flags that slow a GPU run down. The projected times for a CPU are too rough for such advice."""

from dataclasses import replace
from functools import cache
from typing import Any

from fsdpqlora.config.flags import Config, is_non_default
from fsdpqlora.errors import counted
from fsdpqlora.model.precision import gpu_precision
from fsdpqlora.planning.advice import MEMORY_FLAGS, replan
from fsdpqlora.planning.plan import Plan
from fsdpqlora.planning.planner import Planner
from fsdpqlora.planning.workload import Workload

MIN_REPORTED_SLOWDOWN = 0.2  # flags are reported if together they cost this share of the speed
NEGLIGIBLE_SLOWDOWN = 0.05  # a flag that costs a smaller share of the speed is not named
SPEED_ONLY_FLAGS = (*MEMORY_FLAGS, "reentrant_checkpointing", "sharding_strategy", "kernels")
SPLIT_FLAGS = ("gradient_accumulation_steps", "batch_size")
RESULT_CHANGING_FLAGS = ("rows_per_step", "precision", "lora_dropout", "lora_rank")


def slow_flags(planner: Planner, config: Config, workload: Workload, plan: Plan, is_resumed: bool) -> str | None:
    """Returns a message that names the explicit flags that cost much of the speed, or None."""
    if not plan.machine.gpu_memory:
        return None
    defaults = _defaults_of_explicit_flags(config, plan, is_resumed)
    if workload.rows_per_step >= workload.default_rows_per_step:  # a smaller step would hide other flags' cost
        defaults.pop("rows_per_step", None)

    def changes_for(*flags: str) -> dict[str, Any]:
        changes = {flag: defaults[flag] for flag in flags}
        if "batch_size" in flags or "rows_per_step" in flags:  # accumulation depends on both flags
            changes["gradient_accumulation_steps"] = 1
        return changes

    @cache
    def without(*flags: str) -> Plan:
        changes = changes_for(*flags)
        steps = workload.with_flags(replace(config, **changes), plan.machine.ranks)
        return replan(planner, config, steps, plan.machine, **changes) if flags else plan

    def reaches(other: Plan, speed: float) -> bool:
        return other.fits and other.tokens_per_second >= speed

    enough = plan.tokens_per_second / (1 - MIN_REPORTED_SLOWDOWN)
    blamed = list(defaults)
    best = without(*blamed)
    if not reaches(best, enough):
        return None
    for flag in reversed(defaults):  # try first to keep the flags that change the result
        fewer = [other for other in blamed if other != flag]
        if reaches(without(*fewer), max(enough, (1 - NEGLIGIBLE_SLOWDOWN) * best.tokens_per_second)):
            blamed = fewer
    faster = without(*blamed)
    return _describe_slowdown(config, [flag for flag in defaults if flag in changes_for(*blamed)], plan, faster)


def _defaults_of_explicit_flags(config: Config, plan: Plan, is_resumed: bool) -> dict[str, Any]:
    flags = (*SPEED_ONLY_FLAGS, *SPLIT_FLAGS, *(() if is_resumed else RESULT_CHANGING_FLAGS))
    defaults = {flag: getattr(Config, flag) for flag in flags if is_non_default(config, flag)}
    if config.batch_size == "auto":
        del defaults["batch_size"]
    if config.init_adapter or config.lora_rank < Config.lora_rank:
        defaults.pop("lora_rank", None)
    if defaults.pop("precision", None) and config.precision == "fp32" and plan.machine.gpu_spec:
        defaults["precision"] = gpu_precision("auto", plan.machine.has_bf16).name
    return defaults


def _describe_slowdown(config: Config, flags: list[str], plan: Plan, faster: Plan) -> str:
    explicit = " and ".join(f"--{flag} {str(getattr(config, flag)).lower()}" for flag in flags)
    costs, them = ("costs", "it") if len(flags) == 1 else ("cost", "them")
    words = f"{explicit} {costs} {1 - plan.tokens_per_second / faster.tokens_per_second:.0%} of the projected speed"
    if plan.machine.gpu_spec:
        words += f": {plan.tokens_per_second:,.0f} tokens/s, against {faster.tokens_per_second:,.0f} without {them}"
    if faster.rows_per_step != plan.rows_per_step:
        words += f". Steps would then have {counted(faster.rows_per_step, 'example')} instead of {plan.rows_per_step:,}"
    return f"{words}."


def idle_gpus(plan: Plan, is_resumed: bool) -> str | None:
    rows = plan.rows_per_step
    gpus = plan.machine.ranks
    if not plan.machine.gpu_memory or rows * (plan.answers_per_row or 1) >= gpus or is_resumed:
        return None
    return (
        f"A step has rows for only {rows} of the {gpus} GPUs. --rows_per_step {gpus} would use them all, "
        "in fewer steps: on a small dataset, raise --num_epochs with it."
    )
