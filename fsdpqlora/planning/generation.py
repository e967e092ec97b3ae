"""Plans generation: which ranks hold which weights, how much room the KV cache gets, and how fast answers come."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any, Literal, NamedTuple

from fsdpqlora.config.flags import Strategy, recipe_of
from fsdpqlora.errors import counted
from fsdpqlora.generation.caches.mode import CacheMode
from fsdpqlora.generation.scheduling.replica import Limits
from fsdpqlora.generation.step import PAGE_TOKENS
from fsdpqlora.model.experts.layer import Experts
from fsdpqlora.model.hf.moe import experts_per_token
from fsdpqlora.model.images.feature_cache import bytes_per_token
from fsdpqlora.model.parallel.disk_reader import ring_shape
from fsdpqlora.model.parallel.layout import ShardingLayout
from fsdpqlora.model.parallel.memory_policy import MemoryPolicy
from fsdpqlora.model.parallel.placement import expert_slots
from fsdpqlora.model.select_kernels import MIN_HIDDEN_SIZE_TO_TIME
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.planning.images import TowerSizes
from fsdpqlora.planning.memory import CPU_PROCESS, FRAGMENTS, GPU_PROCESS, SMALL_TENSORS, GroupSizes, slab_bytes
from fsdpqlora.planning.speed import MEMORY_SHARE, SECONDS_PER_OPERATOR
from fsdpqlora.planning.tracing.generation import StepShape, estimate_generation, trace_generation
from fsdpqlora.planning.tracing.proxy_model import ProxyModel
from fsdpqlora.system.resources import GIB

STEP_TOKENS = 2048
UNPAGED_STEP_TOKENS = 512  # transformers' attention may hold all of a chunk's scores
# Room for this many tokens and sequences is worth offloading layers for.
BATCH_TOKENS = 8192
BATCH_SEQUENCES = 16
MAX_MERGED_BYTES = 2 * GIB
PROJECTED_TOKENS = 512  # of each prompt with its answer, unless the context is shorter


class Demand(NamedTuple):
    context: int  # the tokens of the longest prompt with its answer
    sequences: int  # the most that one copy of the model should run at once
    strategy: Literal["auto", "full_shard", "ddp"] = "auto"
    image_tokens: int = 0  # of the largest image that a prompt may have

    @property
    def projected_tokens(self) -> int:
        return min(self.context, PROJECTED_TOKENS)


class _Room(NamedTuple):
    """Says what the caches must hold at least."""

    tokens: int
    sequences: int


@dataclass(frozen=True)
class GenerationPlan:
    machine: Machine
    demand: Demand
    strategy: Strategy
    policy: MemoryPolicy
    limits: Limits
    device: dict[str, int]  # a rank's bytes, on its GPU or in RAM
    host: int  # the machine's RAM, with the ranks' `device` bytes if they run on the CPU
    tokens_per_second: float  # a projection, for all ranks and as many sequences of `projected_tokens` as fit
    one_answer_tokens_per_second: float

    @property
    def device_bytes(self) -> int:
        return sum(self.device.values())

    @property
    def fits(self) -> bool:
        return self.device_bytes <= (self.machine.gpu_memory or math.inf) and self.host <= self.machine.host_memory

    def sizes(self) -> str:
        return self.machine.describe_use(self.device_bytes, self.host)

    def settings(self) -> str:
        policy = self.policy
        parts = [f"{self.strategy} on {self.machine.ranks} ranks"] if self.machine.ranks > 1 else []
        parts += [f"{counted(policy.offloaded, 'layer')} offloaded"] if policy.offloaded else []
        parts += [f"{counted(policy.on_disk, 'layer')} on the disk"] if policy.on_disk else []
        return ", ".join([*parts, f"a KV cache of up to {self.limits.cache_tokens:,} tokens"])

    def as_json(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "context_length": self.demand.context,
            "sharding_strategy": self.strategy,
            "offload_layers": self.policy.offloaded,
            "disk_layers": self.policy.on_disk,
            "cache_tokens": self.limits.cache_tokens,
            "host_gib": round(self.host / GIB, 4),
            "breakdown": {name: round(size / GIB, 4) for name, size in self.device.items()},
            "projected_tokens": self.demand.projected_tokens,
            "settings": self.settings(),
        }


def for_generating(spec: ModelSpec) -> ModelSpec:
    """Returns a run's model without the settings that only training uses."""
    return replace(spec, config=replace(spec.config, int8_matmul=False, router_aux_loss_coef=0))


def plan_generation(spec: ModelSpec, mode: CacheMode, demand: Demand, machine: Machine) -> GenerationPlan:
    """Returns the first plan that fits, from the fastest kind down. If none fits, it returns the smallest."""
    shard_counts = {"ddp": [1], "full_shard": [machine.ranks], "auto": sorted({1, machine.ranks})}[demand.strategy]
    layout_for = cache(partial(GenerationLayout, spec, mode, demand, machine))
    tokens = min(demand.sequences * demand.context, max(demand.context, BATCH_TOKENS))
    rooms = _Room(tokens, min(demand.sequences, BATCH_SEQUENCES)), _Room(demand.context, 1)
    tried = []
    for places in (("device", "host"), ("disk",)):
        for room, where in product(rooms, places):
            # Offloading whole copies would take each rank's link and RAM for the same bytes, so shards come first.
            for shards in shard_counts if where == "device" else shard_counts[::-1]:
                if plan := layout_for(shards).plan(where, room):
                    if plan.fits and not layout_for(shards).gathers_experts:
                        return plan
                    tried.append(plan)
        if fitting := [plan for plan in tried if plan.fits]:
            return fitting[0]
    return min(tried, key=_shortfall)


def _shortfall(plan: GenerationPlan) -> float:
    on_the_gpu = plan.device_bytes - plan.machine.gpu_memory if plan.machine.gpu_memory else 0
    return max(0, on_the_gpu) + max(0, plan.host - plan.machine.host_memory)


class GenerationLayout:
    """Plans for one number of shards."""

    def __init__(self, spec: ModelSpec, mode: CacheMode, demand: Demand, machine: Machine, shards: int) -> None:
        self._spec = spec
        self._mode = mode
        self._demand = demand
        self._machine = machine
        self._shards = shards
        self._strategy: Strategy = "ddp" if shards < machine.ranks else "full_shard"
        proxy = ProxyModel(spec, trains=False)
        self._experts = max((experts.layout.num_experts for experts in proxy.model.experts), default=0)
        self._in_place = shards > 1 and self._experts > 0 and self._experts % shards == 0
        self.gathers_experts = shards > 1 and self._experts > 0 and not self._in_place  # for every token
        if self._in_place:
            proxy = ProxyModel(spec, shards, trains=False)
        self._proxy = proxy
        layout = ShardingLayout(self._strategy, machine.ranks, shards)
        itemsize = spec.precision.frozen.itemsize
        by_kind = {kind: GroupSizes(weights, layout, itemsize, is_layer=True) for kind, weights in proxy.layers.items()}
        self._layers = [by_kind[kind] for kind in proxy.kinds]
        self._outside = GroupSizes(proxy.outside, layout, itemsize, is_layer=False)
        self._expert_bytes = [self._bytes_of_experts(kind) for kind in proxy.kinds]
        self._gathered = sum(map(self._gathered_once, proxy.kinds)) + self._outside.gathered
        most = STEP_TOKENS if mode.kind == "paged" else UNPAGED_STEP_TOKENS
        self._step_tokens = max(demand.sequences, min(most, demand.sequences * demand.context))
        self._tower = TowerSizes(spec)
        self._image_bytes = 0
        if images := spec.images:
            if images.rules.bidirectional:  # a step cannot end inside such an image
                self._step_tokens = max(self._step_tokens, images.most_tokens + demand.sequences)
            # The features of a step's images and of two recent ones, which are joined and then gathered.
            self._image_bytes = 3 * (self._step_tokens + 2 * images.most_tokens) * bytes_per_token(spec)
        shape = StepShape(demand.sequences, demand.context, self._step_tokens, shards)
        if machine.gpu_memory:
            self._trace = trace_generation(proxy, mode, shape, machine.has_bf16)
        else:
            self._trace = estimate_generation(proxy, mode, shape)
        # Attention gathers a layer's keys and values, and a pool that grows is briefly there twice.
        self._token_cost = self._trace.token_bytes + 2 * self._trace.layer_token_bytes + 1

    def plan(self, where: str, room: _Room) -> GenerationPlan | None:
        """Returns the plan that moves the fewest layers `where`, and leaves the caches their `room`."""
        has_gpu = bool(self._machine.gpu_memory)
        least = MemoryPolicy(experts_in_place=self._in_place)
        spare = replace(least, embedding_on_host=has_gpu and self._proxy.movable_embedding_bytes > 0)
        if where == "device":
            plan = self._plan(least, room)
            wants_more = plan.limits.cache_tokens < self._demand.sequences * self._demand.context or not plan.fits
            return self._plan(spare, room) if wants_more else plan
        count = len(self._layers)
        away = range(1, count + 1)

        def fits_the_gpu(offloaded: int) -> bool:
            return self._plan(replace(spare, offloaded=offloaded), room).device_bytes <= (self._machine.gpu_memory or 0)

        offloaded = away[min(count - 1, bisect_left(away, True, key=fits_the_gpu))] if has_gpu else 0
        if where == "host":
            return self._plan(replace(spare, offloaded=offloaded), room) if has_gpu else None
        if not (self._spec.config.weight_cache and (streamable := sum(1 for each in self._layers if each.streamable))):
            return None

        def streaming(on_disk: int, prefetches: bool = True) -> GenerationPlan:
            policy = replace(spare, offloaded=max(0, offloaded - on_disk), on_disk=on_disk, prefetches=prefetches)
            return self._plan(policy, room)

        counts = range(1, streamable + 1)
        fewest = bisect_left(counts, True, key=lambda on_disk: streaming(on_disk).fits)
        return streaming(counts[fewest]) if fewest < streamable else streaming(streamable, prefetches=False)

    def beside(self, policy: MemoryPolicy, held: int, host: int, may_merge: bool) -> GenerationPlan:
        """Plans for a model that a run has placed, and that holds `held` bytes of a GPU and `host` bytes of RAM."""
        machine = self._machine
        # Unlike a model that only generates, this one may have to fetch its attention beside its experts.
        fetched = (2 * self._layers[index].frozen + self._moved_bytes(index)[1] for index in self._away(policy))
        device = {
            "training": held,
            "gathered_adapters": self._gathered,
            "gathered_layers": max(fetched, default=0) + 2 * max(self._expert_bytes) * self.gathers_experts,
            "working": self._trace.working + SMALL_TENSORS + self._image_bytes,
        }
        if merged := self._merged_bytes(policy) if may_merge else 0:
            device["merged_layers"] = merged
        if machine.gpu_memory:
            free = machine.gpu_memory - sum(device.values())
        else:
            free = (machine.host_memory - host) // machine.local_ranks - sum(device.values())
        # No dry run tries this plan, and running out of memory would end the run, so the cache leaves a margin.
        limits = self._limits(free * 2 // 3, _Room(self._demand.context, 1))
        wanted = self._demand.sequences * math.ceil(self._demand.context / PAGE_TOKENS) * PAGE_TOKENS
        limits = replace(limits, cache_tokens=min(limits.cache_tokens, wanted), merges=bool(merged))
        device["kv_cache"] = self._cache_bytes(limits)
        host += 0 if machine.gpu_memory else sum(device.values()) * machine.local_ranks
        return self._finished(policy, limits, device, host)

    def _merged_bytes(self, policy: MemoryPolicy) -> int:
        """Returns the size of a dense copy to decode with, or 0. Free RAM plays no part, so a resume decides alike."""
        spec = self._spec
        is_whole = self._shards == 1 and not self._away(policy)
        is_in_fp32 = not self._machine.gpu_memory and spec.precision.compute.itemsize == 4
        size = 4 * self._proxy.values
        is_worth_it = spec.pretrained.hidden_size >= MIN_HIDDEN_SIZE_TO_TIME and size <= MAX_MERGED_BYTES
        return size if is_whole and is_in_fp32 and is_worth_it and recipe_of(spec.config).adapter else 0

    def _bytes_of_experts(self, kind: int) -> int:
        modules = (module for module in self._proxy.blocks[kind].modules() if isinstance(module, Experts))
        return sum(slot.tensor.nbytes for experts in modules for slot in expert_slots(experts))

    def _gathered_once(self, kind: int) -> int:
        """Returns the bytes of a layer's adapters and small weights, which are whole while the model generates."""
        spec = self._spec
        weights = self._proxy.layers[kind]
        adapter = self._proxy.model.adapter_spec
        itemsize = 4 if adapter and adapter.settings.kind.needs_frozen_weight else spec.precision.compute.itemsize
        adapters = sum(weight.rows * weight.row_values for weight in weights.adapters) * itemsize
        if self._shards == 1:
            return adapters
        is_quantized = bool(recipe_of(spec.config).quantizer)
        small = (each for each in weights.frozen if not each.is_quantized and (is_quantized or each.row_values == 1))
        # Packed scales lie with their blocks only if the ranks split the blocks evenly.
        is_even = self._shards.bit_count() == 1
        scales = 0 if is_even else weights.quantized_values // 64 // self._shards
        return adapters + sum(weight.shard_bytes(1) for weight in small) + scales

    def _away(self, policy: MemoryPolicy) -> dict[int, bool]:
        streamable = [index for index, layer in enumerate(self._layers) if layer.streamable]
        return policy.layers_away(range(len(self._layers)), streamable)

    def _moved_bytes(self, index: int) -> tuple[int, int]:
        """Returns what leaves the device with a layer: the bytes that are fetched whole, and its routed experts."""
        layer = self._layers[index]
        if layer.own_experts:
            return 0, layer.own_experts
        experts = self._expert_bytes[index] if self._shards == 1 else 0
        return max(0, layer.frozen - experts), experts

    def _plan(self, policy: MemoryPolicy, room: _Room) -> GenerationPlan:
        machine = self._machine
        trace = self._trace
        layers = self._layers
        away = self._away(policy)
        moved = [self._moved_bytes(index) for index in away]
        embedding = self._proxy.movable_embedding_bytes if policy.embedding_on_host else 0
        in_transit = max((whole for whole, _ in moved), default=0) * (2 if policy.prefetches else 1)
        in_transit += max((experts for _, experts in moved), default=0)
        if self.gathers_experts:
            in_transit += 2 * max(self._expert_bytes)
        frozen = sum(layer.frozen + layer.own_experts + layer.buffers for layer in layers) - sum(map(sum, moved))
        device = {
            "frozen_layers": frozen + self._outside.buffers,
            "embedding_and_head": self._outside.frozen - embedding,
            "trainable_weights": sum(layer.adapters for layer in layers) + self._outside.trained + self._gathered,
            "gathered_layers": in_transit,
            "working": trace.working + SMALL_TENSORS + self._image_bytes,
            **self._tower.on_device,
        }
        streamed = [layers[index].streamable for index, is_on_disk in away.items() if is_on_disk]
        host = embedding + (math.prod(ring_shape(max(streamed), policy.prefetches)) if streamed else 0)
        host += slab_bytes(size for index in away for size in layers[index].slab_sizes(away[index]))
        host += sum(layers[index].pinned_alone for index in away if not layers[index].own_experts)
        if machine.gpu_memory:
            device |= {"allocator_pools": FRAGMENTS, "cuda_context": machine.context}
            host += GPU_PROCESS
            free = machine.gpu_memory - sum(device.values())
        else:  # other programs may need RAM later
            host += CPU_PROCESS + sum(device.values())
            free = (machine.host_memory // machine.local_ranks - host) // 2
        limits = self._limits(free, room)
        device["kv_cache"] = self._cache_bytes(limits)
        host += 0 if machine.gpu_memory else device["kv_cache"]
        return self._finished(policy, limits, device, host * machine.local_ranks)

    def _cache_bytes(self, limits: Limits) -> int:
        return limits.cache_tokens * self._token_cost + limits.sequences * self._trace.state_bytes

    def _finished(self, policy: MemoryPolicy, limits: Limits, device: dict[str, int], host: int) -> GenerationPlan:
        machine = self._machine
        batch = max(1, min(limits.sequences, limits.cache_tokens // self._demand.projected_tokens))
        return GenerationPlan(
            machine=machine,
            demand=self._demand,
            strategy=self._strategy,
            policy=policy,
            limits=limits,
            device=device,
            host=host,
            tokens_per_second=batch * machine.ranks / self._shards / self.step_seconds(policy, batch),
            one_answer_tokens_per_second=1 / self.step_seconds(policy, 1),
        )

    def _limits(self, free: int, room: _Room) -> Limits:
        """Gives the caches the `free` bytes, or as many more as the `room` needs. Recurrent states get up to half."""
        state_bytes = self._trace.state_bytes
        page_bytes = PAGE_TOKENS * self._token_cost
        pages = math.ceil(room.tokens / PAGE_TOKENS)
        sequences = self._demand.sequences
        if state_bytes:
            sequences = min(sequences, max(room.sequences, min(free // 2, free - pages * page_bytes) // state_bytes))
        longest = self._demand.context
        if self._mode.kind == "paged" and self._mode.takes_chunks:  # otherwise, the working memory grows with a text
            longest = max(longest, self._spec.pretrained.max_positions or 2**20)
        useful = sequences * math.ceil(longest / PAGE_TOKENS)
        pages = max(pages, min(useful, (free - sequences * state_bytes) // page_bytes))
        return Limits(sequences, pages * PAGE_TOKENS, self._step_tokens, longest)

    def step_seconds(self, policy: MemoryPolicy, batch: int) -> float:
        """Returns the time in which `batch` sequences, each half of its final length, get one more token."""
        machine = self._machine
        trace = self._trace
        gpu = machine.assumed_spec
        passes, batch = (1, batch) if self._mode.kind == "paged" else (batch, 1)
        top_k = experts_per_token(self._spec.pretrained.hf_config.get_text_config()) or 1
        routed = 1 - (1 - top_k / self._experts) ** batch if self._experts else 0
        weights = sum(layer.frozen + layer.own_experts for layer in self._layers)
        experts = sum(self._expert_bytes) // (1 if self._in_place else self._shards)
        read = weights - (1 - routed) * experts + self._outside.frozen - self._proxy.movable_embedding_bytes
        # A cache is read, written as a gathered copy, and read again.
        read += 3 * batch * (trace.token_bytes * self._demand.projected_tokens / 2 + trace.state_bytes)
        exchanged = batch * trace.exchanged + (0 if self._in_place else experts * (self._shards - 1))
        device = read / (MEMORY_SHARE * gpu.memory_gbps * 1e9) + exchanged / (machine.links.gather_gbps * 1e9)
        prefetched = waited_for = 0.0
        for index, is_on_disk in self._away(policy).items():
            rate = 1e9 * (machine.drive_gbps / machine.local_ranks if is_on_disk else machine.links.host_gbps)
            whole, own_experts = self._moved_bytes(index)
            prefetched += whole / rate
            waited_for += routed * own_experts / rate
        python = trace.operators * SECONDS_PER_OPERATOR
        # Experts that are sharded or offloaded wait for their routing, so Python cannot run ahead of the device.
        compute = python + device if self._in_place or waited_for else max(python, device)
        return passes * (max(compute, prefetched) + waited_for)
