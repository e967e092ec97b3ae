"""Chooses the fastest settings that fit."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from fsdpqlora.config.flags import Strategy
from fsdpqlora.config.sections import PlanConfig
from fsdpqlora.errors import UserError
from fsdpqlora.model.parallel.memory_policy import MemoryPolicy
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.objectives.base import Objective
from fsdpqlora.planning.machine import Machine
from fsdpqlora.planning.memory import MemoryModel, MemoryUse
from fsdpqlora.planning.proxy_model import ProxyModel
from fsdpqlora.planning.speed import micro_step_seconds
from fsdpqlora.planning.trace import Trace, TraceInputs, Tracer
from fsdpqlora.planning.workload import Workload, batch_sizes
from fsdpqlora.weights.quant_methods import bytes_per_value

MIN_STRATEGY_SPEEDUP = 1.1  # another strategy must beat full_shard, which takes the least memory, by this factor
MIN_SPEEDUP = 1.03  # a speed-up below this factor is not worth the memory of larger micro-batches
SLICE_COUNTS = (2, 4, 8, 16, 32)
MIN_SLICE_TOKENS = 512  # fewer would not keep the tensor cores busy


@dataclass(frozen=True)
class Plan:
    machine: Machine
    layers: int
    strategy: Strategy
    policy: MemoryPolicy
    rows_per_step: int
    batch_size: int
    micro_steps: int
    max_documents: int  # of a micro-batch
    needs: MemoryUse
    disk: int  # of the run, with the model's files
    merged: int  # the bytes of the model that `merge` writes
    step_tokens: float  # on average
    step_seconds: float = 0  # a projection

    @property
    def tokens_per_second(self) -> float:
        return self.step_tokens / self.step_seconds

    @property
    def gpu_bytes(self) -> int:
        return sum(self.needs.gpu.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.needs.host.values())

    @property
    def disk_with_merge(self) -> int:
        return self.disk + self.merged

    @property
    def disk_with_gguf(self) -> int:
        """Returns the peak of `merge --gguf`, where the merged model lies beside its equally large conversion."""
        return self.disk + 2 * self.merged

    @property
    def fits_the_gpu(self) -> bool:
        return self.gpu_bytes <= (self.machine.gpu_memory or 0)

    @property
    def fits(self) -> bool:
        return self.fits_the_gpu and self.host_bytes <= self.machine.host_memory

    @property
    def shortfall(self) -> float:
        """Returns the bytes that each rank lacks, on its GPU and in RAM together."""
        machine = self.machine
        in_ram = max(0, self.host_bytes - machine.host_memory) / machine.local_ranks
        return in_ram + max(0, self.gpu_bytes - (machine.gpu_memory or 0))

    @property
    def working_bytes(self) -> int:
        """Returns a rank's working memory, which is an upper bound on what slicing can save."""
        return self.needs.gpu["working"] if self.needs.gpu else self.needs.host["working"] // self.machine.local_ranks


class Planner:
    """Plans for one model. It caches the model's traces between plans."""

    def __init__(self, spec: ModelSpec, objective: Objective) -> None:
        self.spec = spec
        self.objective = objective
        self._traced = cache(self._trace)

    @cached_property
    def proxy(self) -> ProxyModel:
        return ProxyModel(self.spec)

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self.proxy, self.objective)

    def _trace(self, inputs: TraceInputs) -> Trace:
        return self._tracer.trace(inputs)

    def plan(self, config: PlanConfig, workload: Workload, machine: Machine) -> Plan:
        """Returns the fastest settings that fit or, if nothing fits, the settings that come closest."""
        if config.slice_tokens and not self.proxy.model.sliced_mlps:
            raise UserError(
                "--slice_tokens needs experts or an MLP like Llama's, and this model has neither.", "Leave it out."
            )
        strategies = _strategies(machine) if config.sharding_strategy == "auto" else [config.sharding_strategy]
        plans = [self._plan_splits(replace(config, sharding_strategy=each), workload, machine) for each in strategies]
        if not (fitting := [plan for splits in plans for plan in splits if plan.fits]):
            return plans[0][-1]
        limit = MIN_STRATEGY_SPEEDUP * _fastest(fitting).step_seconds
        close = [plan for plan in fitting if plan.step_seconds < limit]
        best = _fastest([plan for plan in close if plan.strategy == strategies[0]] or close)
        alike = (plan for plan in close if plan.strategy == best.strategy)
        as_fast = (plan for plan in alike if plan.step_seconds <= MIN_SPEEDUP * best.step_seconds)
        return min(as_fast, key=lambda plan: plan.batch_size)

    def _plan_splits(self, config: PlanConfig, workload: Workload, machine: Machine) -> list[Plan]:
        """Plans one sharding strategy, from the largest micro-batches down."""
        memory = MemoryModel(self.proxy, config, machine)
        supports_varlen = self.spec.probe.supports_varlen
        plans: list[Plan] = []
        for size in batch_sizes(config, workload.rows_in_a_full_step, machine.ranks) if supports_varlen else [1]:
            plan = self._plan_split(config, workload, memory, size)
            plans.append(plan)
            keeps_everything = plan.fits and plan.policy == MemoryPolicy(max_tokens=plan.policy.max_tokens)
            if (
                keeps_everything
                and plan.step_seconds > MIN_SPEEDUP * _fastest([p for p in plans if p.fits]).step_seconds
            ):
                break  # smaller micro-batches cannot be faster
        return plans

    def _plan_split(self, config: PlanConfig, workload: Workload, memory: MemoryModel, batch_size: int) -> Plan:
        """Plans one batch size. Each slice dequantizes the MLP again, so the plan uses the fewest slices that fit."""

        def in_slices(slice_tokens: int) -> Plan:
            return self._plan_offload(replace(config, slice_tokens=slice_tokens), workload, memory, batch_size)

        plan = in_slices(config.slice_tokens or 0)
        is_automatic = config.slice_tokens is None and config.use_gradient_checkpointing is not False
        if not is_automatic or not self.proxy.model.sliced_mlps:
            return plan
        for count in SLICE_COUNTS:
            slice_tokens = math.ceil(plan.policy.max_tokens / count)
            if plan.fits or slice_tokens < MIN_SLICE_TOKENS or plan.shortfall > plan.working_bytes:
                break
            plan = in_slices(slice_tokens)
        return plan

    def _plan_offload(self, config: PlanConfig, workload: Workload, memory: MemoryModel, batch_size: int) -> Plan:
        """Plans what goes to the host."""
        planned = partial(self._plan_policy, workload=workload, memory=memory, batch_size=batch_size)
        plan = planned(config)
        if not plan.fits and plan.policy.activations_offloaded and config.use_activation_cpu_offload == "auto":
            # Pinned activations can take more RAM than weights would.
            weights_only = replace(config, use_activation_cpu_offload=False)
            other = planned(weights_only)
            if other.fits_the_gpu and other.host_bytes < plan.host_bytes:
                config = weights_only
                plan = other
        is_automatic = config.use_cpu_offload == "auto" and config.offload_layers is None
        if is_automatic and plan.policy.offloaded and self.proxy.movable_embedding_bytes:
            other = planned(config, embedding_on_host=True)
            spares_a_layer = other.policy.offloaded < plan.policy.offloaded and other.step_seconds <= plan.step_seconds
            if other.fits and (spares_a_layer or not plan.fits):
                return other
        return plan

    def _plan_policy(
        self,
        config: PlanConfig,
        workload: Workload,
        memory: MemoryModel,
        batch_size: int,
        embedding_on_host: bool = False,
    ) -> Plan:
        machine = memory.machine
        rows = workload.rows_in_a_full_step
        tokens = workload.max_tokens(batch_size, machine.ranks)
        documents = workload.max_documents(tokens)
        micro_steps = math.ceil(rows / (batch_size * machine.ranks))
        on_gpu = machine.gpu_memory is not None
        shares = self.spec.probe.shares_prefixes and workload.shared > 0
        mean_length = workload.mean_length * (1 - workload.shared if shares else 1)
        # Without variable-length attention, the trace treats all the tokens as one sequence.
        longest = min(tokens, workload.longest) if self.spec.probe.supports_varlen else tokens
        triton = config.kernels != "torch"
        slices = config.slice_tokens or 0
        trace = self._traced(TraceInputs(tokens, longest, documents, slices, shares, on_gpu, triton, machine.has_bf16))
        disk = self._disk(config, memory)

        def plan_for(policy: MemoryPolicy) -> Plan:
            return Plan(
                machine=machine,
                layers=len(memory.layers),
                strategy=config.sharding_strategy,
                policy=policy,
                rows_per_step=workload.rows_per_step,
                batch_size=batch_size,
                micro_steps=micro_steps,
                max_documents=documents,
                needs=memory.needs(trace, policy, micro_steps > 1),
                disk=disk,
                merged=self.proxy.values * self.spec.precision.compute.itemsize,
                step_tokens=mean_length * rows,
            )

        def is_enough(policy: MemoryPolicy) -> bool:
            plan = plan_for(policy)
            return plan.fits_the_gpu if machine.gpu_memory else plan.fits  # offloading more would only take more RAM

        least = MemoryPolicy(max_tokens=tokens, slice_tokens=slices, embedding_on_host=embedding_on_host)
        policy = _fastest_policy(least, config, memory, is_enough)
        # With fewer rows than ranks, the ranks without a row wait.
        usual = mean_length * max(1, rows / micro_steps / machine.ranks)
        seconds = micro_step_seconds(memory, trace, usual, policy, workload.extra_forward_passes)
        return replace(plan_for(policy), step_seconds=micro_steps * seconds)

    def _disk(self, config: PlanConfig, memory: MemoryModel) -> int:
        """Adds up the model's files, the result, and the checkpoints at the moment that a new checkpoint completes."""
        proxy = self.proxy
        pretrained = self.spec.pretrained
        itemsize = getattr(getattr(pretrained.hf_config, "dtype", None), "itemsize", 2)
        files = 0 if self.spec.config.random_weights else proxy.values * itemsize
        if files and pretrained.quantization:
            layers = [proxy.layers[kind] for kind in proxy.kinds]
            is_mxfp4 = pretrained.has_mxfp4_experts
            packed = sum(layer.expert_values if is_mxfp4 else layer.quantized_values for layer in layers)
            files -= int(packed * (itemsize - bytes_per_value(pretrained.quantization)))
        checkpoints = (config.keep_checkpoints + 1) * (1 + config.optimizer.state_copies)
        results = 0
        if config.save_model:
            results = 3 if config.keeps_best else 1  # the last, the best, and its replacement
        return files + memory.trainable_bytes * (checkpoints + results)


def _fastest(plans: list[Plan]) -> Plan:
    return min(plans, key=lambda plan: plan.step_seconds)


def _strategies(machine: Machine) -> list[Strategy]:
    """Returns the strategies that `auto` chooses among. The first strategy wins unless another is clearly faster."""
    strategies: list[Strategy] = ["full_shard"]
    if machine.ranks > 1:
        strategies += ["ddp", "shard_grad_op"]
    if 1 < machine.local_ranks < machine.ranks and machine.is_even:
        strategies += ["hybrid_full_shard", "hybrid_shard_grad_op"]
    return strategies


def _fastest_policy(
    least: MemoryPolicy, config: PlanConfig, memory: MemoryModel, is_enough: Callable[[MemoryPolicy], bool]
) -> MemoryPolicy:
    """Recomputes every layer before it offloads any. Activations go first, because most batches have few."""
    layers = len(memory.layers)
    movable = len(memory.movable)
    recompute = config.use_gradient_checkpointing
    activations = config.use_activation_cpu_offload
    offload = config.offload_layers
    if offload is None and config.use_cpu_offload != "auto":
        offload = movable if config.use_cpu_offload else 0
    if (offload or 0) > movable:
        raise UserError(f"--offload_layers is {offload}, but this model has {movable} that can be offloaded.")
    # With activations offloaded explicitly, a layer that is not recomputed would send all that it keeps to the host.
    if recompute == "auto" and activations is True:
        recompute = True
    policy = replace(
        least,
        recomputed=layers if recompute is True else 0,
        offloaded=offload or 0,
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
