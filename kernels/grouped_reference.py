"""Implements an MoE's grouped matmuls in plain PyTorch. Rows come sorted by their expert."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from torch import Tensor

from fsdpqlora.kernels.quantized_weight import NestedScales, QuantizedStack, QuantizedWeight
from fsdpqlora.kernels.reference import block_scales


@dataclass(frozen=True, eq=False)
class Groups:
    offsets: Tensor  # int32 [experts + 1]. Expert e has the rows from `offsets[e]` up to `offsets[e + 1]`

    @property
    def experts(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def rows(self) -> dict[int, slice]:
        """Returns the rows of each expert that has any. It waits for the device, which the Triton kernels never do."""
        bounds = enumerate(pairwise(self.offsets.tolist()))
        return {expert: slice(start, stop) for expert, (start, stop) in bounds if start < stop}


def grouped_matmul(
    matmul: Callable[[Tensor, QuantizedWeight, bool, Tensor | None], Tensor],
    x: Tensor,
    stack: QuantizedStack,
    groups: Groups,
    backward: bool,
    into: Tensor | None,
) -> Tensor:
    """Does `matmul` for each expert's rows with its own quantized matrix."""
    out = x.new_zeros(len(x), stack.all.shape[1 if backward else 0]) if into is None else into
    for expert, rows in groups.rows.items():
        matmul(x[rows], expert_matrix(stack, expert), backward, out[rows])
    return out


def expert_matrix(stack: QuantizedStack, expert: int) -> QuantizedWeight:
    """Returns one expert's matrix, and decodes no other expert's scales if each matrix was quantized alone."""

    def own(tensor: Tensor) -> Tensor:
        count = len(tensor) // stack.experts
        return tensor[expert * count : (expert + 1) * count]

    weight = stack.all
    nested = weight.scales
    if isinstance(nested, NestedScales) and nested.codes.ndim == 2:
        scales = block_scales(NestedScales(own(nested.codes), nested.table, own(nested.scales), own(nested.offset)))
    else:
        scales = own(block_scales(nested))
    levels = own(weight.levels) if weight.affine else weight.levels
    return replace(weight, codes=own(weight.codes), scales=scales, levels=levels)


def grouped_dense_matmul(x: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    """Returns `x[rows] @ matrices[e]` for the rows of each expert e. x is [rows, in], matrices [experts, in, out]."""
    out = x.new_empty(len(x), matrices.shape[2])
    for expert, rows in groups.rows.items():
        out[rows].addmm_(x[rows], matrices[expert], beta=0)
    return out


def grouped_weight_grad(x: Tensor, grad_out: Tensor, groups: Groups) -> Tensor:
    """Returns `x[rows].T @ grad_out[rows]` for each expert, as [experts, in, out]. An unused expert gets zeros."""
    out = x.new_zeros(groups.experts, x.shape[1], grad_out.shape[1])
    for expert, rows in groups.rows.items():
        out[expert].addmm_(x[rows].T, grad_out[rows])
    return out
