"""Causal attention over short documents on a CPU, by `c/attention.c`.

On a short document torch's fused operator also computes the half that is masked. Here a strip of queries meets only the
keys up to its own end.
"""

from ctypes import Structure, byref, c_float, c_long, c_void_p
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .avx2 import address, library

SHORT = 512  # tokens. The gain narrows with the length, and torch's operator can use AVX-512


class _Attention(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("query", "key", "value", "gradient", "out", "by_key", "by_value")),
        *((name, c_long) for name in ("tokens", "heads", "width", "key_heads")),
        ("scale", c_float),
    )


def can_attend_short(query: Tensor, key: Tensor, value: Tensor, lengths: tuple[int, ...], scale: float) -> bool:
    """If the average token's document is short."""
    tokens, heads, width = query.shape
    fits = key.shape == value.shape == (sum(lengths), key.shape[1], width) and heads % key.shape[1] == 0
    plain = all(states.dtype == torch.float32 for states in (query, key, value)) and len(key) == tokens and scale > 0
    return fits and plain and sum(length * length for length in lengths) <= SHORT * tokens


def attend_short(query: Tensor, key: Tensor, value: Tensor, lengths: tuple[int, ...], scale: float) -> Tensor:
    """Takes and returns [tokens, heads, width]."""
    return _ShortAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), lengths, scale)


class _ShortAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: tuple[int, ...], scale: float) -> Tensor:
        ctx.lengths, ctx.scale = lengths, scale
        ctx.save_for_backward(query, key, value)
        _run(ctx, query, key, value, out=(out := torch.empty_like(query)))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = (states.contiguous() for states in ctx.saved_tensors)
        by_query = torch.empty_like(query)
        by_key, by_value = parts = query.new_empty(2, query.shape[1], len(key), key.shape[2])
        _run(ctx, query, key, value, gradient=gradient.contiguous(), out=by_query, by_key=by_key, by_value=by_value)
        return by_query, *parts.unflatten(1, (key.shape[1], -1)).sum(2).transpose(1, 2), None, None


def _run(ctx: Any, query: Tensor, key: Tensor, value: Tensor, **others: Tensor) -> None:
    tensors = {name: address(tensor) for name, tensor in dict(query=query, key=key, value=value, **others).items()}
    tokens, heads, width = query.shape
    work = _Attention(**tensors, tokens=tokens, heads=heads, width=width, key_heads=key.shape[1], scale=ctx.scale)
    offsets = (c_long * (len(ctx.lengths) + 1))(*accumulate(ctx.lengths, initial=0))
    sizes = c_long(len(ctx.lengths)), c_long(max(ctx.lengths))
    if not library().attend(byref(work), offsets, *sizes, torch.get_num_threads()):
        raise MemoryError("there is no room for attention's scores")
