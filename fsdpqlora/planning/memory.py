"""Adds up a rank's memory through a step, layer by layer, from the sample's weights and its trace."""

from dataclasses import dataclass
from itertools import accumulate

from ..config import Config, recipe_of
from ..model.blocks import movable_layers
from ..model.hqq import SOLVED_AT_ONCE
from ..model.model_format import FILE_BYTES
from ..model.placement import Placement
from ..world import count_shards
from .machine import GIB, Machine
from .meter import allocated
from .sample import Sample, Weight, Weights
from .trace import Trace

# Python with torch and transformers, and on a GPU the libraries' code. docs/memory.md has their measurements.
GPU_PROCESS, CPU_PROCESS, LAUNCHER = int(3.0 * GIB), int(0.9 * GIB), int(0.6 * GIB)
FRAGMENTS = int(0.3 * GIB)  # what the allocator holds between tensors, and the libraries' workspaces
# Copies of the trainable weights: those that the optimizer keeps, and those that it makes in passing.
OPTIMIZER_COPIES = {"adamw": (2, 0), "adam": (2, 0), "sgd": (0, 1), "adadelta": (2, 3)}
ALLOWANCES = ("allocator_pools", "cuda_context")


@dataclass(frozen=True)
class Needs:
    """Bytes, by what they are for."""

    gpu: dict[str, int]  # of each, at its peak
    host: dict[str, int]  # of one machine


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
        (stay if stay or recipe_of(self._config).method != "full" else moved).append(outside)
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
        moments.append((trained, 0, 0, passing_copies * trained))
        moments.append((0, 0, 0, self._loading() - steady["optimizer_state"]))
        peak = dict(zip(("gradients", "activations", "gathered_layers", "working"), max(moments, key=sum), strict=True))

        # Each stream has its own pool, which keeps the most that it has ever held.
        in_side_pools = max(layer.arriving for layer in layers) + max((self._staged(g) for g in moved), default=0)
        in_side_pools += max(0, trained - peak["gradients"]) * any(layer.gradient for layer in layers)
        gpu = steady | peak | {"allocator_pools": in_side_pools + FRAGMENTS, "cuda_context": machine.context}
        offloaded = [held[index] for index in placement.activation_layers(len(layers))]
        if machine.gpu is None:
            return Needs({}, self._all_on_the_host(gpu, moved, sum(offloaded), kept_copies))
        recomputed = placement.recomputed == len(layers)  # or else a layer keeps many tensors, each rounded by itself
        each = {
            "offloaded_layers": sum(g.pinned_frozen + 2 * g.pinned_trained + kept_copies * g.trained for g in moved),
            "offloaded_activations": sum(_pinned(size) if recomputed else 2 * size for size in offloaded),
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
    ) -> list[tuple[int, int, int, int]]:
        """The gradients, activations, gathered layers and working memory wherever the peak may lie."""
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
        streamed = sorted(layers[index].frozen for index in away if self.shards == 1)[-2:]
        always = outside.gathered + sum(streamed)
        base, carried = trace.start.change, hidden + max(0, trace.loss.change)

        moments = [(earlier, 0, always + outside.arriving + outside.trained, trace.start.rise)]
        for index, (layer, kind) in enumerate(zip(layers, self._sample.kinds, strict=True)):
            traced, gathered = trace.layers[kind], always + gathered_below[index] + layer.gathered
            later, before = layers[min(index + 1, len(layers) - 1)], layers[max(index - 1, 0)]
            buffers = gathered + layer.arriving + later.arriving
            staged = max((self._staged(layers[near]) for near in away & {index - 1, index, index + 1}), default=0)
            rise = max(traced.forward.rise, staged, layer.trained * (self.shards == 1))
            moments.append((earlier, base + below[index] + hidden, buffers, rise))
            if index < self.first_with_gradient:
                continue
            grown = max(earlier, above[index + 1])
            level = base + below[index] + (held[index - 1] if index - 1 in leaving else 0)
            buffers = gathered + before.arriving * (not stays_gathered) + later.gradient
            working = max(traced.kept + traced.backward.rise, held[index] + staged)
            if index < placement.recomputed:
                working = max(working + 2 * hidden * config.reentrant_checkpointing, traced.forward.rise + hidden)
            moments.append((grown, level, buffers, carried + working))
            # Its gradient, that again in fp32 for the reduction, and this rank's part of the result.
            reducing = layer.gradient + layer.gradient // self.shards + layer.gradient * (self.shards == 1)
            own_gradient = max(0, traced.backward.change + traced.kept)
            moments.append((grown, level, buffers - layer.gathered, carried + own_gradient + reducing))
        buffers = always + gathered_below[-1] + layers[-1].arriving
        moments.append((earlier, base + below[-1] + hidden, buffers, trace.loss.rise))
        reducing = outside.gradient + outside.gradient // self.shards + outside.gradient * (self.shards == 1)
        ending = carried + max(trace.end.rise + outside.gathered, outside.gathered // 2 + reducing)
        moments.append((max(earlier, above[0]), base, always + layers[0].gathered + layers[0].gradient, ending))
        return moments

    def _staged(self, group: Group) -> int:
        """An offloaded shard on its way into FSDP's buffer."""
        return group.frozen * (self.shards > 1) + group.trained * 3 // 2

    def _loading(self) -> int:
        largest = max((rows * columns for (rows, columns), *_ in self._sample.weight_kinds), default=0)
        if recipe_of(self._config).quantizer == "hqq":
            return 28 * min(largest, SOLVED_AT_ONCE) + 2 * largest
        return largest // 4 + 16 * min(largest, 2**22)

    def _saving(self) -> int:
        """An adapter is written in one piece, and anything else a file at a time."""
        whole = self.trainable_bytes * self._config.save_model
        return whole if recipe_of(self._config).uses_adapters else min(whole, FILE_BYTES)

    def _all_on_the_host(self, peak: dict[str, int], moved: list[Group], offloaded: int, copies: int) -> dict[str, int]:
        each = {name: size for name, size in peak.items() if name not in ALLOWANCES}
        each["offloaded_layers"] = sum(group.frozen + (2 + copies) * group.trained for group in moved)
        each["offloaded_activations"] = offloaded
        # What the heap holds between tensors, and gloo's own copy of a layer.
        each["allocator_pools"] = (peak["activations"] + peak["working"]) // 4 + self.layers[-1].arriving
        host = {name: size * self._machine.local_ranks for name, size in (each | {"processes": CPU_PROCESS}).items()}
        passing = sum(host[name] for name in ("gradients", "activations", "working"))  # gone when the result is saved
        return host | {"launcher": LAUNCHER, "saving": max(0, self._saving() - passing)}
