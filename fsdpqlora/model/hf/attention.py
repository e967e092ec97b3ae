"""Causal attention over a flat row of documents, none of which sees another. No mask of the whole row is built."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ..kernels.attention import attend, can_attend
from ..kernels.short_attention import attend_short, can_attend_short

FLAT_ATTENTION = "fsdpqlora_documents"
HARMLESS = ("position_ids", "cache_position")
# All but cuDNN, which builds a new plan for every length that it meets.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]


@dataclass(frozen=True)
class Rows:
    lengths: tuple[int, ...]
    offsets: Tensor | None = None  # where each starts and the last ends, if FlashAttention may take all at once
    short_attention: bool = False  # whether that kernel is at hand


def document_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    rows: Rows,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and returns [1, tokens, heads, width], as transformers expects."""
    others["attention_mask"] = attention_mask
    if unknown := [name for name, other in others.items() if isinstance(other, Tensor) and name not in HARMLESS]:
        raise NotImplementedError(f"the model's attention also takes {unknown[0]}")  # such as sinks, or a bias
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, the rotation leaves them in fp32
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if not (softcap or dropout):
        q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        longest = max(rows.lengths)
        if rows.offsets is not None and can_attend(query, value):
            return attend(q, k, v, rows.offsets, longest, scale, sliding_window)[None], None
        sees_all = (sliding_window or longest) >= longest
        if rows.short_attention and sees_all and can_attend_short(q, k, v, rows.lengths, scale):
            return attend_short(q, k, v, rows.lengths, scale)[None], None
    # Only flash attention shares keys between heads; asking the others to would fall back on quadratic memory.
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = (states.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for states in (key, value))
    documents = zip(*(states.split(list(rows.lengths), dim=2) for states in (query, key, value)), strict=True)
    with sdpa_kernel(BACKENDS):
        outputs = [_attend(q, k, v, scale, dropout, sliding_window, softcap).transpose(1, 2) for q, k, v in documents]
    return torch.cat(outputs, dim=1), None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, window: int | None, cap: float | None
) -> Tensor:
    length = q.shape[2]
    window = min(window or length, length)
    if window == length and not cap:
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, dropout_p=dropout)
    visible = torch.ones(length, length, dtype=torch.bool, device=q.device).tril_().triu_(1 - window)
    if not cap:
        return scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale, dropout_p=dropout)
    # No fused operator has a soft cap, so a document's scores exist whole.
    scores = (q * (scale / cap) @ k.mT).tanh() * cap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype)
    return nn.functional.dropout(weights, dropout) @ v


AttentionInterface.register(FLAT_ATTENTION, document_attention)
