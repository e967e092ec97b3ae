"""Chooses the fastest settings that fit."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple

from fsdpqlora.config.flags import Strategy, recipe_of
from fsdpqlora.config.sections import PlanConfig
from fsdpqlora.distributed.world import count_shards
from fsdpqlora.errors import UserError, counted
from fsdpqlora.model.cache.describe import ModelSizes, base_on_meta
from fsdpqlora.model.parallel.memory_policy import MemoryPolicy
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.objectives.base import Objective
from fsdpqlora.planning.between_steps import Answering, BetweenSteps
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.planning.images import TowerSizes
from fsdpqlora.planning.memory import MemoryModel
from fsdpqlora.planning.plan import Plan
from fsdpqlora.planning.policy import fastest_policy
from fsdpqlora.planning.rollouts import RolloutWorkload
from fsdpqlora.planning.speed import micro_step_seconds
from fsdpqlora.planning.tracing.proxy_model import ProxyModel
from fsdpqlora.planning.tracing.trace import Trace, TraceInputs, Tracer
from fsdpqlora.planning.workload import Workload
from fsdpqlora.weights.cache.storage import Storage

MIN_STRATEGY_SPEEDUP = 1.1  # another strategy must beat full_shard, which takes the least memory, by this factor
MIN_SPEEDUP = 1.03  # a speed-up below this factor is not worth the memory of larger micro-batches
SLICE_COUNTS = (2, 4, 8, 16, 32)
MIN_SLICE_TOKENS = 512  # fewer would not keep the tensor cores busy


class Layout(NamedTuple):
    strategy: Strategy
    expert_shards: int  # 1 unless the experts stay in place
    prefetches: bool = True


class Planner:
    """Plans for one model. It caches the model's traces between plans."""

    def __init__(self, spec: ModelSpec, objective: Objective, answering: Answering | None = None) -> None:
        self.spec = spec
        self.answering = answering
        self.objective = objective
        self._proxies = cache(partial(ProxyModel, spec))
        self._tracers = cache(lambda expert_shards: Tracer(self._proxies(expert_shards), objective))
        self._tower = TowerSizes(spec)
        self._traced = cache(self._trace)

    @property
    def proxy(self) -> ProxyModel:
        return self._proxies(1)

    @cached_property
    def _sizes(self) -> ModelSizes:
        return ModelSizes.of(self.spec, base_on_meta(self.spec))

    def _trace(self, inputs: TraceInputs) -> Trace:
        return self._tracers(inputs.expert_shards).trace(inputs)

    @cached_property
    def _between_steps(self) -> BetweenSteps | None:
        return self.answering and BetweenSteps(self.spec, self.answering, self.proxy)

    def plan(self, config: PlanConfig, workload: Workload, machine: Machine) -> Plan:
        """Returns the fastest settings that fit or, if nothing fits, the settings that come closest."""
        plan_steps = partial(self._plan_steps, workload=workload, machine=machine)
        plan = plan_steps(config)
        if not (between := self._between_steps):
            return plan
        if not isinstance(workload, RolloutWorkload):
            return between.make_room(plan, config, plan_steps)
        # Sampling takes most of a step, so the strategy that trains fastest may not be the fastest in all.
        plans = [plan]
        others = _strategies(machine)[:2] if config.sharding_strategy == "auto" else []
        for strategy in (each for each in others if each != plan.strategy):
            with suppress(UserError):  # another flag rules the strategy out
                plans.append(plan_steps(replace(config, sharding_strategy=strategy)))
        plans = [between.with_rollouts(each, config, plan_steps, workload) for each in plans]
        fitting = [each for each in plans if each.fits]
        return _best(fitting, plans[0]) if fitting else plans[0]

    def _plan_steps(self, config: PlanConfig, workload: Workload, machine: Machine) -> Plan:
        """The disk is the last resort, because its speed is the least certain of the assumptions."""
        if config.slice_tokens and not self.proxy.model.sliceable:
            raise UserError(
                "--slice_tokens needs experts or an MLP like Llama's, and this model has neither.", "Leave it out."
            )
        layouts = self._layouts(config, machine)
        streaming = [layout for layout in layouts if self._can_stream(layout, config, machine)]
        if config.disk_layers not in ("auto", 0) and not streaming:
            raise UserError(
                "--disk_layers streams only what FSDP does not gather: experts in place, or any layer under ddp.",
                "Leave out --sharding_strategy and --expert_parallel.",
            )
        resorts = [(replace(config, disk_layers=0), layouts)] if config.disk_layers in ("auto", 0) else []
        if config.disk_layers:
            resorts += [(config, streaming), (config, [each._replace(prefetches=False) for each in streaming])]
        plans: list[list[Plan]] = []
        for settings, choices in resorts:
            plans += [self._plan_splits(settings, layout, workload, machine) for layout in choices]
            if fitting := [plan for splits in plans for plan in splits if plan.fits]:
                return _best(fitting, plans[0][0])
            smallest = (splits[-1] for splits in plans if splits[-1].strategy == plans[0][0].strategy)
            closest = min(smallest, key=lambda plan: plan.shortfall)
            if not settings.disk_layers and closest.host_bytes <= machine.host_memory:
                break  # the disk only makes up for a lack of RAM
        return closest

    def _layouts(self, config: PlanConfig, machine: Machine) -> list[Layout]:
        """Returns the layouts that the flags allow. The first wins unless another is clearly faster."""
        counts = {experts.layout.num_experts for experts in self.proxy.model.experts if experts.is_frozen}
        if config.expert_parallel is True and not counts:
            raise UserError("--expert_parallel needs an MoE model with frozen experts.", "Leave it out.")
        strategies = _strategies(machine) if config.sharding_strategy == "auto" else [config.sharding_strategy]
        layouts = []
        for strategy in strategies:
            shards = count_shards(strategy, machine.ranks, machine.local_ranks)
            if config.expert_parallel is not True or machine.ranks == 1:
                layouts.append(Layout(strategy, 1))
            if config.expert_parallel and shards > 1 and counts and not any(count % shards for count in counts):
                layouts.append(Layout(strategy, shards))
        if not layouts:
            raise UserError(
                f"--expert_parallel cannot split {min(counts)} experts evenly over {counted(shards, 'rank')}.",
                "Leave it out, or pass a --world_size that divides them.",
            )
        return layouts

    def _can_stream(self, layout: Layout, config: PlanConfig, machine: Machine) -> bool:
        is_unsharded = count_shards(layout.strategy, machine.ranks, machine.local_ranks) == 1
        has_cache = bool(config.weight_cache and recipe_of(self.spec.config).quantizer)
        return has_cache and (is_unsharded or layout.expert_shards > 1)

    def _plan_splits(self, config: PlanConfig, layout: Layout, workload: Workload, machine: Machine) -> list[Plan]:
        """Plans one layout, from the largest micro-batches down."""
        config = replace(config, sharding_strategy=layout.strategy)
        memory = MemoryModel(self._proxies(layout.expert_shards), config, machine, layout.prefetches)
        supports_varlen = self.spec.probe.supports_varlen
        plans: list[Plan] = []
        sizes = workload.batch_sizes(config, machine.ranks) if supports_varlen else [1]
        sizes = [config.planned_batch] if config.planned_batch else sizes
        if not config.disk_layers and not memory.can_hold_the_layers():
            sizes = sizes[-1:]  # each size costs a trace, and none can fit
        for size in sizes:
            plan = self._plan_split(config, workload, memory, size)
            plans.append(plan)
            least = MemoryPolicy(max_tokens=plan.policy.max_tokens, experts_in_place=plan.policy.experts_in_place)
            keeps_everything = plan.fits and plan.policy == least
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
        if not is_automatic or not self.proxy.model.sliceable:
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
        away = plan.policy.offloaded + plan.policy.on_disk
        if is_automatic and away and memory.machine.gpu_memory and self.proxy.movable_embedding_bytes:
            other = planned(config, embedding_on_host=True)
            spares_a_layer = other.policy.offloaded + other.policy.on_disk < away
            if other.fits and (not plan.fits or (spares_a_layer and other.step_seconds <= plan.step_seconds)):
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
        shares = workload.shares_prefixes(self.spec, self.objective)
        # Without variable-length attention, the trace treats all the tokens as one sequence.
        longest = min(tokens, workload.longest) if self.spec.probe.supports_varlen else tokens
        triton = config.kernels != "torch"
        slices = config.slice_tokens or 0
        expert_shards = memory.proxy.expert_shards
        inputs = TraceInputs(
            tokens, longest, documents, slices, shares, on_gpu, triton, machine.has_bf16, expert_shards
        )
        trace = self._traced(inputs)

        accumulates = micro_steps > 1 or bool(workload.answers_per_row)  # rollouts may be packed into more
        in_ram = {}
        if self.objective.keeps_initial_weights:
            in_ram["initial_weights"] = memory.trainable_bytes // memory.shards * machine.local_ranks
        tower = self._tower.on_device
        if not on_gpu:
            in_ram |= {name: size * machine.local_ranks for name, size in tower.items()}

        @cache
        def plan_for(policy: MemoryPolicy) -> Plan:
            needs = memory.needs(trace, policy, accumulates)
            return Plan(
                machine=machine,
                layers=len(memory.layers),
                strategy=config.sharding_strategy,
                policy=policy,
                rows_per_step=workload.rows_per_step,
                batch_size=batch_size,
                micro_steps=micro_steps,
                max_documents=documents,
                needs=replace(needs, gpu=needs.gpu | (tower if on_gpu else {}), host=needs.host | in_ram),
                image_features=self.spec.images.cache_bytes if self.spec.images else 0,
                sizes=self._sizes,
                storage=self._least_storage(config, policy),
                outputs=self._outputs(config, memory),
                merged=self.proxy.values * self.spec.precision.compute.itemsize,
                step_tokens=workload.computed_tokens(rows, shares),
                answers_per_row=workload.answers_per_row,
            )

        least = MemoryPolicy(max_tokens=tokens, slice_tokens=slices, embedding_on_host=embedding_on_host)
        policy = fastest_policy(
            replace(least, experts_in_place=expert_shards > 1, prefetches=memory.prefetches), config, memory, plan_for
        )
        # With fewer rows than ranks, the ranks without a row wait.
        usual_rows = max(1, rows / micro_steps / machine.ranks)
        usual = workload.computed_tokens(usual_rows, shares, workload.prefix_to_share(self.spec, self.objective))
        seconds = micro_step_seconds(memory, trace, usual, policy, workload.extra_forward_passes)
        return replace(plan_for(policy), step_seconds=micro_steps * seconds)

    def _least_storage(self, config: PlanConfig, policy: MemoryPolicy) -> Storage:
        is_automatic = config.weight_cache == "auto" and self._sizes.is_worth_caching
        caches = is_automatic or config.weight_cache is True or policy.on_disk > 0
        return Storage(caches, keeps_sources=not caches)

    def _outputs(self, config: PlanConfig, memory: MemoryModel) -> int:
        """Adds up the result, and the checkpoints at the moment that a new checkpoint completes."""
        checkpoints = (config.keep_checkpoints + 1) * (1 + config.optimizer.state_copies)
        results = 0
        if config.save_model:
            results = 3 if config.keeps_best else 1  # the last, the best, and its replacement
        return memory.trainable_bytes * (checkpoints + results)


def _best(fitting: list[Plan], preferred: Plan) -> Plan:
    """Keeps the `preferred` plan's layout unless another is clearly faster. Takes the smallest fast batches."""

    def layout_of(plan: Plan) -> tuple[str, bool]:
        return plan.strategy, plan.policy.experts_in_place

    limit = MIN_STRATEGY_SPEEDUP * _fastest(fitting).step_seconds
    close = [plan for plan in fitting if plan.step_seconds < limit]
    same_strategy = [plan for plan in close if plan.strategy == preferred.strategy]
    best = _fastest([plan for plan in close if layout_of(plan) == layout_of(preferred)] or same_strategy or close)
    alike = (plan for plan in close if layout_of(plan) == layout_of(best))
    as_fast = (plan for plan in alike if plan.step_seconds <= MIN_SPEEDUP * best.step_seconds)
    return min(as_fast, key=lambda plan: plan.batch_size)


def _fastest(plans: list[Plan]) -> Plan:
    return min(plans, key=lambda plan: plan.step_seconds)


def _strategies(machine: Machine) -> list[Strategy]:
    """Returns the strategies that `auto` chooses among."""
    strategies: list[Strategy] = ["full_shard"]
    if machine.ranks > 1:
        strategies += ["ddp", "shard_grad_op"]
    if 1 < machine.local_ranks < machine.ranks and machine.is_even:
        strategies += ["hybrid_full_shard", "hybrid_shard_grad_op"]
    return strategies
