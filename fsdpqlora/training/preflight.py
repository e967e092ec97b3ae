"""Settles a run's kernels and memory settings, and proves them on its GPUs, before any weight is fetched."""

import gc
import re
from dataclasses import replace

import torch

from .config import Config, is_given
from .console import log
from .data.loader import filler_batch
from .errors import UserError
from .kernels.dispatch import Kernels
from .limits import free_memory
from .loop import Trainer
from .model.build import assemble, outline, place
from .model.kernel_choice import choose_kernels
from .model.quantize import check_quantizer
from .planning import report
from .planning.advice import BY_HAND, changes_that_fit
from .planning.machine import GIB, Machine
from .planning.memory import ALLOWANCES
from .planning.planner import Plan, Planner
from .prepare import Job
from .world import World

HEADROOM = 2**27  # held back in a trial, since batches of other sizes leave other gaps


def fit(job: Job, machine: Machine, world: World) -> tuple[Plan, Kernels]:
    blueprint, config, planner = job.blueprint, job.blueprint.config, Planner(job.blueprint)
    plan = world.from_main(lambda: _plan_or_refuse(planner, config, job, machine))
    with world.together():
        if world.local_rank == 0:
            blueprint.pretrained.files.check_room()
            _check_a_cpu_can_stand_in(plan, world)
        check_quantizer(config, world.device)
    kinds, tokens = world.from_main(lambda: planner.sample.weight_kinds), plan.placement.most_tokens
    width, dtype = blueprint.pretrained.width, blueprint.precision.compute
    kernels = choose_kernels(config.kernels, kinds, width, tokens, dtype, world, _matmuls_to_keep(job, world))
    if world.device.type != "cpu" and kernels.name == "torch" != config.kernels:  # they take more memory
        config = replace(config, kernels="torch")
        plan = world.from_main(lambda: _plan_or_refuse(planner, config, job, machine))
    log.info(f"Plan: {report.settings(plan)}. That should take {report.sizes(plan)}")

    # A CPU that runs out of memory is killed, so there is nothing to learn from trying.
    muted, margin = world.muted() if machine.gpu else None, GIB // 2
    while muted and not all(world.gather(_survives(job, plan, kernels, muted))):
        plan = world.from_main(lambda: _safer(planner, config, job, plan, margin))  # noqa: B023
        log.warning(f"That ran out of GPU memory. Going on with {report.settings(plan)}.")
        margin *= 2
    return plan, kernels


def _matmuls_to_keep(job: Job, world: World) -> dict[str, str] | None:
    """Timing them again could choose others, which round differently."""
    record = job.earlier.record if job.earlier else {}
    is_same_machine = set(world.gather(world.device_name())) == {record.get("device_name")}
    was_timed = world.device.type == "cpu" or record.get("kernels") == "triton"
    return (
        record.get("matmuls")
        if is_same_machine and was_timed and record["precision"] == job.blueprint.precision.name
        else None
    )


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS, NCCL and Triton allocate outside torch's allocator, and say so in their own words."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("out of memory|ALLOC_FAILED", str(error)))


def flags_to_change(config: Config) -> str:
    by_hand = [f"--{flag}" for flag in BY_HAND if is_given(config, flag) and getattr(config, flag) is not True]
    ways = [f"leave out {' and '.join(by_hand)}"] * bool(by_hand)
    ways += ["give --batch_size auto"] * (config.batch_size not in ("auto", 1))
    return ", or ".join([*ways, "lower --context_length or --lora_rank"])


def _plan_or_refuse(planner: Planner, config: Config, job: Job, machine: Machine) -> Plan:
    if (plan := planner.plan(config, job.workload, machine)).fits:
        return plan
    changes = "; or ".join(changes_that_fit(planner, config, job.workload, plan))
    raise UserError(f"This run does not fit: it needs {report.sizes(plan)}. It would with: {changes}.")


def _check_a_cpu_can_stand_in(plan: Plan, world: World) -> None:
    """A CPU run that tries a GPU's settings holds that GPU's tensors in RAM."""
    tensors = sum(size for name, size in plan.needs.gpu.items() if name not in ALLOWANCES) * world.local_size
    if world.device.type == "cpu" and tensors > (free := free_memory()):
        raise UserError(
            f"This run is on the CPU, where the tensors that were planned for GPUs need {tensors / GIB:,.1f} GiB of "
            f"RAM, and {free / GIB:,.1f} are free. Run it on a machine with GPUs."
        )


def _safer(planner: Planner, config: Config, job: Job, failed: Plan, margin: int) -> Plan:
    """Plans for less than the plan that failed, by enough to change something."""
    for room in range(failed.gpu - margin, -2 * margin, -margin):
        plan = planner.plan(config, job.workload, replace(failed.machine, gpu=max(1, room)))
        if plan.host > failed.machine.host:
            break
        if (plan.placement, plan.batch_size) != (failed.placement, failed.batch_size):
            return replace(plan, machine=failed.machine)
        if not plan.fits:
            break
    raise UserError(
        f"The GPU ran out of memory on the largest micro-batch ({report.settings(failed)}). "
        f"Check that nothing else uses it, or {flags_to_change(config)}."
    )


def _survives(job: Job, plan: Plan, kernels: Kernels, world: World) -> bool:
    log.info("Trying the largest micro-batch")
    try:
        _rehearse(job, plan, kernels, world)
        survived = True
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        survived = False
    for _ in range(2):  # a model refers to itself in many ways, and a failed pass's thread lets go of it late
        torch.get_device_module(world.device).synchronize()  # copies may still be using its memory
        gc.collect()
    world.forget_memory_use()
    if not survived:  # the next plan pins buffers of other sizes. Only CUDA's builds of torch have this
        getattr(torch._C, "_host_emptyCache", lambda: None)()
    return survived


def _rehearse(job: Job, plan: Plan, kernels: Kernels, world: World) -> None:
    """A step of the real model in its real memory, but with no weights loaded."""
    blueprint, vocabulary = job.blueprint, job.blueprint.pretrained.vocabulary
    headroom = torch.empty(min(HEADROOM, plan.gpu // 100), dtype=torch.uint8, device=world.device)
    model = assemble(blueprint, outline(blueprint))
    model.use(kernels)
    place(model, blueprint, plan.placement, world, filled=False)
    largest = filler_batch(plan.placement.most_tokens, job.workload.longest, vocabulary)
    trainer = Trainer(model, blueprint.config, 1, blueprint.precision, world)
    trainer.rehearse(filler_batch(2, 2, vocabulary), largest, accumulates=plan.micro_steps > 1)
    log.debug(f"The trial's peak was {world.peak_memory_gib():.2f} GiB, with {len(headroom) / GIB:.2f} held back")
