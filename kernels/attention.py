"""Causal attention over all of a row's documents in one call, by torch's FlashAttention."""

import torch
from torch import Tensor


def can_attend(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]  # wider heads have no backward pass on some consumer cards
    return query.dtype != torch.float32 and width == value.shape[-1] and width % 8 == 0 and width <= 128


def attend(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, scale: float, window: int | None
) -> Tensor:
    """Takes and returns [tokens, heads, width]. Document i is `offsets[i]` to `offsets[i + 1]`, in int32.

    This is the operator behind `torch.nn.attention.varlen`, which in torch 2.11 does not share keys between heads.
    """
    left = window - 1 if window and window < longest else -1
    return torch.ops.aten._flash_attention_forward(
        *(states if states.stride(-1) == 1 else states.contiguous() for states in (query, key, value)),
        *(offsets, offsets, longest, longest),
        dropout_p=0.0,
        is_causal=left < 0,
        return_debug_mask=False,
        scale=scale,
        window_size_left=left,
        window_size_right=0,
    )[0]
