"""Computes causal attention over packed documents, each of which attends only to itself. No full mask is built."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from fsdpqlora.kernels.cpu.attention import attend_short, can_attend_short
from fsdpqlora.kernels.gpu.varlen_attention import can_attend, varlen_attention
from fsdpqlora.model.context import ForwardContext

VARLEN_ATTENTION = "fsdpqlora_documents"
IGNORED_TENSORS = ("position_ids", "cache_position")
QUERY_BLOCK = 512
MAX_MASK_VALUES = 2**22
# cuDNN is left out, because it builds a new plan for every sequence length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]


class Scoring(NamedTuple):
    """Says how a layer turns queries and keys into weights, for attention that reads a KV cache."""

    scale: float
    window: int | None
    cap: float | None
    sinks: Tensor | None
    images_are_bidirectional: bool = False


def document_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    forward_context: ForwardContext,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head_dim] and returns [1, tokens, heads, head_dim], as transformers expects.

    `s_aux` is a sink for each head: a logit that joins the softmax and has no value. The context comes as a keyword, so
    that the probe rejects this attention for a model whose layers do not pass keywords on.
    """
    context = forward_context
    others["attention_mask"] = attention_mask
    if unknown := [name for name, other in others.items() if isinstance(other, Tensor) and name not in IGNORED_TENSORS]:
        raise NotImplementedError(f"the model's attention also takes {unknown[0]}")  # such as a bias
    # Under autocast, the rotation leaves the query and the key in fp32.
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    is_bidirectional = bool(context.images and context.images.are_bidirectional(sliding_window))
    scoring = Scoring(scale, sliding_window, softcap, s_aux, is_bidirectional)
    if context.cached_attention:
        states = (each[0].transpose(0, 1) for each in (query, key, value))
        return context.cached_attention(*states, scoring)[None], None
    attend: Callable[..., Tensor] = partial(_varlen_attention, context, scale, dropout, sliding_window, softcap, s_aux)
    if is_bidirectional and context.images and context.images.spans:
        attend = partial(_with_bidirectional_images, attend, context.images.spans, scoring, dropout)
    if context.unshare_indices is None or context.share_indices is None:
        return attend(query, key, value), None
    # Only attention sees a shared prefix once for each sequence, so every kernel works as it is.
    whole = (context.unshare(each.squeeze(0).transpose(0, 1)).transpose(0, 1)[None] for each in (query, key, value))
    return attend(*whole).index_select(1, context.share_indices), None


def _varlen_attention(
    context: ForwardContext,
    scale: float,
    dropout: float,
    sliding_window: int | None,
    softcap: float | None,
    s_aux: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    if not (softcap or dropout):
        q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        max_seqlen = max(context.seq_lens)
        kernels = context.kernels
        has_flash = kernels.flash_attention and (s_aux is None or kernels.flash_sinks)
        if has_flash and context.cu_seqlens is not None and can_attend(query, value):
            out = varlen_attention(
                q, k, v, context.cu_seqlens, max_seqlen, scale, sliding_window, context.slice_tokens, s_aux
            )
            return out[None]
        sees_all = (sliding_window or max_seqlen) >= max_seqlen
        if (
            kernels.short_attention
            and sees_all
            and s_aux is None
            and can_attend_short(q, k, v, context.seq_lens, scale)
        ):
            return attend_short(q, k, v, context.seq_lens, scale)[None]
    # Only FlashAttention supports grouped queries. Asking another backend for them would take quadratic memory.
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = (states.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for states in (key, value))
    documents = zip(*(states.split(list(context.seq_lens), dim=2) for states in (query, key, value)), strict=True)
    with sdpa_kernel(BACKENDS):
        options = (scale, dropout, sliding_window)
        if softcap or s_aux is not None:
            outputs = [_attend_in_blocks(q, k, v, *options, softcap, s_aux) for q, k, v in documents]
        else:
            shared_lens = context.shared_lens or (0,) * len(context.seq_lens)
            outputs = [
                _attend_after(each, *states, *options) for each, states in zip(shared_lens, documents, strict=True)
            ]
    return torch.cat([out.transpose(1, 2) for out in outputs], dim=1)


def _with_bidirectional_images(
    causal: Callable[..., Tensor],
    spans: tuple[tuple[int, int, int], ...],
    scoring: Scoring,
    dropout: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    """Attends again with only the images' queries, so that all other tokens keep the causal kernels."""
    scale, window, cap, sinks, _ = scoring
    out = causal(query, key, value)
    groups = query.shape[1] // key.shape[1]
    parts = []
    done = 0
    for sequence_start, start, stop in spans:
        first = max(sequence_start, start + 1 - window) if window else sequence_start
        q = query[:, :, start:stop]
        k, v = (states[:, :, first:stop].repeat_interleave(groups, dim=1) for states in (key, value))
        visible = torch.ones(stop - start, stop - first, dtype=torch.bool, device=q.device)
        is_cut = window is not None and stop - first > window
        visible = visible.triu_(start - first + 1 - window) if window and is_cut else visible
        if cap or sinks is not None:
            own = attend_by_scores(q, k, v, visible, scale, cap, None if sinks is None else sinks[:, None], dropout)
        else:
            with sdpa_kernel(BACKENDS):
                own = scaled_dot_product_attention(q, k, v, visible if is_cut else None, dropout, scale=scale)
        parts += [out[:, done:start], own.transpose(1, 2)]
        done = stop
    return torch.cat([*parts, out[:, done:]], dim=1)


def _attend_after(shared: int, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    """Leaves zeros for the queries of a long `shared` prefix, whose outputs come from another sequence."""
    length = q.shape[2]
    shared = min(shared, length - 1)
    if 3 * shared < length or (length - shared) * length > MAX_MASK_VALUES:  # skipping them takes a mask
        return _attend(q, k, v, *options)
    return nn.functional.pad(_attend(q[:, :, shared:], k, v, *options), (0, 0, shared, 0))


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, window: int | None) -> Tensor:
    """The queries are those of the last tokens."""
    length = k.shape[2]
    earlier = length - q.shape[2]
    window = min(window or length, length)
    if (width := v.shape[3]) < q.shape[3]:  # the fused kernels need equal heads, which latent attention lacks
        return _attend(q, k, nn.functional.pad(v, (0, q.shape[3] - width)), scale, dropout, window)[..., :width]
    if window == length and not earlier:
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, dropout_p=dropout)
    visible = (
        torch.ones(q.shape[2], length, dtype=torch.bool, device=q.device).tril_(earlier).triu_(earlier + 1 - window)
    )
    return scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale, dropout_p=dropout)


def _attend_in_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    dropout: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attends with a soft cap or sinks, which SDPA lacks. Scores exist for one block of queries at a time."""
    length = q.shape[2]
    window = min(window or length, length)

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        earlier = k.shape[2] - q.shape[2]
        visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
        visible = visible.tril_(earlier).triu_(earlier + 1 - window)
        return attend_by_scores(q, k, v, visible, scale, cap, None if sinks is None else sinks[:, None], dropout)

    outputs = []
    for first in range(0, length, QUERY_BLOCK):
        keys = slice(max(0, first + 1 - window), first + QUERY_BLOCK)
        inputs = (q[:, :, first : first + QUERY_BLOCK], k[:, :, keys], v[:, :, keys], sinks)
        outputs.append(checkpoint(attend, *inputs, use_reentrant=False, preserve_rng_state=bool(dropout)))
    return torch.cat(outputs, dim=2)


def attend_by_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
    dropout: float = 0,
) -> Tensor:
    """Takes [batch, heads, tokens, head_dim], and `sinks` that broadcast to [heads, queries]."""
    scores = (q * (scale / cap) @ k.mT).tanh() * cap if cap else q * scale @ k.mT
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[..., None].expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype)
    return nn.functional.dropout(weights, dropout) @ v


AttentionInterface.register(VARLEN_ATTENTION, document_attention)
