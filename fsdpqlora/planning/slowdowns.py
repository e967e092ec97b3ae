"""Finds what keeps a run that fits from being fast. A CPU's projected times are too rough to put a figure on that."""

from dataclasses import replace
from functools import cache
from typing import Any

from fsdpqlora.config.flags import Config, is_non_default
from fsdpqlora.errors import counted
from fsdpqlora.model.precision import precision_on_a_gpu
from fsdpqlora.planning.advice import MEMORY_FLAGS, replan
from fsdpqlora.planning.planner import Plan, Planner
from fsdpqlora.planning.workload import Workload

WORTH_SAYING = 0.2  # of the speed
NOT_TO_BLAME = 0.05  # of the speed: a flag that costs less is not named
KEEP_THE_RESULT = (*MEMORY_FLAGS, "reentrant_checkpointing", "sharding_strategy", "kernels")
SPLIT = ("gradient_accumulation_steps", "batch_size")
CHANGE_THE_RESULT = ("rows_per_step", "precision", "lora_dropout", "lora_rank")


def slow_flags(planner: Planner, config: Config, workload: Workload, plan: Plan, is_resumed: bool) -> str | None:
    """Returns which typed flags cost much of the speed, and how much."""
    if not plan.machine.gpu_memory:
        return None
    defaults = _defaults_of_explicit_flags(config, plan, is_resumed)
    if workload.rows_per_step >= workload.default_rows_per_step:  # a smaller step would hide what the others cost
        defaults.pop("rows_per_step", None)

    def changes_for(*flags: str) -> dict[str, Any]:
        changes = {flag: defaults[flag] for flag in flags}
        if "batch_size" in flags or "rows_per_step" in flags:  # accumulation is chosen to go with these
            changes["gradient_accumulation_steps"] = 1
        return changes

    @cache
    def without(*flags: str) -> Plan:
        changes = changes_for(*flags)
        steps = workload.under(replace(config, **changes), plan.machine.ranks)
        return replan(planner, config, steps, plan.machine, **changes) if flags else plan

    def reaches(other: Plan, speed: float) -> bool:
        return other.fits and other.tokens_per_second >= speed

    enough = plan.tokens_per_second / (1 - WORTH_SAYING)
    blamed = list(defaults)
    best = without(*blamed)
    if not reaches(best, enough):
        return None
    for flag in reversed(defaults):  # those that change the result are the first to be let off
        fewer = [other for other in blamed if other != flag]
        if reaches(without(*fewer), max(enough, (1 - NOT_TO_BLAME) * best.tokens_per_second)):
            blamed = fewer
    faster = without(*blamed)
    return _in_words(config, [flag for flag in defaults if flag in changes_for(*blamed)], plan, faster)


def _defaults_of_explicit_flags(config: Config, plan: Plan, is_resumed: bool) -> dict[str, Any]:
    flags = (*KEEP_THE_RESULT, *SPLIT) if is_resumed else (*KEEP_THE_RESULT, *SPLIT, *CHANGE_THE_RESULT)
    defaults = {flag: getattr(Config, flag) for flag in flags if is_non_default(config, flag)}
    if config.batch_size == "auto":
        del defaults["batch_size"]
    if config.init_adapter or config.lora_rank < Config.lora_rank:
        defaults.pop("lora_rank", None)
    if defaults.pop("precision", None) and config.precision == "fp32" and plan.machine.gpu_spec:
        defaults["precision"] = precision_on_a_gpu("auto", plan.machine.has_bf16).name
    return defaults


def _in_words(config: Config, flags: list[str], plan: Plan, faster: Plan) -> str:
    typed = " and ".join(f"--{flag} {str(getattr(config, flag)).lower()}" for flag in flags)
    costs, them = ("costs", "it") if len(flags) == 1 else ("cost", "them")
    words = f"{typed} {costs} {1 - plan.tokens_per_second / faster.tokens_per_second:.0%} of the projected speed"
    if plan.machine.gpu_spec:
        words += f": {plan.tokens_per_second:,.0f} tokens/s, against {faster.tokens_per_second:,.0f} without {them}"
    if faster.rows_per_step != plan.rows_per_step:
        words += f". Steps would then have {counted(faster.rows_per_step, 'row')} in place of {plan.rows_per_step:,}"
    return f"{words}."


def idle_gpus(plan: Plan, is_resumed: bool) -> str | None:
    rows = plan.rows_per_step
    gpus = plan.machine.ranks
    if not plan.machine.gpu_memory or rows >= gpus or is_resumed:
        return None
    return (
        f"A step has rows for only {rows} of the {gpus} GPUs. --rows_per_step {gpus} would use them all, "
        "in fewer steps: on a small set, raise --num_epochs with it."
    )
