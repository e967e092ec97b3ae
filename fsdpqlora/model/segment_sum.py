"""Sums groups of rows in fp32 and in a fixed order. `index_add_` on a GPU does neither."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Segments(NamedTuple):
    """Segment i has the rows `order[starts[i] : starts[i + 1]]`."""

    order: Tensor
    starts: Tensor

    @classmethod
    def of_copies(cls, indices: Tensor, count: int) -> "Segments":
        """Groups the rows of `x[indices]` by the row of x [count, width] that they copy."""
        in_order, order = indices.sort(stable=True)
        return cls(order, torch.searchsorted(in_order, torch.arange(count, device=indices.device)))

    def sum(self, rows: Tensor) -> Tensor:
        return nn.functional.embedding_bag(self.order, rows.detach(), self.starts, mode="sum")


class CopyRows(torch.autograd.Function):
    """Returns `x[indices]` for x [rows, ...]. `copies` are the `Segments.of_copies` of the indices."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor, copies: Segments) -> Tensor:
        ctx.copies = copies
        return x.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        return ctx.copies.sum(grad_out.flatten(1).contiguous()).unflatten(1, grad_out.shape[1:]), None, None
