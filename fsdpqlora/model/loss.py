"""The loss over a flat batch, computed on target positions only and in chunks: the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

LOGITS_PER_CHUNK = 2**25  # 128 MiB in fp32


class NextTokenLoss(nn.Module):
    """The root of the model. Returns the sum of the targets' losses, for the caller to divide."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, position_ids: Tensor, lengths: tuple[int, ...], predictors: Tensor, targets: Tensor
    ) -> Tensor:
        output = self.model.base_model(
            input_ids=input_ids[None], position_ids=position_ids[None], use_cache=False, document_lengths=lengths
        )
        head = self.model.get_output_embeddings()
        hidden = output.last_hidden_state[0].index_select(0, predictors)
        return _ChunkedLoss.apply(hidden, targets, head, max(1, LOGITS_PER_CHUNK // head.out_features))


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that they are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, logits_of: Callable[[Tensor], Tensor], rows: int) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        learning = ctx.needs_input_grad[0]
        gradient = torch.empty_like(hidden)
        for first in range(0, len(hidden), rows):
            chunk = hidden[first : first + rows].detach().requires_grad_(learning)
            with torch.set_grad_enabled(learning):
                loss = cross_entropy(logits_of(chunk).float(), targets[first : first + rows], reduction="sum")
            if learning:
                (gradient[first : first + rows],) = torch.autograd.grad(loss, chunk)
            total += loss
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return (gradient.float() * scale).to(gradient.dtype), None, None, None
