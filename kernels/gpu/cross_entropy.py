"""Computes cross-entropy in Triton, and overwrites the logits with their gradient.

One program takes one row of logits [tokens, vocab_size], in two sweeps:

    z = cap * tanh(scale * logits / cap), or scale * logits without a cap
    loss = logsumexp(z) - z[target]
    grad_logits = (softmax(z) - onehot(target)) * scale * (1 - (z / cap)**2)
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# The interpreter cannot call `tl.max` or `tl.sum`, and `tl.reduce` is fast there only with their combine functions.
from triton.language.standard import _elementwise_max, _sum_combine

TILE = 4096
WARPS = 8


@triton.jit
def _scale_and_cap(raw: tl.tensor, scale: float, cap: float, CAPPED: tl.constexpr) -> tl.tensor:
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
    row = logits + token * VOCABULARY
    target = tl.load(targets + token)
    # Each lane keeps its own running maximum and sum, so that the loop needs no reduction.
    row_max = tl.full((TILE,), -1e30, tl.float32)
    sum_exp = tl.full((TILE,), 0.0, tl.float32)
    target_logit = tl.full((TILE,), 0.0, tl.float32)
    for first in range(0, VOCABULARY, TILE):
        column = first + tl.arange(0, TILE)
        values = _scale_and_cap(tl.load(row + column, mask=column < VOCABULARY, other=0.0), scale, cap, CAPPED)
        target_logit += tl.where(column == target, values, 0.0)
        new_max = tl.where((column < VOCABULARY) & (values > row_max), values, row_max)
        sum_exp = sum_exp * tl.exp(row_max - new_max) + tl.exp(tl.where(column < VOCABULARY, values - new_max, -1e30))
        row_max = new_max
    max_logit = tl.reduce(row_max, 0, _elementwise_max)
    log_sum_exp = tl.log(tl.reduce(sum_exp * tl.exp(row_max - max_logit), 0, _sum_combine))
    tl.store(losses + token, log_sum_exp + (max_logit - tl.reduce(target_logit, 0, _sum_combine)))
    for first in range(0, VOCABULARY, TILE):
        column = first + tl.arange(0, TILE)
        values = _scale_and_cap(tl.load(row + column, mask=column < VOCABULARY, other=0.0), scale, cap, CAPPED)
        grad_logits = (
            tl.exp(tl.minimum(values - max_logit, 0.0) - log_sum_exp) - tl.where(column == target, 1.0, 0.0)
        ) * scale
        if CAPPED:
            grad_logits *= 1 - (values / cap) * (values / cap)
        tl.store(row + column, grad_logits.to(logits.dtype.element_ty), mask=column < VOCABULARY)


def cross_entropy(logits: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    tokens, vocab_size = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    cross_entropy_kernel[(tokens,)](
        logits, targets, losses, float(scale), float(cap or 1), vocab_size, TILE, bool(cap), num_warps=WARPS
    )
    return losses
