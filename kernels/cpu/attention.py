"""Computes causal attention over short documents on a CPU, by `c/attention.c`.

On a short document torch's fused operator also computes the half that is masked. Here a strip of queries meets only the
keys up to its own end.
"""

from ctypes import Structure, byref, c_float, c_long, c_void_p
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.kernels.cpu.avx2 import address, library

SHORT = 512  # tokens. The gain narrows with the length, and torch's operator can use AVX-512


class _Attention(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("query", "key", "value", "grad_out", "out", "grad_key", "grad_value")),
        *((name, c_long) for name in ("tokens", "heads", "width", "key_heads")),
        ("scale", c_float),
    )


def can_attend_short(query: Tensor, key: Tensor, value: Tensor, seq_lens: tuple[int, ...], scale: float) -> bool:
    """Returns whether the kernel takes these tensors, and the average token's document is short."""
    tokens, heads, width = query.shape
    fits = key.shape == value.shape == (sum(seq_lens), key.shape[1], width) and heads % key.shape[1] == 0
    plain = all(states.dtype == torch.float32 for states in (query, key, value)) and len(key) == tokens and scale > 0
    return fits and plain and sum(length * length for length in seq_lens) <= SHORT * tokens


def attend_short(query: Tensor, key: Tensor, value: Tensor, seq_lens: tuple[int, ...], scale: float) -> Tensor:
    """Takes and returns [tokens, heads, head_dim]."""
    return _ShortAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), seq_lens, scale)


class _ShortAttention(torch.autograd.Function):
    """Computes, for each document and head, with P = softmax(scale * Q @ K.T) under a causal mask:

        out = P @ V                grad_V = P.T @ grad_out
        D = grad_out @ V.T         grad_S = scale * P * (D - sum(P * D, -1))
        grad_Q = grad_S @ K        grad_K = grad_S.T @ Q

    P is not kept: the backward pass computes it again.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, seq_lens: tuple[int, ...], scale: float) -> Tensor:
        ctx.seq_lens = seq_lens
        ctx.scale = scale
        ctx.save_for_backward(query, key, value)
        out = torch.empty_like(query)
        _run(ctx, query, key, value, out=out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = (states.contiguous() for states in ctx.saved_tensors)
        tokens, kv_heads, head_dim = key.shape
        grad_query = torch.empty_like(query)
        # Each query head first gets its own gradient of the keys and values that it shares with others.
        per_head = query.new_empty(2, query.shape[1], tokens, head_dim)
        grad_out = grad_out.contiguous()
        _run(ctx, query, key, value, grad_out=grad_out, out=grad_query, grad_key=per_head[0], grad_value=per_head[1])
        grad_key, grad_value = per_head.unflatten(1, (kv_heads, -1)).sum(2).transpose(1, 2)
        return grad_query, grad_key, grad_value, None, None


def _run(ctx: Any, query: Tensor, key: Tensor, value: Tensor, **others: Tensor) -> None:
    tensors = {name: address(tensor) for name, tensor in dict(query=query, key=key, value=value, **others).items()}
    tokens, heads, width = query.shape
    work = _Attention(**tensors, tokens=tokens, heads=heads, width=width, key_heads=key.shape[1], scale=ctx.scale)
    cu_seqlens = (c_long * (len(ctx.seq_lens) + 1))(*accumulate(ctx.seq_lens, initial=0))
    sizes = c_long(len(ctx.seq_lens)), c_long(max(ctx.seq_lens))
    if not library().attend(byref(work), cu_seqlens, *sizes, torch.get_num_threads()):
        raise MemoryError("there is no room for attention's scores")
