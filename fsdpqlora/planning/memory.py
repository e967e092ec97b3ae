"""Adds up a rank's memory through a step, layer by layer, from the sample's weights and its trace."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ..config import Config, recipe_of
from ..model.blocks import movable_layers
from ..model.model_format import FILE_BYTES
from ..model.placement import Placement
from ..model.quantize import quantizer_of
from ..model.quantized import QuantizedLinear
from ..world import count_shards
from .machine import GIB, Machine
from .meter import allocated
from .sample import Sample, Weight, Weights
from .trace import Trace

# Python with torch and transformers, and on a GPU the libraries' code. The GPU's figure is assumed.
GPU_PROCESS, CPU_PROCESS, LAUNCHER = int(3.0 * GIB), int(0.9 * GIB), int(0.6 * GIB)
FRAGMENTS = int(0.3 * GIB)  # what the allocator holds between tensors, and the libraries' workspaces
SMALL_TENSORS = 2**24  # the batch, the optimizer's counters, the gradients' norms
# Copies of the trainable weights: those that the optimizer keeps, and those that it makes in passing.
OPTIMIZER_COPIES = {"adamw": (2, 0), "adam": (2, 0), "sgd": (0, 1), "adadelta": (2, 3)}
ALLOWANCES = ("allocator_pools", "cuda_context")


@dataclass(frozen=True)
class Needs:
    """Bytes, by what they are for."""

    gpu: dict[str, int]  # of each, at its peak
    host: dict[str, int]  # of one machine


class Moment(NamedTuple):
    """What comes and goes during a step, at a point where the peak may lie."""

    gradients: int = 0
    activations: int = 0
    gathered: int = 0
    arriving: int = 0  # buffers of gathers, and of reductions
    working: int = 0


def _pinned(size: int) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << (size - 1).bit_length() if size else 0


class Group:
    """The sizes of a layer's weights, or of those outside the layers, on one rank."""

    def __init__(self, weights: Weights, shards: int, ranks: int, cast_itemsize: int, is_layer: bool) -> None:
        def own(some: list[Weight], shards: int = shards) -> int:
            return sum(allocated(weight.shard_bytes(shards)) for weight in some)

        self.frozen = own(weights.frozen, shards if is_layer else 1)
        self.trained, self.adapters, self.buffers = own(weights.trained), own(weights.adapters), weights.buffer_bytes
        self.pinned_frozen, self.pinned_trained = (
            sum(_pinned(weight.shard_bytes(shards)) for weight in some) for some in (weights.frozen, weights.trained)
        )
        in_fsdp = self.adapters * (ranks > 1)
        self.gradient = (self.trained + in_fsdp) * shards  # in fp32, before FSDP reduces it
        self.last_gradient = sum(weight.rows * weight.row_values for weight in weights.trained[-1:]) * cast_itemsize
        # The whole copy that FSDP makes to compute with.
        self.gathered = (self.frozen * (shards > 1 and is_layer) + in_fsdp + self.trained * cast_itemsize // 4) * shards
        self.arriving = self.gathered * (shards > 1)  # the buffer into which it is gathered first


class MemoryModel:
    def __init__(self, sample: Sample, config: Config, machine: Machine) -> None:
        self._sample, self._config, self._machine = sample, config, machine
        self.shards = count_shards(config.sharding_strategy, machine.ranks, machine.local_ranks)
        shape = (self.shards, machine.ranks, sample.blueprint.precision.frozen.itemsize)
        groups = {kind: Group(weights, *shape, is_layer=True) for kind, weights in sample.layers.items()}
        self.layers, self.outside = [groups[kind] for kind in sample.kinds], Group(sample.outside, *shape, False)
        self.movable = movable_layers([bool(layer.trained) for layer in self.layers])
        # No gradient flows through the layers before the first that trains, and they keep nothing.
        trains = [bool(group.trained or group.adapters) for group in (self.outside, *self.layers)]
        self.first_with_gradient = 0 if config.reentrant_checkpointing else max(0, trains.index(True) - 1)
        self.trainable_bytes = self.shards * sum(each.trained + each.adapters for each in (self.outside, *self.layers))

    def needs(self, trace: Trace, placement: Placement, accumulates: bool) -> Needs:
        machine, layers, outside = self._machine, self.layers, self.outside
        away = set(placement.offloaded_layers(self.movable))
        stay = [layer for index, layer in enumerate(layers) if index not in away]
        moved = [layers[index] for index in away]
        (stay if stay or not recipe_of(self._config).trains_all else moved).append(outside)
        trained = sum(group.trained for group in stay) + sum(layer.adapters for layer in layers)
        kept_copies, passing_copies = OPTIMIZER_COPIES[self._config.optimizer.removeprefix("fused_")]
        steady = {
            "frozen_layers": sum(group.frozen for group in stay if group is not outside),
            "embedding_and_head": outside.frozen,
            "trainable_weights": trained,
            "optimizer_state": kept_copies * trained,
        }
        steady["frozen_layers"] += sum(group.buffers for group in (outside, *layers))
        gradients = [layer.adapters + layer.trained * (index not in away) for index, layer in enumerate(layers)]
        held = self._held(trace, placement)
        moments = self._moments(trace, placement, held, away, gradients, trained, accumulates)
        moments.append(Moment(trained, working=passing_copies * trained))
        moments.append(Moment(working=self._loading() - steady["optimizer_state"]))
        top = max(moments, key=sum)
        peak = {"gradients": top.gradients, "activations": top.activations}
        peak |= {"gathered_layers": top.gathered + top.arriving, "working": top.working + SMALL_TENSORS}

        # FSDP gathers and reduces on streams of its own. Each stream's pool keeps the most that it has ever held.
        reduced = trained * any(layer.gradient for layer in layers)
        aside = reduced + max(each.arriving for each in moments) + max(map(self._staged, moved), default=0)
        computing = max(sum(each) - each.arriving - each.gradients * bool(reduced) for each in moments)
        pools = computing + aside - sum(top) + FRAGMENTS
        gpu = steady | peak | {"allocator_pools": pools, "cuda_context": machine.context}
        offloaded = [held[index] for index in placement.activation_layers(len(layers))]
        if machine.gpu is None:
            return Needs({}, self._all_on_the_host(gpu, moved, sum(offloaded), kept_copies))
        recomputed = placement.recomputed == len(layers)  # or else a layer keeps many tensors, whose buffers grow
        each = {
            "offloaded_layers": sum(g.pinned_frozen + 2 * g.pinned_trained + kept_copies * g.trained for g in moved),
            "offloaded_activations": sum(_pinned(size) if recomputed else 4 * size for size in offloaded),
            "processes": GPU_PROCESS,
        }
        host = {name: size * machine.local_ranks for name, size in each.items()}
        return Needs(gpu, host | {"launcher": LAUNCHER, "saving": self._saving()})

    def _held(self, trace: Trace, placement: Placement) -> list[int]:
        """By each layer, from the one pass to the other."""
        return [
            0
            if index < self.first_with_gradient
            else trace.hidden
            if index < placement.recomputed
            else trace.layers[kind].kept
            for index, kind in enumerate(self._sample.kinds)
        ]

    def _moments(
        self,
        trace: Trace,
        placement: Placement,
        held: list[int],
        away: set[int],
        gradients: list[int],
        all_gradients: int,
        accumulates: bool,
    ) -> list[Moment]:
        config, layers, outside, hidden = self._config, self.layers, self.outside, trace.hidden
        leaving = set(placement.activation_layers(len(layers)))
        below = [0, *accumulate(0 if index in leaving else size for index, size in enumerate(held))]
        stays_gathered = config.sharding_strategy.endswith("shard_grad_op")
        gathered_below = [0, *accumulate(layer.gathered * stays_gathered for layer in layers)]
        if accumulates and config.no_sync:  # FSDP then holds them whole
            gradients = [layer.gradient or own for layer, own in zip(layers, gradients, strict=True)]
            all_gradients = sum(gradients) + outside.gradient
        above = [*accumulate(reversed(gradients), initial=0)][::-1]
        earlier = all_gradients if accumulates else 0
        replicated = self.shards < self._machine.ranks  # FSDP then keeps each all-reduce's result until the pass ends
        streamed = sorted(layers[index].frozen for index in away if self.shards == 1)[-2:]
        always = outside.gathered + sum(streamed)
        base, carried = trace.start.change, hidden + max(0, trace.loss.change)

        moments = [Moment(earlier, 0, always + outside.trained, outside.arriving, trace.start.rise)]
        for index, (layer, kind) in enumerate(zip(layers, self._sample.kinds, strict=True)):
            traced, gathered = trace.layers[kind], always + gathered_below[index] + layer.gathered
            later, before = layers[min(index + 1, len(layers) - 1)], layers[max(index - 1, 0)]
            staged = max((self._staged(layers[near]) for near in away & {index - 1, index, index + 1}), default=0)
            keeps = index >= max(placement.recomputed, self.first_with_gradient)
            rise = max(traced.forward.rise if keeps else traced.passing, staged, layer.trained * (self.shards == 1))
            arriving = layer.arriving + later.arriving * (index + 1 < len(layers))
            moments.append(Moment(earlier, base + below[index] + hidden, gathered, arriving, rise))
            if index < self.first_with_gradient:
                continue
            grown = earlier + above[index + 1] if replicated else max(earlier, above[index + 1])
            level = base + below[index] + (held[index - 1] if index - 1 in leaving else 0)
            arriving = before.arriving * (index > 0 and not stays_gathered)
            reducing = next((each.gradient for each in layers[index + 1 :] if each.gradient), 0)
            working = max(traced.kept + traced.backward.rise, held[index] + staged)
            if index < placement.recomputed:
                working = max(working + 2 * hidden * config.reentrant_checkpointing, traced.forward.rise + hidden)
            moments.append(Moment(grown, level, gathered, arriving + reducing, carried + working))
            working = carried + self._reducing(layer, max(0, traced.backward.change + traced.kept))
            moments.append(Moment(grown, level, gathered - layer.gathered, arriving, working))
        gathered = always + gathered_below[-1]
        moments.append(Moment(earlier, base + below[-1] + hidden, gathered, layers[-1].arriving, trace.loss.rise))
        grown = earlier + above[0] if replicated else max(earlier, above[0])
        moments.append(Moment(grown, base, always, layers[0].gradient, carried + trace.end.rise))
        working = self._reducing(outside, outside.gathered)
        moments.append(Moment(grown, base + hidden, always - outside.gathered, 0, working))
        return moments

    def _reducing(self, group: Group, own_gradient: int) -> int:
        """The gradients are copied into an fp32 buffer and all but the last freed. Then this rank's part arrives."""
        return group.gradient + max(own_gradient, group.gradient // self.shards + group.last_gradient)

    def _staged(self, group: Group) -> int:
        """An offloaded shard on its way into FSDP's buffer."""
        return group.frozen * (self.shards > 1) + group.trained * 3 // 2

    def _loading(self) -> int:
        largest = max((rows * columns for (rows, columns), *_ in self._sample.weight_kinds), default=0)
        return (quantizer_of(self._config) or QuantizedLinear).loading_bytes(largest, bool(self._machine.gpu))

    def _saving(self) -> int:
        """An adapter is written in one piece, and anything else a file at a time."""
        whole = self.trainable_bytes * self._config.save_model
        return whole if recipe_of(self._config).adapter else min(whole, FILE_BYTES)

    def _all_on_the_host(self, peak: dict[str, int], moved: list[Group], offloaded: int, copies: int) -> dict[str, int]:
        each = {name: size for name, size in peak.items() if name not in ALLOWANCES}
        each["offloaded_layers"] = sum(group.frozen + (2 + copies) * group.trained for group in moved)
        each["offloaded_activations"] = offloaded
        # What the heap holds between tensors, and gloo's own copy of a layer.
        each["allocator_pools"] = (peak["activations"] + peak["working"]) // 4 + self.layers[-1].arriving
        host = {name: size * self._machine.local_ranks for name, size in (each | {"processes": CPU_PROCESS}).items()}
        passing = sum(host[name] for name in ("gradients", "activations", "working"))  # gone when the result is saved
        return host | {"launcher": LAUNCHER, "saving": max(0, self._saving() - passing)}
