"""Computes the targets' log-probabilities in chunks, so that the full logits never exist."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsdpqlora.kernels.dispatch import TORCH_KERNELS

CHUNK_BYTES = 2**28  # of logits. A chunk this large makes reading the head once per chunk cheap
# The config keys by which models scale or cap their logits. The start-up probe catches a model that uses another key.
MULTIPLIERS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
DIVISORS = ("logits_scaling",)
SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


class LMHead(nn.Module):
    """Computes `logits = cap * tanh(scale * linear(hidden) / cap)`, where most models have neither constant."""

    def __init__(self, linear: Any, text_config: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.linear = linear
        self.kernels = TORCH_KERNELS
        self.scale = (_setting(text_config, MULTIPLIERS) or 1) / (_setting(text_config, DIVISORS) or 1)
        self.cap = _setting(text_config, SOFT_CAPS)
        self.temperature = 1.0  # divides the logits in `logprobs`. A sampler applies its own
        self.chunk_rows = max(1, CHUNK_BYTES // dtype.itemsize // len(linear.weight))
        self._dtype = dtype

    def forward(self, hidden: Tensor) -> Tensor:
        """Returns all logits at once, in fp32."""
        logits = self.linear(hidden).float()
        logits = logits if self.scale == 1 else logits * self.scale
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def logprobs(self, hidden: Tensor, targets: Tensor, uniform_grad: bool) -> Tensor:
        """Maps `hidden` [targets, hidden_size] to the log-probability of each target.

        With `uniform_grad`, the caller promises that every log-probability will get the same gradient.
        """
        if torch.is_grad_enabled():
            return _ChunkedLogprobs.apply(hidden, targets, self, uniform_grad, *self.trainable_weights())
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows in self.chunks(len(hidden)):
            logprobs[rows] = -self.chunk_losses(hidden[rows], targets[rows]).losses
        return logprobs

    @property
    def is_plain(self) -> bool:
        # Rows of added tokens override some logits, even while they are frozen for generating.
        return type(self.linear) is nn.Linear and self.linear.bias is None and not hasattr(self.linear, "token_rows")

    def trainable_weights(self) -> list[Tensor]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def chunks(self, rows: int) -> list[slice]:
        return [slice(first, first + self.chunk_rows) for first in range(0, rows, self.chunk_rows)]

    def chunk_losses(self, hidden: Tensor, targets: Tensor) -> "_Chunk":
        if self.trainable_weights() or not self.is_plain:
            hidden = hidden.detach().requires_grad_()
            with torch.enable_grad():
                logits = self.linear(hidden)

            def backward(grad_logits: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
                return torch.autograd.grad(logits, (hidden, *weights), grad_logits)
        else:
            matrix = self.linear.weight.to(self._dtype)
            logits = self.kernels.dense_matmul(hidden.to(self._dtype), matrix.T, None)

            def backward(grad_logits: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
                return [self.kernels.dense_matmul(grad_logits, matrix, None)]

        grad_logits = logits.detach()  # the kernel overwrites the logits with their gradient
        cap = self.cap and self.cap / self.temperature
        losses = self.kernels.cross_entropy(grad_logits, targets, self.scale / self.temperature, cap)
        return _Chunk(losses, grad_logits, backward)


def _setting(text_config: Any, names: tuple[str, ...]) -> float | None:
    return next(filter(None, (getattr(text_config, name, None) for name in names)), None)


class _Chunk(NamedTuple):
    losses: Tensor  # [rows]: -log p(target)
    grad_logits: Tensor  # [rows, vocab_size]: row i is the gradient of losses[i]
    # Maps a gradient of the logits to those of the hidden states and of the given weights.
    backward: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


class _ChunkedLogprobs(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that they are neither kept nor computed twice.

    With g = -grad_logprobs [targets] and D = softmax(logits) - onehot(targets) [targets, vocab_size]:

        grad_hidden = g[:, None] * (D @ W)
        grad_W      = (g[:, None] * D).T @ hidden

    So g only rescales the rows of `D @ W`, which the forward pass can compute. It can compute grad_W too if g is
    uniform. Otherwise the backward pass of a trainable head computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, head: LMHead, uniform_grad: bool, *weights: Tensor
    ) -> Tensor:
        ctx.recompute = None
        if weights and not uniform_grad:
            ctx.recompute = partial(_weight_gradients, head, hidden.detach(), targets, weights, _autocast_now(hidden))
            weights = ()
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden)
        grad_weights = _zeros_for(weights)
        for rows in head.chunks(len(hidden)):
            chunk = head.chunk_losses(hidden[rows], targets[rows])
            logprobs[rows] = -chunk.losses
            grad_hidden[rows], *parts = chunk.backward(chunk.grad_logits, weights)
            for grad_weight, part in zip(grad_weights, parts, strict=True):
                grad_weight += part
            del chunk, parts  # or two chunks' logits would exist at once
        ctx.save_for_backward(grad_hidden, *grad_weights)
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, *grad_weights = ctx.saved_tensors
        grad_losses = -grad_logprobs
        if ctx.recompute:
            grad_weights = ctx.recompute(grad_losses)
        else:
            for grad_weight in grad_weights:
                grad_weight.mul_(grad_losses[:1].sum())  # the uniform gradient, or zero without targets
        return grad_hidden.mul_(grad_losses[:, None]), None, None, None, *grad_weights


def _weight_gradients(
    head: LMHead, hidden: Tensor, targets: Tensor, weights: Sequence[Tensor], autocast: Any, grad_losses: Tensor
) -> list[Tensor]:
    grad_weights = _zeros_for(weights)
    for rows in head.chunks(len(hidden)):
        with autocast:
            chunk = head.chunk_losses(hidden[rows], targets[rows])
        _, *parts = chunk.backward(chunk.grad_logits.mul_(grad_losses[rows, None]), weights)
        for grad_weight, part in zip(grad_weights, parts, strict=True):
            grad_weight += part
        del chunk, parts
    return grad_weights


def _zeros_for(weights: Sequence[Tensor]) -> list[Tensor]:
    """Returns zero gradients. Even a rank without targets needs them, because it must join the gradient reduction."""
    return [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]


def _autocast_now(like: Tensor) -> torch.autocast:
    device = like.device.type
    return torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), False)
