"""Chooses the fastest settings that fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

from ..config import Config
from ..errors import UserError
from ..kernels.dispatch import TORCH_KERNELS
from ..model.build import Blueprint
from ..model.placement import Placement
from .cards import CPU, UNKNOWN_GPU
from .machine import Machine
from .memory import MemoryModel, Needs
from .sample import Sample
from .speed import micro_step_seconds
from .stand_ins import gpu_kernels
from .trace import Trace, Tracer
from .workload import Workload, batch_sizes


@dataclass(frozen=True)
class Plan:
    machine: Machine
    layers: int
    placement: Placement
    rows_per_step: int
    batch_size: int
    micro_steps: int
    needs: Needs
    disk: int
    step_seconds: float = 0  # a projection

    @property
    def gpu(self) -> int:
        return sum(self.needs.gpu.values())

    @property
    def host(self) -> int:
        return sum(self.needs.host.values())

    @property
    def fits_the_gpu(self) -> bool:
        return self.gpu <= (self.machine.gpu or 0)

    @property
    def fits(self) -> bool:
        return self.fits_the_gpu and self.host <= self.machine.host


class Planner:
    """For one model. Flags that do not change its structure may differ from plan to plan."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self._traced = blueprint, cache(self._trace)

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.blueprint)

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self.sample)

    def plan(self, config: Config, workload: Workload, machine: Machine) -> Plan:
        """If nothing fits, the settings that come closest."""
        memory = MemoryModel(self.sample, config, machine)
        sizes = batch_sizes(config, workload.rows_in_a_full_step, machine.ranks) if self.blueprint.layout.flat else [1]
        plans = [self._plan_split(config, workload, machine, memory, size) for size in sizes]
        if config.use_activation_cpu_offload == "auto":  # pinned, activations can take more RAM than weights would
            weights_only = replace(config, use_activation_cpu_offload=False)
            for index, plan in enumerate(plans):
                if not plan.fits and plan.placement.activations_offloaded:
                    other = self._plan_split(weights_only, workload, machine, memory, plan.batch_size)
                    plans[index] = other if other.fits_the_gpu and other.host < plan.host else plan
        return min((plan for plan in plans if plan.fits), key=lambda plan: plan.step_seconds, default=plans[-1])

    def _plan_split(
        self, config: Config, workload: Workload, machine: Machine, memory: MemoryModel, batch_size: int
    ) -> Plan:
        tokens, layers = workload.most_tokens(batch_size, machine.ranks), len(memory.layers)
        micro_steps = -(-workload.rows_in_a_full_step // (batch_size * machine.ranks))
        trace = self._traced(tokens, workload.longest, machine.gpu is not None, config.kernels != "torch")
        split, disk = (workload.rows_per_step, batch_size, micro_steps), self._disk(config, memory)
        for placement in _from_fastest_to_smallest(config, layers, len(memory.movable), tokens, bool(machine.gpu)):
            plan = Plan(machine, layers, placement, *split, memory.needs(trace, placement, micro_steps > 1), disk)
            if plan.fits or (machine.gpu and plan.fits_the_gpu):  # offloading more would only take more RAM
                break
        usual = workload.mean_length * workload.rows_in_a_full_step / micro_steps / machine.ranks
        card = machine.card or (UNKNOWN_GPU if machine.gpu else CPU)
        seconds = micro_step_seconds(self.sample, memory, trace, usual, placement, config, card)
        return replace(plan, step_seconds=micro_steps * seconds)

    def _trace(self, tokens: int, longest: int, on_gpu: bool, triton: bool) -> Trace:
        return self._tracer.trace(tokens, longest, gpu_kernels(triton) if on_gpu else TORCH_KERNELS)

    def _disk(self, config: Config, memory: MemoryModel) -> int:
        """The model's files, the result, and the checkpoints at the moment that a new one is whole."""
        sample, pretrained = self.sample, self.blueprint.pretrained
        itemsize = getattr(getattr(pretrained.architecture, "dtype", None), "itemsize", 2)
        packed = sum(sample.layers[kind].quantized_values for kind in sample.kinds) if pretrained.packing else 0
        files = 0 if config.random_weights else (sample.values - packed) * itemsize + packed * 9 // 16
        checkpoints = (config.keep_checkpoints + 1) * (1 if config.optimizer == "sgd" else 3)
        return files + memory.trainable_bytes * (checkpoints + config.save_model * (3 if config.eval_steps else 1))


def _from_fastest_to_smallest(
    config: Config, layers: int, movable: int, tokens: int, has_gpu: bool
) -> Iterator[Placement]:
    """Every layer is recomputed before any is offloaded. Activations go before weights, as most batches have fewer."""
    recompute, activations = config.use_gradient_checkpointing, config.use_activation_cpu_offload
    offload = config.offload_layers
    if offload is None and config.use_cpu_offload != "auto":
        offload = movable * config.use_cpu_offload
    if (offload or 0) > movable:
        raise UserError(f"--offload_layers is {offload}, but this model has {movable} that can be offloaded.")
    # With activations offloaded by hand, a layer that is not recomputed would send all that it keeps to the host.
    recompute = True if recompute == "auto" and activations is True else recompute
    yield (placement := Placement(layers * (recompute is True), offload or 0, layers * (activations is True), tokens))
    dials = {
        "recomputed": layers * (recompute == "auto"),
        "activations_offloaded": layers * (activations == "auto" and has_gpu),
        "offloaded": movable * (offload is None and has_gpu),
    }
    for dial, most in dials.items():
        for count in range(1, most + 1):
            yield (placement := replace(placement, **{dial: count}))
