"""Adds up a rank's memory through a step, layer by layer, from the proxy model's weights and its trace."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from fsdpqlora.config.flags import recipe_of
from fsdpqlora.config.sections import PlanConfig
from fsdpqlora.distributed.world import count_shards
from fsdpqlora.model.parallel.block import movable_layers
from fsdpqlora.model.parallel.disk_reader import ring_shape
from fsdpqlora.model.parallel.host_memory import pack_slabs, power_of_two
from fsdpqlora.model.parallel.layout import ShardingLayout
from fsdpqlora.model.parallel.memory_policy import MemoryPolicy
from fsdpqlora.model.quantization.apply import quantizer_of
from fsdpqlora.model.quantization.linear import QuantizedLinear
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.planning.tracing.op_counter import allocated
from fsdpqlora.planning.tracing.proxy_model import ProxyModel, WeightShapes
from fsdpqlora.planning.tracing.trace import Trace
from fsdpqlora.system.resources import GIB
from fsdpqlora.weights.writer import MAX_SHARD_BYTES

# A process's RAM holds Python, torch, transformers and any GPU libraries. The GPU's figure is assumed.
GPU_PROCESS = int(3.0 * GIB)
CPU_PROCESS = int(0.9 * GIB)
LAUNCHER = int(0.6 * GIB)
FRAGMENTS = int(0.3 * GIB)  # what the allocator holds between tensors, and the libraries' workspaces
SMALL_TENSORS = 2**24  # the batch, the optimizer's counters, the gradients' norms
ALLOWANCES = ("allocator_pools", "cuda_context")


@dataclass(frozen=True)
class MemoryUse:
    """Lists bytes by what they are for."""

    gpu: dict[str, int]  # of each GPU, at its peak
    host: dict[str, int]  # of one machine


@dataclass(frozen=True, kw_only=True)
class MemorySnapshot:
    """Holds the bytes that come and go during a step, at a point where the peak may lie."""

    gradients: int = 0
    activations: int = 0
    gathered: int = 0
    collectives: int = 0  # the buffers of all-gathers and reduce-scatters
    working: int = 0

    @property
    def total(self) -> int:
        return self.gradients + self.activations + self.gathered + self.collectives + self.working


def slab_bytes(sizes: Iterable[int]) -> int:
    return sum(slab_size for slab_size, _ in pack_slabs(sizes))


class GroupSizes:
    """Holds the bytes of a layer's weights, or of the weights outside the layers, on one rank."""

    def __init__(self, weights: WeightShapes, layout: ShardingLayout, cast_itemsize: int, is_layer: bool) -> None:
        shards = layout.shards
        frozen_shards = shards if is_layer else 1
        self.frozen = sum(allocated(weight.shard_bytes(frozen_shards)) for weight in weights.frozen)
        self.trained = sum(allocated(weight.shard_bytes(shards)) for weight in weights.trained)
        self.adapters = sum(allocated(weight.shard_bytes(shards)) for weight in weights.adapters)
        self.buffers = weights.buffer_bytes
        # The pinned sizes of offloaded weights follow `apply_fsdp`. A trained weight's gradient is pinned too.
        self._in_slabs = [weight for weight in weights.frozen if layout.fits_a_slab(weight.rows)]
        uneven = [weight for weight in weights.frozen if not layout.fits_a_slab(weight.rows)]
        self.pinned_alone = sum(power_of_two(weight.shard_bytes(shards)) for weight in uneven + 2 * weights.trained)

        # These follow `Placement`. A layer with experts in place offloads nothing else.
        self._shards = shards
        self._own_experts = weights.own_experts
        self.own_experts = sum(allocated(weight.shard_bytes(1)) for weight in weights.own_experts)
        unsharded = [] if weights.trained else weights.own_experts if shards > 1 else weights.frozen
        self.fetched = sum(allocated(weight.shard_bytes(1)) for weight in unsharded)
        self.streamable = sum(weight.shard_bytes(1) for weight in unsharded if weight.is_quantized)

        adapters_in_fsdp = self.adapters if layout.has_adapter_groups else 0
        frozen_in_fsdp = self.frozen if is_layer and layout.has_layer_group(trains=False) else 0
        self.gradient = (self.trained + adapters_in_fsdp) * shards  # in fp32, before FSDP reduces it
        self.last_gradient = sum(weight.rows * weight.row_values for weight in weights.trained[-1:]) * cast_itemsize
        # The unsharded copy that FSDP computes with, and the buffer into which it is gathered first.
        self.gathered = (frozen_in_fsdp + adapters_in_fsdp + self.trained * cast_itemsize // 4) * shards
        self.gather_buffer = self.gathered if shards > 1 else 0

    def slab_sizes(self, is_on_disk: bool) -> list[int]:
        """Returns the bytes of each weight that is pinned in a slab if the layer is offloaded."""
        weights, shards = (self._own_experts, 1) if self._own_experts else (self._in_slabs, self._shards)
        return [weight.shard_bytes(shards) for weight in weights if not (is_on_disk and weight.is_quantized)]


class MemoryModel:
    def __init__(self, proxy: ProxyModel, config: PlanConfig, machine: Machine, prefetches: bool) -> None:
        self.proxy = proxy
        self.prefetches = prefetches
        self.config = config
        self._model = proxy.spec.config
        self.machine = machine
        self.shards = count_shards(config.sharding_strategy, machine.ranks, machine.local_ranks)
        self.layout = ShardingLayout(config.sharding_strategy, machine.ranks, self.shards)
        sizes = partial(GroupSizes, layout=self.layout, cast_itemsize=proxy.spec.precision.frozen.itemsize)
        by_kind = {kind: sizes(weights, is_layer=True) for kind, weights in proxy.layers.items()}
        self.layers = [by_kind[kind] for kind in proxy.kinds]
        self.outside = sizes(proxy.outside, is_layer=False)
        self.movable = movable_layers([bool(layer.trained) for layer in self.layers])
        self.streamable = [index for index, layer in enumerate(self.layers) if layer.streamable]
        # No gradient flows through the layers before the first trainable layer, so they save no activations.
        trains = [bool(group.trained or group.adapters) for group in (self.outside, *self.layers)]
        self.first_with_gradient = 0 if config.reentrant_checkpointing else max(0, trains.index(True) - 1)
        self.trainable_bytes = self.shards * sum(each.trained + each.adapters for each in (self.outside, *self.layers))

    def can_hold_the_layers(self) -> bool:
        """Returns whether a rank's frozen layers alone fit into its GPU and its share of the RAM."""
        room = (self.machine.gpu_memory or 0) + self.machine.host_memory / self.machine.local_ranks
        return sum(layer.frozen + layer.own_experts for layer in self.layers) <= room

    def layers_away(self, policy: MemoryPolicy) -> dict[int, bool]:
        return policy.layers_away(self.movable, self.streamable)

    def needs(self, trace: Trace, policy: MemoryPolicy, accumulates: bool) -> MemoryUse:
        layers = self.layers
        away = self.layers_away(policy)
        offloaded = {index for index in away if not layers[index].own_experts}
        on_device = [layer for index, layer in enumerate(layers) if index not in offloaded]
        on_host = [layers[index] for index in offloaded]
        frozen = sum(layer.frozen for layer in on_device) + sum(group.buffers for group in (self.outside, *layers))
        frozen += sum(layer.own_experts for index, layer in enumerate(layers) if index not in away)
        if recipe_of(self._model).trains_all and not on_device:
            on_host.append(self.outside)
        else:
            on_device.append(self.outside)
        trained = sum(group.trained for group in on_device) + sum(layer.adapters for layer in layers)
        _, kept_copies, temporary_copies = self.config.optimizer

        saved = [self._saved_by(index, trace, policy) for index in range(len(layers))]
        snapshots = self._snapshots(trace, policy, saved, offloaded, trained, accumulates)
        snapshots.append(MemorySnapshot(gradients=trained, working=temporary_copies * trained))  # the update
        snapshots.append(MemorySnapshot(working=self._loading() - kept_copies * trained))  # before any state exists
        if self._model.int8_matmul:
            snapshots += self._exact_passes(snapshots, trace, trained, kept_copies)
        peak = max(snapshots, key=lambda snapshot: snapshot.total)
        embedding_on_host = self.proxy.movable_embedding_bytes if policy.embedding_on_host else 0
        gpu = {
            "frozen_layers": frozen,
            "embedding_and_head": self.outside.frozen - embedding_on_host,
            "trainable_weights": trained,
            "optimizer_state": kept_copies * trained,
            "gradients": peak.gradients,
            "activations": peak.activations,
            "gathered_layers": peak.gathered + peak.collectives,
            "working": peak.working + SMALL_TENSORS,
            "allocator_pools": self._pools(snapshots, on_host, trained) - peak.total + FRAGMENTS,
            "cuda_context": self.machine.context,
        }

        activations = [saved[index] for index in policy.activation_layers(len(layers))]
        streamed = [layers[index].streamable for index, is_on_disk in away.items() if is_on_disk]
        disk_buffers = math.prod(ring_shape(max(streamed), policy.prefetches)) if streamed else 0
        if self.machine.gpu_memory is None:
            in_ram = sum(group.frozen + (2 + kept_copies) * group.trained for group in on_host)
            in_ram += sum(layers[index].own_experts for index in away) - sum(streamed)
            apart = {
                "offloaded_layers": in_ram,
                "offloaded_activations": sum(activations),
                "disk_buffers": disk_buffers,
            }
            return MemoryUse({}, self._cpu_needs(gpu, apart))
        pinned_activations = slab_bytes([trace.hidden] * len(activations))
        if policy.recomputed < len(layers):
            pinned_activations = max(pinned_activations, 4 * sum(activations))  # many tensors, whose buffers grow
        offloaded_layers = sum(
            slab_bytes(size for index in indices for size in layers[index].slab_sizes(away[index]))
            for indices in (offloaded, away.keys() - offloaded)
        )
        offloaded_layers += sum(group.pinned_alone + kept_copies * group.trained for group in on_host)
        per_rank = {
            "offloaded_layers": offloaded_layers,
            "offloaded_activations": pinned_activations,
            "disk_buffers": disk_buffers,
            "processes": GPU_PROCESS,
        }
        if embedding_on_host:  # torch also caches pinned buffers for the looked-up rows, at every power of two
            per_rank["embedding"] = embedding_on_host + 2 * power_of_two(trace.hidden)
        host = {name: size * self.machine.local_ranks for name, size in per_rank.items()}
        return MemoryUse(gpu, host | {"launcher": LAUNCHER, "saving": self._saving()})

    def _exact_passes(
        self, snapshots: list[MemorySnapshot], trace: Trace, trained: int, optimizer_copies: int
    ) -> list[MemorySnapshot]:
        """Returns the peaks of an INT8 run's gradient check and evaluations, which both use dense weights."""
        largest = max(math.prod(kind.shape) for kind in self.proxy.weight_kinds if not kind.experts)
        larger_weight = largest * (self.proxy.spec.precision.compute.itemsize - 1)
        peak = max(snapshots, key=lambda snapshot: snapshot.total)
        # The check runs before any optimizer state exists. It holds a dense weight first, and then a second gradient.
        check = replace(peak, working=peak.working + max(larger_weight, trained) - optimizer_copies * trained)
        evaluation = MemorySnapshot(
            activations=trace.hidden,
            gathered=max(each.gathered for each in snapshots),
            collectives=2 * max(layer.gather_buffer for layer in self.layers),
            working=max(layer.no_grad_peak for layer in trace.layers.values()) + larger_weight,
        )
        return [check, evaluation]

    def _pools(self, snapshots: list[MemorySnapshot], on_host: list[GroupSizes], trained: int) -> int:
        """Adds up the allocator's pools. Each FSDP stream has its own pool, which stays at its peak size."""
        fsdp_pools = max(each.collectives for each in snapshots) + max(map(self._staged, on_host), default=0)
        if trained and any(layer.gradient for layer in self.layers):  # the reduced gradients are in FSDP's pool
            # Under `ddp`, a micro-step's gradients are held beside the accumulated gradients, and exceed `trained`.
            gradients = max(trained, *(each.gradients for each in snapshots))
            return fsdp_pools + gradients + max(each.total - each.collectives - each.gradients for each in snapshots)
        return fsdp_pools + max(each.total - each.collectives for each in snapshots)

    def _saved_by(self, index: int, trace: Trace, policy: MemoryPolicy) -> int:
        """Returns the bytes that a layer keeps from the forward pass to the backward pass."""
        if index < self.first_with_gradient:
            return 0
        if index < policy.recomputed:
            return trace.hidden
        return trace.layers[self.proxy.kinds[index]].kept

    def _snapshots(
        self,
        trace: Trace,
        policy: MemoryPolicy,
        saved: list[int],
        offloaded: set[int],
        all_gradients: int,
        accumulates: bool,
    ) -> list[MemorySnapshot]:
        """Walks through a micro-step: the embedding, each layer in both passes, the loss, and the embedding again."""
        config = self.config
        layers = self.layers
        outside = self.outside
        hidden = trace.hidden
        reshards = [self.layout.reshards_after_forward(index, len(layers)) for index in range(len(layers))]
        activations_offloaded = set(policy.activation_layers(len(layers)))

        # Entry i of these lists counts the layers before layer i.
        saved_on_device = (0 if index in activations_offloaded else size for index, size in enumerate(saved))
        activations_before = list(accumulate(saved_on_device, initial=trace.start.change))
        fetched = sorted((layers[index].fetched for index in self.layers_away(policy)), reverse=True)
        always_gathered = outside.gathered + sum(fetched[: 2 if policy.prefetches else 1])
        kept_gathered = (0 if reshards[index] else layer.gathered for index, layer in enumerate(layers))
        gathered_before = list(accumulate(kept_gathered, initial=always_gathered))

        gradients = [
            layer.adapters if index in offloaded else layer.adapters + layer.trained
            for index, layer in enumerate(layers)
        ]
        if accumulates and config.no_sync:  # FSDP then holds them unsharded
            gradients = [layer.gradient or own for layer, own in zip(layers, gradients, strict=True)]
            all_gradients = sum(gradients) + outside.gradient
        old_gradients = all_gradients if accumulates else 0  # from earlier micro-steps
        new_gradients_from = list(accumulate(reversed(gradients), initial=0))[::-1]

        def gradients_from(index: int) -> int:
            if self.shards < self.machine.ranks:  # FSDP keeps each all-reduce's result until the pass ends
                return old_gradients + new_gradients_from[index]
            return max(old_gradients, new_gradients_from[index])

        # The embedding's output counts in `start` and again as the first layer's input. The traced loss frees one copy.
        first_input = min(hidden, trace.start.change)
        # The backward pass carries the hidden state's gradient between layers, and a trainable head's gradient.
        grad_hidden = hidden + max(0, trace.loss.change + first_input)
        snapshots = [
            MemorySnapshot(
                gradients=old_gradients,
                gathered=always_gathered + outside.trained,
                collectives=outside.gather_buffer,
                working=trace.start.rise,
            )
        ]
        for index, (layer, kind) in enumerate(zip(layers, self.proxy.kinds, strict=True)):
            traced = trace.layers[kind]
            gathered = gathered_before[index] + layer.gathered
            staged = max((self._staged(layers[near]) for near in offloaded & {index - 1, index, index + 1}), default=0)

            # The forward pass, while the next layer is prefetched.
            keeps_activations = index >= max(policy.recomputed, self.first_with_gradient)
            working = max(traced.forward.rise if keeps_activations else traced.no_grad_peak, staged)
            if self.shards == 1:
                working = max(working, layer.trained)
            snapshots.append(
                MemorySnapshot(
                    gradients=old_gradients,
                    activations=activations_before[index] + hidden,
                    gathered=gathered,
                    collectives=sum(each.gather_buffer for each in layers[index : index + 2]),
                    working=working,
                )
            )
            if index < self.first_with_gradient:
                continue

            # The backward pass, while the previous layer is prefetched and the next layer is reduced.
            activations = activations_before[index] - first_input
            if index - 1 in activations_offloaded:
                activations += saved[index - 1]
            prefetched = layers[index - 1].gather_buffer if index > 0 and reshards[index - 1] else 0
            being_reduced = next((each.gradient for each in layers[index + 1 :] if each.gradient), 0)
            working = max(traced.kept + traced.backward.rise, saved[index] + staged)
            if index < policy.recomputed:
                if config.reentrant_checkpointing:
                    working += 2 * hidden
                again = traced.forward if config.reentrant_checkpointing else traced.recompute
                working = max(working, again.rise + hidden)
            backward = MemorySnapshot(
                gradients=gradients_from(index + 1),
                activations=activations,
                gathered=gathered,
                collectives=prefetched + being_reduced,
                working=grad_hidden + working,
            )
            # The reduction of this layer's gradients.
            working = grad_hidden + self._reducing(layer, max(0, traced.backward.change + traced.kept))
            reducing = replace(backward, gathered=gathered_before[index], collectives=prefetched, working=working)
            snapshots += [backward, reducing]

        loss = MemorySnapshot(
            gradients=old_gradients,
            activations=activations_before[-1] + hidden,
            gathered=gathered_before[-1],
            collectives=layers[-1].gather_buffer,
            working=trace.loss.rise,
        )
        embedding_backward = MemorySnapshot(
            gradients=gradients_from(0),
            activations=trace.start.change,
            gathered=always_gathered,
            collectives=layers[0].gradient,
            working=grad_hidden + trace.end.rise,
        )
        root_reduction = MemorySnapshot(
            gradients=gradients_from(0),
            activations=trace.start.change + hidden,
            gathered=always_gathered - outside.gathered,
            working=self._reducing(outside, outside.gathered),
        )
        return [*snapshots, loss, embedding_backward, root_reduction]

    def _reducing(self, group: GroupSizes, own_gradient: int) -> int:
        """Returns the bytes of a reduction: an fp32 gradient buffer, the last gradient, and this rank's part."""
        return group.gradient + max(own_gradient, group.gradient // self.shards + group.last_gradient)

    def _staged(self, group: GroupSizes) -> int:
        """Returns the bytes of an offloaded shard on its way into FSDP's buffer."""
        frozen = group.frozen if self.shards > 1 else 0
        return frozen + group.trained * 3 // 2

    def _loading(self) -> int:
        largest = max((math.prod(kind.shape) for kind in self.proxy.weight_kinds), default=0)
        return (quantizer_of(self._model) or QuantizedLinear).loading_bytes(largest, bool(self.machine.gpu_memory))

    def _saving(self) -> int:
        """Returns the RAM for saving. An adapter is written in one piece, and anything else a file at a time."""
        if not self.config.save_model:
            return 0
        return self.trainable_bytes if recipe_of(self._model).adapter else min(self.trainable_bytes, MAX_SHARD_BYTES)

    def _cpu_needs(self, peak: dict[str, int], offloaded: dict[str, int]) -> dict[str, int]:
        """Returns the needs of a run on the CPU, whose device memory is RAM too."""
        per_rank = {name: size for name, size in peak.items() if name not in ALLOWANCES} | offloaded
        # What the heap holds between tensors, and gloo's own copy of a layer.
        per_rank["allocator_pools"] = (peak["activations"] + peak["working"]) // 4 + self.layers[-1].gather_buffer
        per_rank["processes"] = CPU_PROCESS
        host = {name: size * self.machine.local_ranks for name, size in per_rank.items()}
        freed_by_then = sum(host[name] for name in ("gradients", "activations", "working"))
        return host | {"launcher": LAUNCHER, "saving": max(0, self._saving() - freed_by_then)}
