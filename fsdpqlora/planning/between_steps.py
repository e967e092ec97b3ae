"""Plans generating between a run's steps, in the memory that a step's activations and gradients have left."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from fsdpqlora.config.defaults import TRAINING_COST
from fsdpqlora.config.sections import PlanConfig
from fsdpqlora.distributed.world import count_shards
from fsdpqlora.generation.caches.mode import CacheMode
from fsdpqlora.model.parallel.block import movable_layers
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.planning.generation import Demand, GenerationLayout, for_generating
from fsdpqlora.planning.memory import FRAGMENTS
from fsdpqlora.planning.plan import Plan
from fsdpqlora.planning.rollouts import RolloutWorkload
from fsdpqlora.planning.tracing.proxy_model import ProxyModel

# The parts of a plan that a step frees when it ends.
FREED = ("gradients", "activations", "gathered_layers", "working", "allocator_pools", "saving")
MIN_SPEEDUP = 1.03  # a smaller one is not worth the RAM of more offloaded layers

Replan = Callable[[PlanConfig], Plan]


class Answering(NamedTuple):
    """Says what a run generates between its steps."""

    demand: Demand
    mode: CacheMode


class BetweenSteps:
    def __init__(self, spec: ModelSpec, answering: Answering, proxy: ProxyModel) -> None:
        self._layouts = cache(partial(GenerationLayout, for_generating(spec), answering.mode, answering.demand))
        self._mode = answering.mode
        self._proxy = proxy

    def make_room(self, plan: Plan, config: PlanConfig, replan: Replan) -> Plan:
        """Adds the plan for generating. If that needs more room, more layers are offloaded, which changes no bit."""
        first = self._with_generation(plan)
        return (
            first if first.fits else next((each for each in self._offloading(plan, config, replan) if each.fits), first)
        )

    def with_rollouts(self, plan: Plan, config: PlanConfig, replan: Replan, workload: RolloutWorkload) -> Plan:
        """Adds the time of sampling, and offloads more layers if a larger KV cache makes the step faster."""
        best = last = self._with_sampling_time(self._with_generation(plan), workload)
        others = self._offloading(plan, config, replan)
        while not (last.fits and self._waves(last, workload)[0] == 1) and (other := next(others, None)):
            last = self._with_sampling_time(other, workload)
            if last.fits and (not best.fits or MIN_SPEEDUP * last.step_seconds < best.step_seconds):
                best = last
        return best

    def _offloading(self, plan: Plan, config: PlanConfig, replan: Replan) -> Iterator[Plan]:
        """Yields plans for the same step, each with one more layer offloaded, as far as the flags and the RAM allow."""
        is_automatic = config.use_cpu_offload == "auto" and config.offload_layers is None
        if not (is_automatic and plan.trains_within_memory and plan.machine.gpu_memory):
            return
        policy = plan.policy
        same_step = replace(
            config,
            planned_batch=plan.batch_size,
            sharding_strategy=plan.strategy,
            expert_parallel=policy.experts_in_place,
            slice_tokens=policy.slice_tokens,
            disk_layers=policy.on_disk,
        )
        trained = [bool(self._proxy.layers[kind].trained) for kind in self._proxy.kinds]
        for layers in range(policy.offloaded + 1, len(movable_layers(trained)) - policy.on_disk + 1):
            other = replan(replace(same_step, min_offloaded=layers))
            if not other.trains_within_memory:
                return
            yield self._with_generation(other)

    def _waves(self, plan: Plan, workload: RolloutWorkload) -> tuple[int, int]:
        """Returns in how many turns a replica samples its share of a step's answers, and the answers in each turn."""
        assert plan.generation
        limits = plan.generation.limits
        answers = math.ceil(workload.rows_in_a_full_step * _shards(plan) / plan.machine.ranks)
        room = min(limits.sequences, limits.cache_tokens // workload.cached_tokens(self._mode.shares_prefixes))
        waves = math.ceil(answers / max(1, room))
        return waves, math.ceil(answers / waves)

    def _with_sampling_time(self, plan: Plan, workload: RolloutWorkload) -> Plan:
        waves, batch = self._waves(plan, workload)
        new_tokens = workload.shape.max_new_tokens
        decoding = waves * new_tokens * self._layouts(plan.machine, _shards(plan)).step_seconds(plan.policy, batch)
        prompts_share = 1 - workload.rows_in_a_full_step * new_tokens / plan.step_tokens
        seconds = decoding + prompts_share * plan.step_seconds / TRAINING_COST
        return replace(plan, step_seconds=plan.step_seconds + seconds, sampling_seconds=seconds)

    def _with_generation(self, plan: Plan) -> Plan:
        machine = plan.machine
        held = self._copies_of_trained_weights()
        host = plan.host_bytes
        if machine.gpu_memory:
            held += FRAGMENTS + sum(size for name, size in plan.needs.gpu.items() if name not in FREED)
        else:
            host -= sum(plan.needs.host.get(name, 0) for name in FREED)
        layout = self._layouts(machine, _shards(plan))
        return replace(plan, generation=layout.beside(plan.policy, held, host, may_merge=bool(plan.answers_per_row)))

    def _copies_of_trained_weights(self) -> int:
        """Returns the bytes of a trained embedding and head, which are gathered, and of a trained layer in transit."""
        proxy = self._proxy
        outside = sum(weight.shard_bytes(1) for weight in proxy.outside.trained)
        layer = max(sum(weight.shard_bytes(1) for weight in each.trained) for each in proxy.layers.values())
        return (outside + 2 * layer) * 3 // 2  # in fp32, and cast to 16 bits


def _shards(plan: Plan) -> int:
    return count_shards(plan.strategy, plan.machine.ranks, plan.machine.local_ranks)
