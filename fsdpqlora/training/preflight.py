"""Chooses a run's kernels and memory settings, and tries them on the GPUs while the weights download."""

import gc
import re
from contextlib import ExitStack
from dataclasses import replace
from enum import IntEnum
from functools import partial

import torch

from fsdpqlora.config.flags import is_non_default
from fsdpqlora.config.sections import PlanConfig
from fsdpqlora.data.batch import worst_case_batch
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import UserError
from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.model.build import assemble, build_meta_model, parallelize_and_load
from fsdpqlora.model.cache.supply import WeightSupply
from fsdpqlora.model.images.inputs import ImageFeeder
from fsdpqlora.model.quantization.apply import check_quantizer
from fsdpqlora.model.select_kernels import kernels_for_model
from fsdpqlora.planning import report
from fsdpqlora.planning.advice import MEMORY_FLAGS, changes_that_fit
from fsdpqlora.planning.hardware.links import with_links
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.planning.memory import ALLOWANCES
from fsdpqlora.planning.plan import Plan
from fsdpqlora.planning.planner import Planner
from fsdpqlora.planning.slowdowns import idle_gpus, slow_flags
from fsdpqlora.system.logging import log
from fsdpqlora.system.resources import GIB, free_memory
from fsdpqlora.training.callbacks.base import callbacks_for
from fsdpqlora.training.setup import TrainingJob
from fsdpqlora.training.step import TrainStep

HEADROOM = 2**27  # bytes that the dry run holds back, because other batch sizes fragment memory differently


class DryRunResult(IntEnum):
    """Orders the outcomes from the best to the worst."""

    FITS = 0
    THRASHES = 1  # the allocator must free its cache repeatedly, which makes every step slow
    RUNS_OUT = 2


def preflight(job: TrainingJob, machine: Machine, supply: WeightSupply, world: World) -> tuple[Plan, Kernels, World]:
    """Returns the plan, the kernels, and a world with the mesh of the plan's sharding strategy."""
    spec = job.spec
    config = job.plan
    resumed = job.resume.record if job.resume else None
    machine = with_links(machine, resumed, world)
    planner = Planner(spec, job.objective, job.answering)
    plan = world.run_on_main(lambda: _plan_or_refuse(planner, config, job, machine))
    with world.together():
        if world.local_rank == 0:
            _check_ram_for_gpu_plan(plan, world)
        check_quantizer(spec.config, world.device)
    storage = supply.start(plan.outputs + plan.image_features, is_required=plan.policy.on_disk > 0)
    config = config if storage.caches else replace(config, weight_cache=False)  # a later plan cannot stream either
    world.run_on_main(lambda: _warn_of_slowdowns(planner, job, plan))
    kinds = world.run_on_main(lambda: planner.proxy.weight_kinds)
    kernels = kernels_for_model(config.kernels, spec, kinds, plan.policy.max_tokens, world, resumed)
    # The torch kernels need more memory, so a fallback to them needs a new plan.
    if world.device.type != "cpu" and kernels.name == "torch" != config.kernels:
        config = replace(config, kernels="torch")
        plan = world.run_on_main(lambda: _plan_or_refuse(planner, config, job, machine))
    log.info(f"Plan: {report.settings(plan)}. That should take {report.sizes(plan)}")

    world = world.with_strategy(plan.strategy)
    if machine.gpu_memory:  # a dry run is useless on a CPU, where running out of memory kills the process
        plan, world = _dry_run_until_it_fits(planner, config, job, plan, kernels, world)
    storage = supply.start(
        plan.outputs + plan.image_features, is_required=plan.policy.on_disk > 0
    )  # the plan may have changed
    return replace(plan, storage=storage), kernels, world


def _dry_run_until_it_fits(
    planner: Planner, config: PlanConfig, job: TrainingJob, plan: Plan, kernels: Kernels, world: World
) -> tuple[Plan, World]:
    margin = GIB // 2
    slow_but_working = None
    while True:
        own_result = _try_dry_run(job, plan, kernels, world.with_fake_process_group())
        result = max(world.all_gather_object(own_result))
        if result == DryRunResult.FITS:
            return plan, world
        if result == DryRunResult.THRASHES:
            slow_but_working = slow_but_working or plan
        safer = world.run_on_main(partial(_smaller_plan, planner, config, job, plan, margin))
        if not safer and slow_but_working:
            log.warning(
                f"GPU memory is so tight that steps will be slow. Continuing with {report.settings(slow_but_working)}. "
                f"To fix that, {flags_to_change(config)}."
            )
            return slow_but_working, world.with_strategy(slow_but_working.strategy)
        if not safer:
            raise UserError(
                f"The GPU ran out of memory on the largest micro-batch ({report.settings(plan)}).",
                f"Check that nothing else uses it, or {flags_to_change(config)}.",
            )
        problem = (
            "ran out of GPU memory" if result == DryRunResult.RUNS_OUT else "left too little GPU memory to be fast"
        )
        log.warning(f"The dry run {problem}. Continuing with {report.settings(safer)}.")
        plan = safer
        world = world.with_strategy(plan.strategy)
        margin *= 2


def _warn_of_slowdowns(planner: Planner, job: TrainingJob, plan: Plan) -> None:
    is_resumed = job.resume is not None
    notes = slow_flags(planner, job.flags, job.workload, plan, is_resumed), idle_gpus(plan, is_resumed)
    for note in filter(None, notes):
        log.warning(note)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognises the errors of cuBLAS, NCCL and Triton too, which allocate outside torch's allocator."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("out of memory|ALLOC_FAILED", str(error)))


def flags_to_change(config: PlanConfig) -> str:
    """Returns advice for a run that is short of GPU memory."""
    explicit = [flag for flag in MEMORY_FLAGS if is_non_default(config, flag) and getattr(config, flag) is not True]
    advice = []
    if explicit:
        advice.append(f"leave out --{' and --'.join(explicit)}")
    if config.batch_size not in ("auto", 1):
        advice.append("pass --batch_size auto")
    advice.append("lower --context_length or --lora_rank")
    return ", or ".join(advice)


def _plan_or_refuse(planner: Planner, config: PlanConfig, job: TrainingJob, machine: Machine) -> Plan:
    plan = planner.plan(config, job.workload, machine)
    if plan.fits:
        return plan
    flags = replace(job.flags, kernels=config.kernels)  # type: ignore[arg-type]
    changes = "; or ".join(changes_that_fit(planner, flags, job.workload, plan))
    raise UserError(f"This run does not fit: it needs {report.sizes(plan)}.", f"It would with: {changes}.")


def _check_ram_for_gpu_plan(plan: Plan, world: World) -> None:
    """Refuses a CPU run that was planned for a GPU, if the GPU's tensors do not fit in RAM."""
    tensors = sum(size for name, size in plan.needs.gpu.items() if name not in ALLOWANCES) * world.local_size
    if world.device.type == "cpu" and tensors > (free := free_memory()):
        raise UserError(
            f"This run is on the CPU, where the tensors that were planned for GPUs need {tensors / GIB:,.1f} GiB of "
            f"RAM, and {free / GIB:,.1f} are free.",
            "Run it on a machine with GPUs.",
        )


def _smaller_plan(planner: Planner, config: PlanConfig, job: TrainingJob, failed: Plan, margin: int) -> Plan | None:
    """Returns a different plan that needs less GPU memory than the failed plan, or None."""
    for room in range(failed.gpu_bytes - margin, -2 * margin, -margin):
        plan = planner.plan(config, job.workload, replace(failed.machine, gpu_memory=max(1, room)))
        if plan.host_bytes > failed.machine.host_memory:
            break
        if (plan.strategy, plan.policy, plan.batch_size) != (failed.strategy, failed.policy, failed.batch_size):
            return replace(plan, machine=failed.machine)
        if not plan.fits:
            break
    return None


def _try_dry_run(job: TrainingJob, plan: Plan, kernels: Kernels, world: World) -> DryRunResult:
    log.info("Dry run of the largest micro-batch")
    retries = world.allocation_retries()
    try:
        _dry_run(job, plan, kernels, world)
        result = DryRunResult.THRASHES if world.allocation_retries() > retries else DryRunResult.FITS
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        result = DryRunResult.RUNS_OUT
    for _ in range(2):  # a model's objects form cycles, and the thread of a failed pass releases the model late
        torch.get_device_module(world.device).synchronize()  # copies may still use the model's memory
        gc.collect()
    world.reset_memory_stats()
    if result != DryRunResult.FITS:  # the next plan pins other sizes. Only CUDA builds can empty this cache
        getattr(torch._C, "_host_emptyCache", lambda: None)()
    return result


def _dry_run(job: TrainingJob, plan: Plan, kernels: Kernels, world: World) -> None:
    """Runs a step of the real model in its real memory, but with no weights loaded."""
    spec = job.spec
    vocab_size = spec.pretrained.vocab_size
    held_back = min(HEADROOM, plan.gpu_bytes // 100) + plan.machine.held_back
    held_back += plan.needs.gpu.get("vision_tower", 0)
    headroom = torch.empty(held_back, dtype=torch.uint8, device=world.device)
    model = assemble(spec, build_meta_model(spec))
    model.use_kernels(kernels)
    model.image_feeder = ImageFeeder.of_blank_images(spec, world.device)
    parallelize_and_load(model, plan.policy, world, load=False)
    documents = plan.max_documents if spec.probe.supports_varlen else 1
    shares = job.workload.shares_prefixes(spec, job.objective)
    image_tokens = spec.images.most_tokens if spec.images else 0
    largest = worst_case_batch(
        plan.policy.max_tokens, job.workload.longest, vocab_size, documents, shares, image_tokens
    )
    smallest = worst_case_batch(2, 2, vocab_size)
    train_step = TrainStep(model, job.objective, job.optimizer, world)
    with ExitStack() as stack:
        for callback in callbacks_for(job):
            stack.enter_context(callback.dry_run(train_step, job.objective.dummy_step([largest])))
        # The first update creates the optimizer state, and the largest micro-batch must fit alongside it.
        for batches in ([smallest], [smallest, largest] if plan.micro_steps > 1 or plan.answers_per_row else [largest]):
            train_step.zero_grad()
            train_step.accumulate_gradients(0, job.objective.dummy_step(batches))
            train_step.update(lr=0, gradient_factor=1)
    log.debug(f"The dry run's peak was {world.peak_memory_gib():.2f} GiB, with {len(headroom) / GIB:.2f} held back")
