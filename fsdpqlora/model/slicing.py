"""Applies a function to a slice of the tokens at a time, and saves only its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def even_slices(tokens: int, slice_tokens: int) -> list[slice]:
    return [slice(first, first + slice_tokens) for first in range(0, tokens, slice_tokens)]


def in_slices(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    slices: list[slice],
    dtype: torch.dtype,
    overwrites_input: bool = False,
) -> Tensor:
    """Returns an output with the shape of `inputs[0]`. Each input is [..., tokens, width].

    `function(rows, is_backward, *parts)` computes the tokens `rows`. In the backward pass only its graph is used, so it
    may skip its last matmul. With `overwrites_input`, the gradient of `inputs[0]` overwrites `inputs[0]`.
    """
    out = _Slices.apply((function, slices, dtype, overwrites_input, len(inputs)), *inputs, *weights)
    # The output is filled after the inputs are saved, which is where a checkpointed layer stops recomputing.
    with torch.no_grad():
        for rows in slices:
            out.detach()[..., rows, :] = function(rows, False, *(each[..., rows, :] for each in inputs))
    return out


class _Slices(torch.autograd.Function):
    """Returns an empty output. The backward pass recomputes each slice, and sums the weights' gradients in fp32."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        ctx.function, ctx.slices, dtype, ctx.overwrites_input, count = settings
        ctx.weights = tensors[count:]
        ctx.save_for_backward(*tensors[:count])
        return torch.empty_like(tensors[0], dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grad_inputs = {
            index: each.detach() if ctx.overwrites_input and index == 0 else torch.empty_like(each)
            for index, each in enumerate(inputs)
            if each.is_floating_point()
        }
        grad_weights: list[Tensor] = []
        for rows in ctx.slices:
            parts = [each[..., rows, :].detach().requires_grad_(each.is_floating_point()) for each in inputs]
            with torch.enable_grad():
                out = ctx.function(rows, True, *parts)
            wanted = [*(parts[index] for index in grad_inputs), *ctx.weights]
            grads = list(torch.autograd.grad(out, wanted, grad_out[..., rows, :]))
            for grad_input in grad_inputs.values():
                grad_input[..., rows, :] = grads.pop(0)
            if grad_weights:
                torch._foreach_add_(grad_weights, grads)
            else:
                grad_weights = [gradient.float() for gradient in grads]
            del out, grads
        return None, *map(grad_inputs.get, range(len(inputs))), *grad_weights


def joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
