"""The loss over a flat batch, computed on target positions only and in chunks: the full logits never exist."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from ..kernels.dispatch import TORCH_KERNELS
from .attention import FLAT_ATTENTION, Rows
from .dropout import DropoutKeys
from .skeleton import find_decoder

CHUNK_BYTES = 2**28  # of logits: enough rows that reading the head again for each chunk costs little
# What models do to their logits, by its names in their configs. The start-up probe catches any that is not here.
MULTIPLIERS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
DIVISORS = ("logits_scaling",)
SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


class Head(nn.Module):
    def __init__(self, linear: nn.Module, config: Any, dtype: torch.dtype) -> None:
        super().__init__()

        def setting(names: tuple[str, ...]) -> float | None:
            return next(filter(None, (getattr(config, name, None) for name in names)), None)

        self.linear: Any = linear
        self.kernels, self._dtype = TORCH_KERNELS, dtype
        self.scale, self.cap = (setting(MULTIPLIERS) or 1) / (setting(DIVISORS) or 1), setting(SOFT_CAPS)

    def forward(self, hidden: Tensor) -> Tensor:
        """The logits that the loss is taken on, for the probe."""
        logits = self.linear(hidden).float() * self.scale
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def loss(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Callable[[], Sequence[Tensor]]]:
        """The sum of the losses, and a way to its gradients by `hidden` and by the head's trainable weights."""
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        if weights or type(self.linear) is not nn.Linear or self.linear.bias is not None:
            with torch.enable_grad():
                logits = self.linear(hidden := hidden.detach().requires_grad_())
            gradients = partial(torch.autograd.grad, logits, (hidden, *weights), logits.detach())
        else:
            matmul, matrix = self.kernels.dense_matmul, self.linear.weight.to(self._dtype)
            logits = matmul(hidden.to(self._dtype), matrix.T, None)
            gradients = lambda: [matmul(logits, matrix, None)]  # type: ignore[assignment]  # noqa: E731
        return self.kernels.cross_entropy(logits.detach(), targets, self.scale, self.cap).sum(), gradients


class NextTokenLoss(nn.Module):
    """The root of the model. Returns the sum of the targets' losses, for the caller to divide."""

    def __init__(self, model: Any, dtype: torch.dtype, dropout_keys: DropoutKeys | None = None) -> None:
        super().__init__()
        text = model.config.get_text_config()
        self.decoder, self.head = find_decoder(model), Head(model.get_output_embeddings(), text, dtype)
        self.dropout_keys, self.kernels = dropout_keys, TORCH_KERNELS
        self._flat = text._attn_implementation == FLAT_ATTENTION
        self._rows_per_chunk = max(1, CHUNK_BYTES // dtype.itemsize // text.vocab_size)

    def hidden_states(self, input_ids: Tensor, position_ids: Tensor, rows: Rows) -> Tensor:
        assert self._flat or len(rows.lengths) == 1
        documents = {"position_ids": position_ids[None], "rows": rows} if self._flat else {}
        return self.decoder(input_ids=input_ids[None], use_cache=False, **documents)[0][0]

    def forward(
        self,
        lengths: tuple[int, ...],
        input_ids: Tensor,
        position_ids: Tensor,
        offsets: Tensor,
        dropout_keys: Tensor,
        predictors: Tensor,
        targets: Tensor,
    ) -> Tensor:
        if self.dropout_keys:
            self.dropout_keys.tokens = dropout_keys
        rows = Rows(lengths, offsets if self.kernels.flash_attention else None, self.kernels.short_attention)
        hidden = self.hidden_states(input_ids, position_ids, rows).index_select(0, predictors)
        with record_function("loss"):
            return chunked_loss(hidden, targets, self.head, self._rows_per_chunk)


def chunked_loss(hidden: Tensor, targets: Tensor, head: Head, rows: int) -> Tensor:
    if not torch.is_grad_enabled():
        losses = (head.loss(*chunk)[0] for chunk in _chunks(rows, hidden, targets))
        return sum(losses, hidden.new_zeros((), dtype=torch.float32))
    return _ChunkedLoss.apply(
        hidden, targets, head, rows, *(weight for weight in head.parameters() if weight.requires_grad)
    )


def _chunks(rows: int, *tensors: Tensor) -> list[list[Tensor]]:
    return [[tensor[first : first + rows] for tensor in tensors] for first in range(0, len(tensors[0]), rows)]


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that they are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, head: Head, rows: int, *weights: Tensor) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        by_hidden = torch.empty_like(hidden)
        # Zeros even on a rank without targets, which must still join the reduction of these gradients.
        by_weights = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
        for chunk, labels, by_chunk in _chunks(rows, hidden, targets, by_hidden):
            loss, gradients = head.loss(chunk, labels)
            by_chunk[:], *parts = gradients()
            for gradient, part in zip(by_weights, parts, strict=True):
                gradient += part
            total += loss
            del gradients, parts  # or two chunks' logits would exist at once
        ctx.save_for_backward(by_hidden, *by_weights)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        by_hidden, *by_weights = ctx.saved_tensors
        return by_hidden.float() * scale, None, None, None, *(gradient.mul_(scale) for gradient in by_weights)
