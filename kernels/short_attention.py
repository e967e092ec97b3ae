"""Causal attention over short documents on a CPU, in batched matmuls.

torch's fused operator works out the probabilities again in the backward pass, and on a short document it also computes
the half that is masked. Here they are kept, and a strip of queries meets only the keys up to its own end.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

STRIP = 96  # tokens. With fewer, the calls cost more than the masked values do
SHORT = 6  # head widths. The probabilities then take about 4 times the queries' memory, within the plan's allowance


def are_short(lengths: tuple[int, ...], width: int) -> bool:
    """Whether the average token's document is."""
    return sum(length * length for length in lengths) <= SHORT * width * sum(lengths)


def attend_short(query: Tensor, key: Tensor, value: Tensor, lengths: tuple[int, ...], scale: float) -> Tensor:
    """Takes and returns [tokens, heads, width]."""
    return _KeptProbabilities.apply(query, key, value, lengths, scale)


class _KeptProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: tuple[int, ...], scale: float) -> Tensor:
        groups = query.shape[1] // key.shape[1]
        ctx.strips, ctx.scale = list(_strips(lengths, groups)), scale
        query, key, value = _folded(query, groups, scale), key.transpose(0, 1), value.transpose(0, 1)
        future = query.new_full((STRIP, STRIP), -torch.inf).triu_(1).repeat_interleave(groups, 0)
        kept, outputs = [], []
        for rows, seen in ctx.strips:
            scores = torch.bmm(query[:, rows], key[:, seen].mT)
            tokens = scores.shape[1] // groups
            scores[:, :, -tokens:].add_(future[: tokens * groups, :tokens])
            kept.append(torch.softmax(scores, -1, out=scores))
            outputs.append(torch.bmm(scores, value[:, seen]))
        ctx.save_for_backward(query, key, value, *kept)
        return _unfolded(outputs, groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        groups = gradient.shape[1] // len(key)
        gradient = _folded(gradient, groups, 1)
        by_query, by_key, by_value = [], key.new_zeros(key.shape), value.new_zeros(value.shape)
        for (rows, seen), probabilities in zip(ctx.strips, kept, strict=True):
            by_output = gradient[:, rows]
            by_value[:, seen].add_(torch.bmm(probabilities.mT, by_output))
            by_probabilities = torch.bmm(by_output, value[:, seen].mT)
            by_scores = torch.ops.aten._softmax_backward_data(by_probabilities, probabilities, -1, query.dtype)
            by_key[:, seen].add_(torch.bmm(by_scores.mT, query[:, rows]))
            by_query.append(torch.bmm(by_scores, key[:, seen]))
        return _unfolded(by_query, groups).mul_(ctx.scale), by_key.transpose(0, 1), by_value.transpose(0, 1), None, None


def _strips(lengths: tuple[int, ...], groups: int) -> Iterator[tuple[slice, slice]]:
    """Each one's folded rows, and the tokens that they see."""
    for start, end in pairwise(accumulate(lengths, initial=0)):
        count = -(-(end - start) // STRIP)
        for first, last in pairwise(start + (end - start) * index // count for index in range(count + 1)):
            yield slice(first * groups, last * groups), slice(start, last)


def _folded(states: Tensor, groups: int, scale: float) -> Tensor:
    """[key heads, tokens * groups, width]: the heads that share a key become rows of one matrix."""
    grouped = states.unflatten(1, (-1, groups)).transpose(0, 1)
    return torch.mul(grouped, scale, out=states.new_empty(grouped.shape)).flatten(1, 2)


def _unfolded(strips: list[Tensor], groups: int) -> Tensor:
    return torch.cat([strip.unflatten(1, (-1, groups)).transpose(0, 1) for strip in strips]).flatten(1, 2)
