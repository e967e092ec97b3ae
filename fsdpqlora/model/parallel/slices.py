"""Runs each layer's MLP, with the norm before it, on a slice of the tokens at a time.

The MLP's activations are most of a layer's working memory. In slices they no longer grow with the micro-batch, and all
slices share one all-gather. Slices may end anywhere in a document, because neither module looks beyond its own token.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

from fsdpqlora.model.adapters.linear import AdaptedLinear, recomputable
from fsdpqlora.model.context import current_context, forward_context
from fsdpqlora.model.hf.same_code import same_code
from fsdpqlora.model.precision import Precision
from fsdpqlora.model.slicing import even_slices, in_slices


def can_slice(layer: Any) -> bool:
    """Returns whether the layer's MLP has Llama's code, and so is known to treat each token by itself."""
    return hasattr(layer, "mlp") and same_code(type(layer.mlp).forward, llama.LlamaMLP.forward)


class SlicedMlp:
    """Replaces an MLP's `forward`. It keeps only its input, and the backward pass recomputes each slice."""

    def __init__(self, layer: Any, precision: Precision) -> None:
        self._mlp = layer.mlp
        self._mlp_forward: Callable[[Tensor], Tensor] = layer.mlp.forward
        # Only in Llama's own layer is it known that this norm feeds the MLP and nothing else.
        self._is_llama_layer = same_code(type(layer).forward, llama.LlamaDecoderLayer.forward)
        self._norm: Any = layer.post_attention_layernorm if self._is_llama_layer else nn.Identity()
        self._norm_forward: Callable[[Tensor], Tensor] = self._norm.forward
        self._input_norm: Any = layer.input_layernorm if self._is_llama_layer else nn.Identity()
        self._input_norm_forward: Callable[[Tensor], Tensor] = self._input_norm.forward
        self._precision = precision
        self._slice_tokens = 0

    def use_slices(self, slice_tokens: int) -> None:
        """Turns slicing on, or with 0 restores the modules' own `forward`."""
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
        context = current_context()
        assert context

        def forward(rows: slice, is_backward: bool, part: Tensor) -> Tensor:
            self._mlp.down_proj.output_is_unused = is_backward
            slice_context = replace(context, dropout_keys=context.dropout_keys[rows])
            try:
                with forward_context(slice_context), self._precision.casting(part.device):
                    return self._mlp_forward(self._norm_forward(part))
            finally:
                self._mlp.down_proj.output_is_unused = False

        # In Llama's layer nothing else has saved x, so its gradient can overwrite it.
        weights = [*trainable_weights(self._norm), *trainable_weights(self._mlp)]
        slices = even_slices(x.shape[1], self._slice_tokens)
        return in_slices(forward, [x], weights, slices, self._precision.compute, self._is_llama_layer)


def trainable_weights(root: nn.Module) -> list[Tensor]:
    adapters = [module.adapter for module in root.modules() if isinstance(module, AdaptedLinear)]
    return [weight for module in (root, *adapters) for weight in module.parameters() if weight.requires_grad]


def _unchanged(hidden_states: Tensor) -> Tensor:
    return hidden_states
