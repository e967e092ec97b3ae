"""Runs an MoE's experts where they lie. All ranks have the same tokens, so they only add up their experts' outputs."""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise

import torch
from torch import Tensor

from fsdpqlora.generation.peers import Peers
from fsdpqlora.generation.swaps import Swaps
from fsdpqlora.kernels.grouped_reference import Groups
from fsdpqlora.model.experts.layer import Experts
from fsdpqlora.model.parallel.placement import Slot
from fsdpqlora.weights.cache.file import CachedTensor
from fsdpqlora.weights.lazy import read_full

SMALL_TENSORS = ("nested_scales", "nested_offset")  # one copy of all experts' values is quicker than a copy for each


class LocalExperts:
    """Replaces the experts' `forward`. Of `offloaded` experts, it fetches only those that the tokens are routed to."""

    def __init__(self, experts: Experts, peers: Peers, offloaded: dict[Slot, Tensor | CachedTensor]) -> None:
        self._experts = experts
        self._peers = peers
        self._offloaded = offloaded

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts = self._experts
        own = experts.own
        x = hidden_states.to(experts.compute_dtype)
        tokens, top_k = top_k_index.shape
        # Choices of this rank's experts come first, in the order of their experts.
        chosen, choices = ((top_k_index.flatten() - own.start) % experts.layout.num_experts).sort(stable=True)
        offsets = torch.searchsorted(chosen, torch.arange(len(own) + 1, device=x.device), out_int32=True)
        bounds = self._read(offsets, len(choices))
        by_choice = x.new_zeros(tokens * top_k, x.shape[1])  # summing this needs no atomic additions
        if count := bounds[-1]:
            choices = choices[:count]
            weights = top_k_weights.flatten().index_select(0, choices)[:, None].to(x.dtype)
            with Swaps() as swaps:
                for slot, source in self._offloaded.items():
                    routed = [range(len(own))] if slot.name in SMALL_TENSORS else _routed(bounds)
                    swaps.weight(slot, _fetch(source, list(routed), len(own), x.device))
                rows = experts.run_rows(x.index_select(0, choices // top_k), weights, chosen[:count], Groups(offsets))
            by_choice.index_copy_(0, choices, rows)
        out = by_choice.view(tokens, top_k, -1).sum(1, dtype=x.dtype)
        if len(own) < experts.layout.num_experts:
            self._peers.all_reduce(out)
        if (bias := experts.down_bias(x, top_k_index, top_k_weights)) is not None:
            out += bias
        return out.to(hidden_states.dtype)

    def _read(self, offsets: Tensor, choices: int) -> list[int]:
        """Waits for the device. A pass without real values spreads an assumed load over all experts instead."""
        if self._peers.assumed_load is None:
            return offsets.tolist()
        rows = min(choices, math.ceil(self._peers.assumed_load * choices / self._peers.size))
        return [rows * expert // (len(offsets) - 1) for expert in range(len(offsets))]


def _routed(bounds: list[int]) -> Iterator[range]:
    """Yields the runs of consecutive experts that have rows."""
    first = 0
    for has_rows, run in groupby(start < stop for start, stop in pairwise(bounds)):
        count = len(list(run))
        if has_rows:
            yield range(first, first + count)
        first += count


def _fetch(source: Tensor | CachedTensor, runs: list[range], experts: int, device: torch.device) -> Tensor:
    """Returns a tensor for all experts, in which only those of the `runs` have their values."""
    target = torch.empty(source.shape, dtype=source.dtype, device=device)
    each = source.shape[0] // experts
    for run in runs:
        first, count = run.start * each, len(run) * each
        part = source[first : first + count] if isinstance(source, Tensor) else read_full(source.rows(first, count))
        target[first : first + count].copy_(part, non_blocking=True)
    return target
