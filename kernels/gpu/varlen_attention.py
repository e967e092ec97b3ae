"""Computes causal attention over all packed documents in one call, with torch's FlashAttention."""

from typing import Any

import torch
from torch import Tensor


def can_attend(query: Tensor, value: Tensor) -> bool:
    head_dim = query.shape[-1]  # wider heads have no backward pass on some consumer cards
    return query.dtype != torch.float32 and head_dim == value.shape[-1] and head_dim % 8 == 0 and head_dim <= 128


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    scale: float,
    window: int | None,
    slice_tokens: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes and returns [tokens, heads, head_dim]. Document i is `cu_seqlens[i]` to `cu_seqlens[i + 1]`, in int32.

    This is the operator behind `torch.nn.attention.varlen`, which in torch 2.11 does not share keys between heads.
    """
    query, key, value = (states if states.stride(-1) == 1 else states.contiguous() for states in (query, key, value))
    window_left = window - 1 if window and window < max_seqlen else -1
    options = {
        "cum_seq_q": cu_seqlens,
        "cum_seq_k": cu_seqlens,
        "max_q": max_seqlen,
        "max_k": max_seqlen,
        "dropout_p": 0.0,
        "is_causal": window_left < 0,
        "scale": scale,
        "window_size_left": window_left,
        "window_size_right": 0,
    }
    tokens, key_heads, _ = key.shape
    at_once = max(1, key_heads * slice_tokens // tokens) if 0 < slice_tokens < tokens else key_heads
    if at_once < key_heads or sinks is not None:
        return _ByHeads.apply(query, key, value, sinks, options, at_once)
    return torch.ops.aten._flash_attention_forward(query, key, value, return_debug_mask=False, **options)[0]


class _ByHeads(torch.autograd.Function):
    """Attends with a few key heads at a time, and the query heads that share them. Heads are independent.

    FlashAttention's backward pass takes up to four times the queries' size as workspace, and fewer heads need less.
    The queries' gradient overwrites the output.

    A sink [heads] joins the softmax's denominator. FlashAttention's backward pass is still correct with these values:

        logsumexp' = logaddexp(logsumexp, sink)
        out' = out * exp(logsumexp - logsumexp')
        grad_sink = -sum over tokens of exp(sink - logsumexp') * (grad_out . out')
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, options: dict[str, Any], at_once: int
    ) -> Tensor:
        sharing = query.shape[1] // key.shape[1]
        firsts = range(0, key.shape[1], at_once)
        ctx.groups = [
            (slice(first * sharing, (first + at_once) * sharing), slice(first, first + at_once)) for first in firsts
        ]
        ctx.options = options
        out = query.new_empty(query.shape)
        states = []
        for heads, key_heads in ctx.groups:
            out[:, heads], logsumexp, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
                query[:, heads].contiguous(),
                key[:, key_heads].contiguous(),
                value[:, key_heads].contiguous(),
                return_debug_mask=False,
                **options,
            )
            if sinks is not None:
                with_sink = torch.logaddexp(logsumexp, sinks[heads, None].float())  # [heads, tokens]
                out[:, heads].mul_((logsumexp - with_sink).exp_().T[..., None])
                logsumexp = with_sink
            states += [logsumexp, rng_state, unused]
        ctx.save_for_backward(query, key, value, sinks, out, *states)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, *states = ctx.saved_tensors
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            shares = (sinks[:, None].float() - torch.cat(states[::3])).exp_()
            grad_sinks = -(shares.T * (grad_out * out).sum(2, dtype=torch.float32)).sum(0)
        grad_q = out.detach()  # whatever else has saved the output is done with it by now
        grad_k = key.new_empty(key.shape)
        grad_v = value.new_empty(value.shape)
        for index, (heads, key_heads) in enumerate(ctx.groups):
            logsumexp, rng_state, unused = states[3 * index : 3 * index + 3]
            grad_q[:, heads], grad_k[:, key_heads], grad_v[:, key_heads] = torch.ops.aten._flash_attention_backward(
                grad_out[:, heads].contiguous(),
                query[:, heads].contiguous(),
                key[:, key_heads].contiguous(),
                value[:, key_heads].contiguous(),
                out[:, heads].contiguous(),
                logsumexp,
                rng_state=rng_state,
                unused=unused,
                **ctx.options,
            )
        return grad_q, grad_k, grad_v, grad_sinks, None, None
