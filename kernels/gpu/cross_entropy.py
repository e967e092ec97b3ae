"""Cross-entropy that leaves its gradient in the place of the logits, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# What `tl.max` and `tl.sum` reduce by. The interpreter cannot call those two, and is fast only with these.
from triton.language.standard import _elementwise_max, _sum_combine

TILE, WARPS = 4096, 8


@triton.jit
def _shaped(raw: tl.tensor, scale: float, cap: float, CAPPED: tl.constexpr) -> tl.tensor:
    scaled = raw.to(tl.float32) * scale
    if CAPPED:
        scaled = cap - 2 * cap / (1 + tl.exp(2 * scaled / cap))  # cap * tanh(scaled / cap)
    return scaled


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    scale: float,
    cap: float,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * VOCABULARY, tl.load(targets + token)
    # Each lane keeps its own running maximum and sum, so that the loop needs no reduction.
    highest, total = tl.full((TILE,), -1e30, tl.float32), tl.full((TILE,), 0.0, tl.float32)
    chosen = tl.full((TILE,), 0.0, tl.float32)
    for first in range(0, VOCABULARY, TILE):
        column = first + tl.arange(0, TILE)
        values = _shaped(tl.load(row + column, mask=column < VOCABULARY, other=0.0), scale, cap, CAPPED)
        chosen += tl.where(column == target, values, 0.0)
        higher = tl.where((column < VOCABULARY) & (values > highest), values, highest)
        total = total * tl.exp(highest - higher) + tl.exp(tl.where(column < VOCABULARY, values - higher, -1e30))
        highest = higher
    top = tl.reduce(highest, 0, _elementwise_max)
    normalizer = tl.log(tl.reduce(total * tl.exp(highest - top), 0, _sum_combine))
    tl.store(losses + token, normalizer + (top - tl.reduce(chosen, 0, _sum_combine)))
    for first in range(0, VOCABULARY, TILE):
        column = first + tl.arange(0, TILE)
        values = _shaped(tl.load(row + column, mask=column < VOCABULARY, other=0.0), scale, cap, CAPPED)
        gradient = (tl.exp(tl.minimum(values - top, 0.0) - normalizer) - tl.where(column == target, 1.0, 0.0)) * scale
        if CAPPED:
            gradient *= 1 - (values / cap) * (values / cap)
        tl.store(row + column, gradient.to(logits.dtype.element_ty), mask=column < VOCABULARY)


def cross_entropy(logits: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    tokens, vocabulary = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    cross_entropy_kernel[(tokens,)](
        logits, targets, losses, float(scale), float(cap or 1), vocabulary, TILE, bool(cap), num_warps=WARPS
    )
    return losses
