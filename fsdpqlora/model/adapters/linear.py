"""Runs frozen linear layers with their adapters. Layers that share an input run together."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsdpqlora.kernels.dropout_mask import Mask
from fsdpqlora.model.adapters.lora import Lora
from fsdpqlora.model.slicing import joined

LINEAR_ATTRIBUTES = ("weight", "bias", "in_features", "out_features")


class _Recomputation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    source: Tensor
    version: int  # of the result, which the model must not have changed in place


def recomputable(function: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    """Returns `function(source)`. An adapter saves `source` instead of the result, and recomputes the result."""
    result: Any = function(source)
    result.recomputation = _Recomputation(function, source.detach(), result._version)
    return result


class AdaptedLinear(nn.Module):
    def __init__(self, base: nn.Module, adapter: Lora) -> None:
        super().__init__()
        self.base: Any = base
        # The tuple keeps the adapter from being a submodule, because it is not in the frozen layer's FSDP group.
        self._adapter = (adapter,)
        self.group = LinearGroup([self])
        self.output_is_unused = False  # true while the layer runs only to build the graph for a backward pass

    @property
    def adapter(self) -> Lora:
        return self._adapter[0]

    def __getattr__(self, name: str) -> Any:
        """Forwards the weight, the bias and the sizes to the base layer, because some models read them."""
        return getattr(self.base, name) if name in LINEAR_ATTRIBUTES else super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        return self.group.output_of(self, x)


class LinearGroup:
    """Holds layers that a model calls on one input, such as q, k and v. The first to be called computes them all.

    A layer that is then called on another input computes them again, so a wrong grouping only costs time.
    """

    def __init__(self, members: list[AdaptedLinear]) -> None:
        self.members = members
        self._input: Tensor | None = None
        self._version = 0
        self._outputs: dict[AdaptedLinear, Tensor] = {}

    def output_of(self, member: AdaptedLinear, x: Tensor) -> Tensor:
        if len(self.members) == 1:
            return self._compute(x)[0]
        version = 0 if x.is_inference() else x._version
        if x is not self._input or version != self._version or member not in self._outputs:
            self._outputs = dict(zip(self.members, self._compute(x), strict=True))
            self._input = x
            self._version = version
        out = self._outputs.pop(member)
        if not self._outputs:
            self._input = None
        return out

    def _compute(self, x: Tensor) -> list[Tensor]:
        adapters = [member.adapter for member in self.members]
        bases = [member.base for member in self.members]
        rows = x.to(adapters[0].compute_dtype).reshape(-1, x.shape[-1])
        masks = [adapter.dropout_mask(rows) for adapter in adapters]
        if masks[0] is None:
            masks = [None]
        weights = [adapter.a for adapter in adapters] + [adapter.b for adapter in adapters]
        recomputation = getattr(x, "recomputation", None)
        if recomputation and recomputation.version != x._version:
            recomputation = None
        adapter_outputs = _LoraMatmuls.apply(rows, recomputation, adapters, bases, masks, *weights)

        rows = rows.detach()
        outputs = []
        for member, adapter, base, out in zip(self.members, adapters, bases, adapter_outputs, strict=True):
            # Recomputation stops at the last saved tensor, so multiplying after `apply` skips a layer's last matmul.
            if adapter.rescales or not member.output_is_unused:
                adapter.multiply_frozen(rows, base, into=out.detach())
            out = adapter.rescale(out, base)
            if (bias := base.bias) is not None:
                out = out + bias.to(out.dtype)
            outputs.append(out.view(*x.shape[:-1], out.shape[1]))
        return outputs


class _LoraMatmuls(torch.autograd.Function):
    """Returns each adapter's output. The caller adds the frozen layer's output, and the gradient covers that sum.

    With x [tokens, in], W [out, in], A [rank, in], B [out, rank] and s = alpha / rank / (1 - dropout):

        hidden = s * drop(x) @ A.T             grad_hidden = s * grad_out @ B
        out = hidden @ B.T + x @ W.T           grad_B = grad_out.T @ hidden
                                               grad_A = grad_hidden.T @ drop(x)
                                               grad_x = drop(grad_hidden @ A) + grad_out @ W

    The As are stacked, so that x is read once for all of them, or with dropout once for each mask. Every term of
    grad_x is added in place, so no second tensor of the input's or an output's size exists.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        recomputation: _Recomputation | None,
        adapters: list[Lora],
        bases: list[Any],
        masks: list[Mask | None],
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        count = len(adapters)
        kernels = adapters[0].kernels
        ctx.adapters = adapters
        ctx.bases = bases
        ctx.masks = masks
        ctx.scale = adapters[0].scale / (1 - masks[0].rate) if masks[0] else adapters[0].scale
        a, bs = _stack_and_cast(weights[:count], weights[count:], x.dtype)
        parts = zip(_split(a, len(masks), dim=0), masks, strict=True)
        hidden = joined([kernels.dropped_matmul(x, part.T, mask, "x") for part, mask in parts], dim=1).mul_(ctx.scale)
        ctx.recompute = recomputation.function if recomputation else None
        ctx.save_for_backward(recomputation.source if recomputation else x, hidden, a, *bs)
        hiddens = _split(hidden, count, dim=1)
        return tuple(kernels.dense_matmul(part, b.T, None) for part, b in zip(hiddens, bs, strict=True))

    @staticmethod
    def backward(ctx: Any, *grad_outs: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, a, *bs = ctx.saved_tensors
        if ctx.recompute:
            x = ctx.recompute(x).to(a.dtype).reshape(-1, a.shape[1])
        kernels = ctx.adapters[0].kernels
        grad_hiddens = []
        grad_bs = []
        for grad_out, part, b in zip(grad_outs, _split(hidden, len(bs), dim=1), bs, strict=True):
            grad_hiddens.append(kernels.dense_matmul(grad_out, b, None))
            if x.is_cpu and x.dtype == torch.float32:  # a CPU is faster with the transposed product, despite a copy
                grad_bs.append(kernels.dense_matmul(part.T, grad_out, None).T)
            else:
                grad_bs.append(kernels.dense_matmul(grad_out.T, part, None))
        grad_hidden = joined(grad_hiddens, dim=1).mul_(ctx.scale)

        masks = ctx.masks
        grad_as: list[Tensor] = []
        grad_x = None
        parts = zip(_split(grad_hidden, len(masks), dim=1), _split(a, len(masks), dim=0), masks, strict=True)
        for grad_part, a_part, mask in parts:
            grad_as += _split(kernels.dropped_matmul(grad_part.T, x, mask, "matrix"), len(bs) // len(masks), dim=0)
            if ctx.needs_input_grad[0]:
                grad_x = kernels.dropped_matmul(grad_part, a_part, mask, "product", into=grad_x)
        if grad_x is not None:
            for adapter, base, grad_out in zip(ctx.adapters, ctx.bases, grad_outs, strict=True):
                adapter.multiply_frozen(grad_out, base, backward=True, into=grad_x)
        return grad_x, None, None, None, None, *_in_fp32(grad_as + grad_bs)


def _stack_and_cast(
    a_list: Sequence[Tensor], b_list: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    """Returns the As stacked into one matrix, and the Bs, all cast to `dtype` in one kernel launch."""
    if dtype == torch.float32:
        return joined(a_list), list(b_list)
    rank, in_features = a_list[0].shape
    a = a_list[0].new_empty(len(a_list) * rank, in_features, dtype=dtype)
    bs = [torch.empty_like(b, dtype=dtype) for b in b_list]
    torch._foreach_copy_([*_split(a, len(a_list), dim=0), *bs], [*a_list, *b_list])
    return a, bs


def _in_fp32(gradients: list[Tensor]) -> list[Tensor]:
    """Casts the gradients in one kernel launch. Autograd would launch one cast per tensor."""
    if gradients[0].dtype == torch.float32:
        return gradients
    results = [gradient.new_empty(gradient.shape, dtype=torch.float32) for gradient in gradients]
    torch._foreach_copy_(results, gradients)
    return results


def _split(tensor: Tensor, count: int, dim: int) -> Sequence[Tensor]:
    return tensor.chunk(count, dim) if count > 1 else [tensor]
