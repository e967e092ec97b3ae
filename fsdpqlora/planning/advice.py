"""The nearest changes that would make a run fit, or make it faster. Each is planned before it is named."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..config import Config, count_rows_per_step, is_given, recipe_of
from ..devices import precision_named
from ..errors import UserError
from .machine import GIB, Machine
from .planner import Plan, Planner
from .workload import MOST_GPUS, Workload

BY_HAND = ("use_gradient_checkpointing", "use_cpu_offload", "use_activation_cpu_offload", "offload_layers")


def changes_that_fit(planner: Planner, config: Config, workload: Workload, plan: Plan) -> list[str]:
    """Those that keep the result come first."""
    machine, blueprint, recipe, rows = plan.machine, planner.blueprint, recipe_of(config), workload.rows_per_step

    def fits(workload: Workload = workload, machine: Machine = machine, **flags: Any) -> bool:
        changed, using = replace(config, **flags), planner
        if flags.keys() & {"lora_rank", "train_type", "precision"}:
            precision = precision_named(flags.get("precision", blueprint.precision.name))
            using = Planner(replace(blueprint, config=changed, precision=precision))
        return using.plan(changed, workload, machine).fits

    def fits_on(gpus: int) -> bool:
        try:
            larger = replace(workload, rows_per_step=count_rows_per_step(config, gpus))
        except UserError:  # the flags fix the number of ranks
            return False
        return fits(larger, replace(machine, ranks=gpus, local_ranks=gpus))

    def first(options: Iterator[str]) -> list[str]:
        return [option] if (option := next(options, None)) else []

    found = []
    by_hand = {flag: getattr(Config, flag) for flag in BY_HAND if is_given(config, flag)}
    if by_hand and fits(**by_hand):
        found.append(f"leave out {' and '.join(f'--{flag}' for flag in by_hand)}")
    if plan.batch_size > 1 and fits(batch_size="auto", gradient_accumulation_steps=1, rows_per_step=rows):
        accumulation = " without --gradient_accumulation_steps" * is_given(config, "gradient_accumulation_steps")
        found.append(f"--batch_size auto --rows_per_step {rows}{accumulation}")
    if is_given(config, "sharding_strategy") and fits(sharding_strategy="full_shard"):
        found.append("--sharding_strategy full_shard")
    if machine.gpu and blueprint.precision.frozen.itemsize == 4 and fits(precision="bf16"):
        found.append("--precision bf16")
    if not recipe.quantizer and fits(train_type="qlora"):
        found.append("--train_type qlora")
    ranks = _halvings(config.lora_rank, 8) if recipe.adapter and not config.init_adapter else []
    found += first(f"--lora_rank {rank}" for rank in ranks if fits(lora_rank=rank))
    found += first(f"--context_length {cut}" for cut in _halvings(workload.longest, 128) if fits(workload.cut_to(cut)))
    if machine.gpu:
        more = (count for count in (2, 4, MOST_GPUS) if count > machine.ranks == machine.local_ranks)
        found += first(f"{count} GPUs (--world_size {count})" for count in more if fits_on(count))
    gpu, host = math.ceil(plan.gpu / GIB), math.ceil(plan.host / GIB)
    sizes = [f"GPUs of {gpu} GiB (--gpu_memory {gpu})"] * (not plan.fits_the_gpu)
    sizes += [f"{host} GiB of RAM (--host_memory {host})"] * (plan.host > machine.host)
    return [*found, f"a machine with {' and '.join(sizes)}"]


def faster_strategy(planner: Planner, config: Config, workload: Workload, plan: Plan) -> str | None:
    if not plan.machine.gpu or plan.machine.ranks == 1 or config.sharding_strategy == "ddp":
        return None
    whole = planner.plan(replace(config, sharding_strategy="ddp"), workload, plan.machine)
    if not whole.fits or whole.placement.offloaded or whole.placement.activations_offloaded:
        return None
    verdict = "be faster" if whole.step_seconds <= plan.step_seconds else "work too, but recompute more"
    return f"The model fits each GPU whole, so --sharding_strategy ddp would {verdict}."


def _halvings(number: int, least: int) -> list[int]:
    return [2**power for power in reversed(range((number - 1).bit_length())) if 2**power >= least]
