"""Causal attention over a flat row of documents, none of which sees another. No mask of the whole row is built."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

# All but cuDNN, which builds a new plan for every length that it meets.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]


def register_document_attention() -> str:
    AttentionInterface.register("fsdpqlora_documents", document_attention)
    return "fsdpqlora_documents"


def document_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    document_lengths: tuple[int, ...],
    scaling: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and returns [1, tokens, heads, width], as transformers expects."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, the rotation leaves them in fp32
    # Only flash attention shares keys between heads; asking the others to would fall back on quadratic memory.
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = (states.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for states in (key, value))
    documents = zip(*(states.split(list(document_lengths), dim=2) for states in (query, key, value)), strict=True)
    with sdpa_kernel(BACKENDS):
        outputs = [
            scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, dropout_p=dropout).transpose(1, 2)
            for q, k, v in documents
        ]
    return torch.cat(outputs, dim=1), None
