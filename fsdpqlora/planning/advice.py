"""Finds the smallest changes that would make a run fit. Each change is planned before it is suggested."""

import math
from dataclasses import replace
from itertools import islice
from typing import Any

from fsdpqlora.config.flags import Config, is_non_default, recipe_of
from fsdpqlora.config.sections import PlanConfig
from fsdpqlora.errors import UserError
from fsdpqlora.model.precision import precision_named
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.planning.plan import Plan
from fsdpqlora.planning.planner import Planner
from fsdpqlora.planning.workload import MAX_GPUS, Workload
from fsdpqlora.system.resources import GIB

MEMORY_FLAGS = (
    "use_gradient_checkpointing",
    "use_cpu_offload",
    "use_activation_cpu_offload",
    "offload_layers",
    "slice_tokens",
    "disk_layers",
    "expert_parallel",
)
STRUCTURE_FLAGS = ("train_type", "precision", "lora_rank", "lora_dropout", "int8_matmul")


def replan(planner: Planner, config: Config, workload: Workload, machine: Machine, **changes: Any) -> Plan:
    """Plans the run with some flags changed. A flag that changes the model's structure needs another planner."""
    plan_config = PlanConfig.of(replace(config, **changes))
    spec = planner.spec
    if structure := {flag: value for flag, value in changes.items() if flag in STRUCTURE_FLAGS}:
        precision = precision_named(structure.get("precision", spec.precision.name))
        changed = replace(spec, config=replace(spec.config, **structure), precision=precision)
        planner = Planner(changed, planner.objective, planner.answering)
    return planner.plan(plan_config, workload, machine)


def changes_that_fit(planner: Planner, config: Config, workload: Workload, plan: Plan) -> list[str]:
    """Returns changes that each make the run fit. The changes that do not affect the result come first."""
    if plan.trains_within_memory:
        others = ["a lower --context_length"] if plan.answers_per_row else ["shorter evaluation prompts", "no --metric"]
        return ["a lower --max_new_tokens", *others]
    machine = plan.machine
    spec = planner.spec
    recipe = recipe_of(config)
    rows = workload.rows_per_step

    def fits(workload: Workload = workload, machine: Machine = machine, **flags: Any) -> bool:
        try:
            return replan(planner, config, workload, machine, **flags).fits
        except UserError:  # the change contradicts another flag
            return False

    def fits_on(gpus: int) -> bool:
        try:
            larger = workload.with_flags(config, gpus)
        except UserError:  # the flags fix the number of ranks
            return False
        return fits(larger, replace(machine, ranks=gpus, local_ranks=gpus))

    found = []
    explicit = {flag: getattr(Config, flag) for flag in MEMORY_FLAGS if is_non_default(config, flag)}
    if explicit and fits(**explicit):
        found.append(f"leave out {' and '.join(f'--{flag}' for flag in explicit)}")
    if config.weight_cache is False and recipe.quantizer and fits(weight_cache="auto"):
        found.append("leave out --weight_cache")
    if plan.batch_size > 1 and fits(batch_size="auto", gradient_accumulation_steps=1, rows_per_step=rows):
        change = f"--batch_size auto --rows_per_step {rows}"
        if is_non_default(config, "gradient_accumulation_steps"):
            change += " without --gradient_accumulation_steps"
        found.append(change)
    if is_non_default(config, "sharding_strategy") and fits(sharding_strategy="auto"):
        found.append("--sharding_strategy auto")
    if machine.gpu_memory and machine.has_bf16 and spec.precision.frozen.itemsize == 4 and fits(precision="bf16"):
        found.append("--precision bf16")
    if not recipe.quantizer and fits(train_type="qlora"):
        found.append("--train_type qlora")
    ranks = _halvings(config.lora_rank, 8) if recipe.adapter and not config.init_adapter else []
    with_more_ram = None
    for rank in ranks:
        lower = replan(planner, config, workload, machine, lora_rank=rank)
        if lower.fits:
            found.append(f"--lora_rank {rank}")
            break
        if lower.fits_the_gpu and not plan.fits_the_gpu and not with_more_ram:
            host = math.ceil(lower.host_bytes / GIB)
            with_more_ram = f"a lower rank and {host} GiB of RAM (--lora_rank {rank} --host_memory {host})"
    if with_more_ram:
        found.append(with_more_ram)
    cuts = _halvings(workload.longest, 128)
    found += islice((f"--context_length {cut}" for cut in cuts if fits(workload.cut_to(cut, planner.objective))), 1)
    if machine.gpu_memory:
        more = (count for count in (2, 4, MAX_GPUS) if count > machine.ranks == machine.local_ranks)
        found += islice((f"{count} GPUs (--world_size {count})" for count in more if fits_on(count)), 1)
    gpu = math.ceil(plan.gpu_bytes / GIB)
    host = math.ceil(plan.host_bytes / GIB)
    sizes = []
    if not plan.fits_the_gpu:
        sizes.append(f"GPUs of {gpu} GiB (--gpu_memory {gpu})")
    if plan.host_bytes > machine.host_memory:
        sizes.append(f"{host} GiB of RAM (--host_memory {host})")
    return [*found, f"a machine with {' and '.join(sizes)}"]


def _halvings(number: int, least: int) -> list[int]:
    return [2**power for power in reversed(range((number - 1).bit_length())) if 2**power >= least]
