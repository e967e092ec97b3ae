"""Chooses how many layers to recompute, offload and stream from the disk, for one size of micro-batch."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fsdpqlora.config.sections import PlanConfig
from fsdpqlora.errors import UserError
from fsdpqlora.model.parallel.memory_policy import MemoryPolicy
from fsdpqlora.planning.memory import MemoryModel
from fsdpqlora.planning.plan import Plan

Planned = Callable[[MemoryPolicy], Plan]


def fastest_policy(least: MemoryPolicy, config: PlanConfig, memory: MemoryModel, planned: Planned) -> MemoryPolicy:
    """Streams as few layers from the disk as it can. With `disk_layers` at `auto`, that is one at least."""
    if config.disk_layers == "auto":
        most = min(len(memory.streamable), len(memory.movable) - (config.offload_layers or 0))
        counts = range(1, most + 1) or range(1)
    else:
        _check_disk_layers(config.disk_layers, memory)
        counts = range(config.disk_layers, config.disk_layers + 1)

    def streaming(count: int) -> MemoryPolicy:
        return _without_the_disk(replace(least, on_disk=count), config, memory, planned)

    if len(counts) == 1 or not planned(streaming(counts[-1])).fits:
        return streaming(counts[-1])
    return streaming(counts[bisect_left(counts, True, key=lambda count: planned(streaming(count)).fits)])


def _check_disk_layers(count: int, memory: MemoryModel) -> None:
    if count > len(memory.streamable):
        raise UserError(f"--disk_layers is {count}, but this model has {len(memory.streamable)} that can be streamed.")


def _without_the_disk(least: MemoryPolicy, config: PlanConfig, memory: MemoryModel, planned: Planned) -> MemoryPolicy:
    """Recomputes every layer before it offloads any. Activations go first, because most batches have few."""

    def is_enough(policy: MemoryPolicy) -> bool:
        plan = planned(policy)
        return plan.fits_the_gpu if memory.machine.gpu_memory else plan.fits  # offloading more would only take more RAM

    layers = len(memory.layers)
    movable = len(memory.movable) - least.on_disk
    recompute = config.use_gradient_checkpointing
    activations = config.use_activation_cpu_offload
    offload = config.offload_layers
    if offload is None and config.use_cpu_offload != "auto":
        offload = movable if config.use_cpu_offload else 0
    if (offload or 0) > movable:
        beside = " beside --disk_layers" if least.on_disk else ""
        raise UserError(f"--offload_layers is {offload}, but this model has {movable} that can be offloaded{beside}.")
    # With activations offloaded explicitly, a layer that is not recomputed would send all that it keeps to the host.
    if recompute == "auto" and activations is True:
        recompute = True
    policy = replace(
        least,
        recomputed=layers if recompute is True else 0,
        offloaded=config.min_offloaded if offload is None else offload,
        activations_offloaded=layers if activations is True else 0,
    )
    limits = {}  # of the settings that are left to the plan, in the order in which it raises them
    if recompute == "auto":
        limits["recomputed"] = layers
    if activations == "auto" and memory.machine.gpu_memory:
        limits["activations_offloaded"] = layers - 2 if layers > 2 else layers  # the last two would save nothing
    if offload is None and memory.machine.gpu_memory:
        limits["offloaded"] = movable
    for setting, limit in limits.items():
        if limit and not is_enough(policy):
            changes: list[dict[str, Any]] = [{setting: count} for count in range(1, limit + 1)]
            candidates = [replace(policy, **change) for change in changes]
            policy = candidates[min(bisect_left(candidates, True, key=is_enough), limit - 1)]
    return policy
