"""The loss over a flat batch, computed on target positions only and in chunks: the full logits never exist."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from .attention import FLAT_ATTENTION
from .skeleton import find_decoder

LOGITS_PER_CHUNK = 2**25  # 128 MiB in fp32
# What models do to their logits, by its names in their configs. The start-up probe catches any that is not here.
MULTIPLIERS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
DIVISORS = ("logits_scaling",)
SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


class Head(nn.Module):
    def __init__(self, linear: nn.Module, config: Any) -> None:
        super().__init__()

        def setting(names: tuple[str, ...]) -> float | None:
            return next(filter(None, (getattr(config, name, None) for name in names)), None)

        self.linear, self.cap = linear, setting(SOFT_CAPS)
        self.scale = (setting(MULTIPLIERS) or 1) / (setting(DIVISORS) or 1)

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.linear(hidden).float()
        if self.cap:
            return (logits * (self.scale / self.cap)).tanh() * self.cap
        return logits if self.scale == 1 else logits * self.scale


class NextTokenLoss(nn.Module):
    """The root of the model. Returns the sum of the targets' losses, for the caller to divide."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        text = model.config.get_text_config()
        self.decoder, self.head = find_decoder(model), Head(model.get_output_embeddings(), text)
        self._flat = text._attn_implementation == FLAT_ATTENTION
        self._rows_per_chunk = max(1, LOGITS_PER_CHUNK // text.vocab_size)

    def hidden_states(self, input_ids: Tensor, position_ids: Tensor, lengths: tuple[int, ...]) -> Tensor:
        assert self._flat or len(lengths) == 1
        documents = {"position_ids": position_ids[None], "document_lengths": lengths} if self._flat else {}
        return self.decoder(input_ids=input_ids[None], use_cache=False, **documents)[0][0]

    def forward(
        self, input_ids: Tensor, position_ids: Tensor, lengths: tuple[int, ...], predictors: Tensor, targets: Tensor
    ) -> Tensor:
        hidden = self.hidden_states(input_ids, position_ids, lengths).index_select(0, predictors)
        return chunked_loss(hidden, targets, self.head, self._rows_per_chunk)


def chunked_loss(hidden: Tensor, targets: Tensor, head: nn.Module, rows: int) -> Tensor:
    if not torch.is_grad_enabled():
        losses = (
            _loss(head, chunk, labels) for chunk, labels in zip(hidden.split(rows), targets.split(rows), strict=True)
        )
        return torch.stack(list(losses)).sum()
    return _ChunkedLoss.apply(
        hidden, targets, head, rows, *(weight for weight in head.parameters() if weight.requires_grad)
    )


def _loss(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(head(hidden), targets, reduction="sum")


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that they are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, head: nn.Module, rows: int, *weights: Tensor) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        by_hidden = torch.empty_like(hidden)
        # Zeros even on a rank without targets, which must still join the reduction of these gradients.
        by_weights = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
        for first in range(0, len(hidden), rows):
            chunk = hidden[first : first + rows].detach().requires_grad_()
            with torch.enable_grad():
                loss = _loss(head, chunk, targets[first : first + rows])
            by_hidden[first : first + rows], *parts = torch.autograd.grad(loss, (chunk, *weights))
            for gradient, part in zip(by_weights, parts, strict=True):
                gradient += part
            total += loss
        ctx.save_for_backward(by_hidden, *by_weights)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        by_hidden, *by_weights = (gradient.float() * scale for gradient in ctx.saved_tensors)
        return by_hidden, None, None, None, *by_weights
