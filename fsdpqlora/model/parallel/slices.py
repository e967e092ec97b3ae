"""Runs each layer's MLP, with the norm before it, on a slice of the tokens at a time.

The MLP's activations are most of a layer's working memory. In slices they no longer grow with the micro-batch, and all
slices share one all-gather. Slices may end anywhere in a document, as neither module looks beyond its own token.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

from fsdpqlora.model.adapters.dropout import current_token_keys, token_keys
from fsdpqlora.model.adapters.linear import AdaptedLinear, recomputable
from fsdpqlora.model.hf.same_code import same_code
from fsdpqlora.model.precision import Precision


def can_slice(layer: Any) -> bool:
    """Returns whether the layer's MLP has Llama's code, and so is known to treat each token by itself."""
    return hasattr(layer, "mlp") and same_code(type(layer.mlp).forward, llama.LlamaMLP.forward)


class SlicedMlp:
    """Takes the place of an MLP's `forward`. It keeps only its input, and the backward pass recomputes each slice."""

    def __init__(self, layer: Any, precision: Precision) -> None:
        self._mlp = layer.mlp
        self._mlp_forward: Callable[[Tensor], Tensor] = layer.mlp.forward
        # Only in Llama's own layer is it known that this norm feeds the MLP and nothing else.
        self._is_llamas = same_code(type(layer).forward, llama.LlamaDecoderLayer.forward)
        self._norm: Any = layer.post_attention_layernorm if self._is_llamas else nn.Identity()
        self._norm_forward: Callable[[Tensor], Tensor] = self._norm.forward
        self._input_norm: Any = layer.input_layernorm if self._is_llamas else nn.Identity()
        self._input_norm_forward: Callable[[Tensor], Tensor] = self._input_norm.forward
        self._precision = precision
        self._slice_tokens = 0

    def use_slices(self, slice_tokens: int) -> None:
        """With 0, it gives the modules their own `forward` back."""
        self._slice_tokens = slice_tokens
        if slice_tokens:
            self._mlp.forward = self
            self._norm.forward = _unchanged
            self._input_norm.forward = partial(recomputable, self._input_norm_forward)  # so its output is not kept
        else:
            self._mlp.forward = self._mlp_forward
            self._norm.forward = self._norm_forward
            self._input_norm.forward = self._input_norm_forward

    def __call__(self, x: Tensor) -> Tensor:
        """Maps [1, tokens, hidden_size] to the same shape."""
        keys = current_token_keys()
        out = _Slices.apply(x, keys, self, self._precision.compute, *self._trainable_weights())
        # After the function has saved its input, where a checkpointed layer stops recomputing.
        with torch.no_grad():
            for rows in self._slices(x):
                out.detach()[:, rows] = self._forward(x[:, rows], keys[rows])
        return out

    def gradients(self, x: Tensor, keys: Tensor, grad_out: Tensor, weights: list[Tensor]) -> list[Tensor]:
        """Returns those of the input and of the weights, which are summed over the slices in fp32."""
        # In Llama's layer nothing else has saved x, so each slice's gradient takes its place.
        grad_x = x.detach() if self._is_llamas else torch.empty_like(x)
        grad_weights: list[Tensor] = []
        for rows in self._slices(x):
            part = x[:, rows].detach().requires_grad_()
            with torch.enable_grad(), self._precision.casting(x.device), self._without_last_matmul():
                out = self._forward(part, keys[rows])
            grad_x[:, rows], *parts = torch.autograd.grad(out, [part, *weights], grad_out[:, rows])
            if grad_weights:
                torch._foreach_add_(grad_weights, parts)
            else:
                grad_weights = [gradient.float() for gradient in parts]
            del out, parts
        return [grad_x, *grad_weights]

    def _forward(self, x: Tensor, keys: Tensor) -> Tensor:
        with token_keys(keys):
            return self._mlp_forward(self._norm_forward(x))

    def _slices(self, x: Tensor) -> list[slice]:
        return [slice(first, first + self._slice_tokens) for first in range(0, x.shape[1], self._slice_tokens)]

    def _trainable_weights(self) -> list[Tensor]:
        adapters = [module.adapter for module in self._mlp.children() if isinstance(module, AdaptedLinear)]
        modules = [self._norm, self._mlp, *adapters]
        return [weight for module in modules for weight in module.parameters() if weight.requires_grad]

    @contextmanager
    def _without_last_matmul(self) -> Iterator[None]:
        self._mlp.down_proj.output_is_unused = True
        try:
            yield
        finally:
            self._mlp.down_proj.output_is_unused = False


def _unchanged(hidden_states: Tensor) -> Tensor:
    return hidden_states


class _Slices(torch.autograd.Function):
    """Returns an empty output, which the caller fills. The gradient is that of the whole MLP."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Tensor, mlp: SlicedMlp, dtype: torch.dtype, *weights: Tensor) -> Tensor:
        ctx.keys = keys
        ctx.mlp = mlp
        ctx.weights = list(weights)
        ctx.save_for_backward(x)
        return torch.empty_like(x, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad_x, *grad_weights = ctx.mlp.gradients(x, ctx.keys, grad_out, ctx.weights)
        return grad_x, None, None, None, *grad_weights
