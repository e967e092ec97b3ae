"""Plans generating between a run's steps, in the memory that a step's activations and gradients have left."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from fsdpqlora.config.sections import PlanConfig
from fsdpqlora.distributed.world import count_shards
from fsdpqlora.generation.caches.mode import CacheMode
from fsdpqlora.model.parallel.block import movable_layers
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.planning.generation import Demand, GenerationLayout, for_generating
from fsdpqlora.planning.memory import FRAGMENTS
from fsdpqlora.planning.plan import Plan
from fsdpqlora.planning.tracing.proxy_model import ProxyModel

# The parts of a plan that a step frees when it ends.
FREED = ("gradients", "activations", "gathered_layers", "working", "allocator_pools", "saving")


class Answering(NamedTuple):
    """Says what a run generates between its steps."""

    demand: Demand
    mode: CacheMode


class BetweenSteps:
    def __init__(self, spec: ModelSpec, answering: Answering, proxy: ProxyModel) -> None:
        self._layouts = cache(partial(GenerationLayout, for_generating(spec), answering.mode, answering.demand))
        self._proxy = proxy

    def make_room(self, plan: Plan, config: PlanConfig, replan: Callable[[PlanConfig], Plan]) -> Plan:
        """Adds the plan for generating. If that needs more room, more layers are offloaded, which changes no bit."""
        first = plan = self._with_generation(plan)
        is_automatic = config.use_cpu_offload == "auto" and config.offload_layers is None
        if plan.fits or not (is_automatic and plan.trains_within_memory and plan.machine.gpu_memory):
            return plan
        policy = plan.policy
        same_step = replace(
            config,
            batch_size=plan.batch_size,
            sharding_strategy=plan.strategy,
            expert_parallel=policy.experts_in_place,
            slice_tokens=policy.slice_tokens,
            disk_layers=policy.on_disk,
        )
        trained = [bool(self._proxy.layers[kind].trained) for kind in self._proxy.kinds]
        for layers in range(policy.offloaded + 1, len(movable_layers(trained)) - policy.on_disk + 1):
            plan = self._with_generation(replan(replace(same_step, min_offloaded=layers)))
            if plan.fits:
                return plan
            if not plan.trains_within_memory:
                break
        return first

    def _with_generation(self, plan: Plan) -> Plan:
        machine = plan.machine
        shards = count_shards(plan.strategy, machine.ranks, machine.local_ranks)
        held = self._copies_of_trained_weights()
        host = plan.host_bytes
        if machine.gpu_memory:
            held += FRAGMENTS + sum(size for name, size in plan.needs.gpu.items() if name not in FREED)
        else:
            host -= sum(plan.needs.host.get(name, 0) for name in FREED)
        return replace(plan, generation=self._layouts(machine, shards).beside(plan.policy, held, host))

    def _copies_of_trained_weights(self) -> int:
        """Returns the bytes of a trained embedding and head, which are gathered, and of a trained layer in transit."""
        proxy = self._proxy
        outside = sum(weight.shard_bytes(1) for weight in proxy.outside.trained)
        layer = max(sum(weight.shard_bytes(1) for weight in each.trained) for each in proxy.layers.values())
        return (outside + 2 * layer) * 3 // 2  # in fp32, and cast to 16 bits
