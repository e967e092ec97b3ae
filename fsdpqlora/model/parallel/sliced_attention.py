"""Runs DeepSeek's latent attention on a few whole documents at a time.

Its queries, keys and values are nine times as wide as the hidden state, and its heads of 192 and 128 values miss the
variable-length FlashAttention, which would take them a few heads at a time.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from fsdpqlora.model.context import ForwardContext, forward_context
from fsdpqlora.model.parallel.slices import trainable_weights
from fsdpqlora.model.precision import Precision
from fsdpqlora.model.slicing import in_slices

LATENT_ATTENTION = ("DeepseekV3Attention", "Glm4MoeLiteAttention")


def can_slice_attention(layer: Any) -> bool:
    attention: Any = getattr(layer, "self_attn", None)
    kind = type(attention)
    is_known = kind.__name__ in LATENT_ATTENTION and kind.__module__.startswith("transformers.models.")
    return is_known and not attention.attention_dropout  # recomputing a slice would draw another mask


class SlicedAttention:
    """Replaces the attention's `forward`. It keeps only its input, and the backward pass recomputes each slice."""

    def __init__(self, layer: Any, precision: Precision) -> None:
        self._attention = layer.self_attn
        self._forward: Callable[..., Any] = layer.self_attn.forward
        self._precision = precision
        self._slice_tokens = 0

    def use_slices(self, slice_tokens: int) -> None:
        self._slice_tokens = slice_tokens
        self._attention.forward = self if slice_tokens else self._forward

    def __call__(self, hidden_states: Tensor, position_embeddings: Any, **kwargs: Any) -> tuple[Tensor, None]:
        context: ForwardContext | None = kwargs.get("forward_context")
        slices = _whole_documents(context.seq_lens, self._slice_tokens) if context else {}
        if not context or len(slices) == 1:
            return self._forward(hidden_states=hidden_states, position_embeddings=position_embeddings, **kwargs)
        dropout_keys = context.dropout_keys
        if (unshare := context.unshare_indices) is not None:  # a slice needs its documents' prefixes
            hidden_states = context.unshare(hidden_states.squeeze(0))[None]
            position_embeddings = [each.index_select(1, unshare) for each in position_embeddings]
            dropout_keys = dropout_keys[unshare]
        whole = replace(context, cu_seqlens=None, unshare_indices=None, share_indices=None, shared_lens=())

        def forward(rows: slice, is_backward: bool, part: Tensor) -> Tensor:
            own = replace(whole, seq_lens=slices[rows.start], dropout_keys=dropout_keys[rows])
            angles = tuple(each[:, rows] for each in position_embeddings)
            self._attention.o_proj.output_is_unused = is_backward
            try:
                with forward_context(own), self._precision.casting(part.device):
                    options = kwargs | {"forward_context": own}
                    return self._forward(hidden_states=part, position_embeddings=angles, **options)[0]
            finally:
                self._attention.o_proj.output_is_unused = False

        rows = [slice(first, first + sum(lengths)) for first, lengths in slices.items()]
        out = in_slices(forward, [hidden_states], trainable_weights(self._attention), rows, self._precision.compute)
        return out if context.share_indices is None else out.index_select(1, context.share_indices), None


def _whole_documents(seq_lens: tuple[int, ...], slice_tokens: int) -> dict[int, tuple[int, ...]]:
    """Returns each slice's document lengths by its first token. Only a single document can exceed `slice_tokens`."""
    slices: dict[int, tuple[int, ...]] = {0: ()}
    first = end = 0
    for length in seq_lens:
        if end > first and end + length - first > slice_tokens:
            first = end
        slices[first] = (*slices.get(first, ()), length)
        end += length
    return slices
