"""Defines autograd functions on rows that are sorted by expert. They never synchronize or add atomically."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.kernels.grouped_reference import Groups


class Routing(NamedTuple):
    """A row is one token's visit to one expert. A token's i-th choice of expert has the index `token * top_k + i`."""

    choices: Tensor  # [rows]: each row's choice index
    rows: Tensor  # [tokens, top_k]: the row of each choice
    experts: Tensor  # [rows]
    groups: Groups

    @classmethod
    def of(cls, top_k_index: Tensor, count: int) -> "Routing":
        experts, choices = top_k_index.flatten().sort(stable=True)
        every_expert = torch.arange(count + 1, device=experts.device, dtype=experts.dtype)
        offsets = torch.searchsorted(experts, every_expert, out_int32=True)
        return cls(choices, choices.argsort().view(top_k_index.shape), experts, Groups(offsets))


def _to_rows(x: Tensor, choices: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, choices // rows.shape[1])


def to_tokens(x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.sum(x.index_select(0, rows.flatten()).unflatten(0, rows.shape), 1, dtype=x.dtype, out=out)


class Dispatch(torch.autograd.Function):
    """Copies x [tokens, width] to [rows, width]. Its gradient sums each token's rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routing: Routing) -> Tensor:
        ctx.save_for_backward(routing.rows)
        return _to_rows(x, routing.choices, routing.rows)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        return to_tokens(grad_out, *ctx.saved_tensors), None


class Combine(torch.autograd.Function):
    """Stands for `to_tokens`, the sum of each token's rows of x [rows, width]. The caller fills its empty output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routing: Routing) -> Tensor:
        ctx.save_for_backward(routing.choices, routing.rows)
        return x.new_empty(len(routing.rows), x.shape[1])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        return _to_rows(grad_out, *ctx.saved_tensors), None


class GroupedLinear(torch.autograd.Function):
    """Multiplies x [rows, in] by trainable matrices [experts, in, out]. For the rows of expert e:

    out = x @ matrices[e]
    grad_x = grad_out @ matrices[e].T
    grad_matrices[e] = x.T @ grad_out
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, groups: Groups, kernels: Kernels) -> Tensor:
        ctx.groups = groups
        ctx.kernels = kernels
        ctx.save_for_backward(x, matrices)
        return kernels.grouped_dense_matmul(x, matrices, groups)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, matrices = ctx.saved_tensors
        grad_x = ctx.kernels.grouped_dense_matmul(grad_out, matrices.mT, ctx.groups)
        return grad_x, ctx.kernels.grouped_weight_grad(x, grad_out, ctx.groups), None, None


class FrozenGroupedLinear(torch.autograd.Function):
    """Adds `multiply(x)` to `into`. It saves no weight, because FSDP gathers it again for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, into: Tensor | None, multiply: Callable[[Tensor, bool, Tensor | None], Tensor]
    ) -> Tensor:
        ctx.multiply = multiply
        if into is not None:
            ctx.mark_dirty(into)
        return multiply(x, False, into)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.multiply(grad_out, True, None), grad_out if ctx.needs_input_grad[1] else None, None
