"""Defines a set of kernels: the PyTorch references, optionally with faster CPU code, or the Triton kernels."""

import os
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from fsdpqlora.kernels import grouped_reference, int8_reference, reference
from fsdpqlora.kernels.dropout_mask import DropTarget, Mask
from fsdpqlora.kernels.grouped_reference import Groups
from fsdpqlora.kernels.int8_reference import Int8Rows, Outliers
from fsdpqlora.kernels.quantized_weight import QuantizedStack, QuantizedWeight

FusedMatmul = Callable[[Tensor, QuantizedWeight, bool, Tensor | None], Tensor]
BUCKETS = (64, 128, 256, 512, 1024, 2048, 4096)  # upper limits of token counts. The last bucket has no limit


def bucket_of(tokens: int) -> int:
    return BUCKETS[min(bisect_left(BUCKETS, tokens), len(BUCKETS) - 1)]


def case_name(shape: tuple[int, int], backward: bool, tokens: int) -> str:
    return f"{shape[0]}x{shape[1]} {'backward' if backward else 'forward'} {bucket_of(tokens)}"


@dataclass(frozen=True)
class Kernels:
    """Holds one function for each operation. `reference.py` has the shapes and the formula of each."""

    name: str = "torch"
    dequantize: Callable[[QuantizedWeight, torch.dtype], Tensor] = reference.dequantize
    dense_matmul: Callable[[Tensor, Tensor, Tensor | None], Tensor] = reference.dense_matmul
    swiglu: Callable[[Tensor, Tensor], Tensor] = reference.swiglu
    swiglu_backward: Callable[[Tensor, Tensor, Tensor], None] = reference.swiglu_backward
    geglu: Callable[[Tensor, Tensor], Tensor] = reference.geglu
    geglu_backward: Callable[[Tensor, Tensor, Tensor], None] = reference.geglu_backward
    rope: Callable[[Tensor, Tensor, Tensor, bool], Tensor] = reference.rope
    cross_entropy: Callable[[Tensor, Tensor, float, float | None], Tensor] = reference.cross_entropy
    rms_norm: Callable[..., Tensor] = reference.rms_norm
    int8_rows: Callable[[Tensor, Outliers | None], Int8Rows] = int8_reference.quantize_rows
    int8_matmul: Callable[[Int8Rows, Int8Rows, Tensor, bool], None] = int8_reference.int8_matmul
    # Does `int8_weight` without a dense copy.
    fused_int8_weight: Callable[[QuantizedWeight, Tensor, Outliers | None, torch.dtype], Int8Rows] | None = None
    delta_rule: Callable[..., Tensor] | None = None  # takes all documents at once. None: the model's code runs on each
    flash_attention: bool = False
    flash_sinks: bool = False  # whether its logsumexp is laid out as attention with sinks needs
    short_attention: bool = False
    cpu_matmul: str | None = None  # the name of the backend that replaces torch's matmul
    # The `try_` kernels are not autotuned. Each returns None for a case that it does not support.
    try_dropped: Callable[[Tensor, Tensor, Mask, DropTarget, Tensor | None], Tensor | None] | None = None
    try_fused: Callable[[Tensor, QuantizedWeight, bool, Tensor | None], Tensor | None] | None = None
    try_grouped: Callable[[Tensor, QuantizedStack, Groups, bool, Tensor | None], Tensor | None] | None = None
    try_grouped_dense: Callable[[Tensor, Tensor, Groups], Tensor | None] | None = None
    try_grouped_weight_grad: Callable[[Tensor, Tensor, Groups], Tensor | None] | None = None
    fused_matmuls: Mapping[str, FusedMatmul] = field(default_factory=dict)
    # Maps a `case_name` to a key of `fused_matmuls`. Any other case is dequantized first.
    choices: Mapping[str, str] = field(default_factory=dict)

    @property
    def matmuls(self) -> dict[str, str]:
        """Returns the matmul choices that a resumed run must keep to give the same bits."""
        on_a_cpu = {"dense": self.cpu_matmul, "adapters": "AVX2" if self.short_attention else None}
        return dict(self.choices) | {use: name for use, name in on_a_cpu.items() if name}

    def matmul(self, x: Tensor, weight: QuantizedWeight, backward: bool, into: Tensor | None = None) -> Tensor:
        """Computes `x @ W.T` for x [tokens, in], or in the backward pass `x @ W` for x [tokens, out]. W is [out, in].

        If there is an `into`, the product is added to it.
        """
        if self.choices and len(x) and (choice := self.choices.get(case_name(weight.shape, backward, len(x)))):
            return self.fused_matmuls[choice](x, weight, backward, into)
        if self.try_fused and (out := self.try_fused(x, weight, backward, into)) is not None:
            return out
        dense = self.dequantize(weight, x.dtype)
        return self.dense_matmul(x, dense if backward else dense.T, into)

    def grouped_matmul(
        self, x: Tensor, stack: QuantizedStack, groups: Groups, backward: bool, into: Tensor | None = None
    ) -> Tensor:
        """Does `matmul` for each expert's rows. `grouped_reference.py` defines the three grouped operations."""
        if self.try_grouped and (out := self.try_grouped(x, stack, groups, backward, into)) is not None:
            return out
        return grouped_reference.grouped_matmul(self.matmul, x, stack, groups, backward, into)

    def grouped_dense_matmul(self, x: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
        if self.try_grouped_dense and (out := self.try_grouped_dense(x, matrices, groups)) is not None:
            return out
        return grouped_reference.grouped_dense_matmul(x, matrices, groups)

    def grouped_weight_grad(self, x: Tensor, grad_out: Tensor, groups: Groups) -> Tensor:
        if self.try_grouped_weight_grad and (out := self.try_grouped_weight_grad(x, grad_out, groups)) is not None:
            return out
        return grouped_reference.grouped_weight_grad(x, grad_out, groups)

    def int8_weight(
        self, weight: QuantizedWeight, scales: Tensor, outliers: Outliers | None, dtype: torch.dtype
    ) -> Int8Rows:
        """Returns W for the forward pass, which has `outliers`, and W.T for the backward pass, which has none."""
        if self.fused_int8_weight:
            return self.fused_int8_weight(weight, scales, outliers, dtype)
        dense = self.dequantize(weight, dtype)
        return int8_reference.quantize_weight(dense if outliers else dense.T, scales, outliers)

    def dropped_matmul(
        self, x: Tensor, matrix: Tensor, mask: Mask | None, drop: DropTarget, into: Tensor | None = None
    ) -> Tensor:
        """Returns `x @ matrix`, with dropout on one of the two or on their product. It is added to any `into`."""
        if mask is None:
            return self.dense_matmul(x, matrix, into)
        if self.try_dropped and (out := self.try_dropped(x, matrix, mask, drop, into)) is not None:
            return out
        if drop == "x":
            return self.dense_matmul(reference.dropout(x, mask, x.new_empty(x.shape)), matrix, into)
        if drop == "matrix":
            return self.dense_matmul(x, reference.dropout(matrix, mask, matrix.new_empty(matrix.shape)), into)
        product = self.dense_matmul(x, matrix, None)
        reference.dropout(product, mask, product)
        return product if into is None else into.add_(product)


TORCH_KERNELS = Kernels()


def is_interpreted(device: torch.device) -> bool:
    return device.type == "cpu"


def triton_kernels(device: torch.device) -> Kernels:
    """Returns the Triton kernels, with no fused matmul chosen yet: `autotune.py` does that."""
    if is_interpreted(device):
        # Triton reads this variable when a kernel is defined, hence the late imports. The kernels call only builtins,
        # not library functions such as `tl.zeros`, which stay compiled if Triton was imported earlier.
        os.environ["TRITON_INTERPRET"] = "1"
    from fsdpqlora.kernels.gpu import (
        cross_entropy,
        dequantize,
        dropped_matmul,
        grouped_matmul,
        int8_matmul,
        int8_quantize,
        matmul,
        rope,
        swiglu,
    )

    candidates = matmul.tiles_for(device)  # none where Triton's dot gets no tensor cores
    return replace(
        TORCH_KERNELS,
        name="triton",
        dequantize=dequantize.dequantize,
        swiglu=swiglu.swiglu,
        swiglu_backward=swiglu.swiglu_backward,
        geglu=partial(swiglu.swiglu, gelu=True),
        geglu_backward=partial(swiglu.swiglu_backward, gelu=True),
        rope=rope.rope,
        try_dropped=dropped_matmul.dropped_matmul if candidates else None,
        try_grouped=partial(grouped_matmul.grouped_matmul, candidates) if candidates else None,
        try_grouped_dense=grouped_matmul.grouped_dense_matmul if candidates else None,
        try_grouped_weight_grad=grouped_matmul.grouped_weight_grad if candidates else None,
        cross_entropy=cross_entropy.cross_entropy,
        int8_rows=int8_quantize.quantize_rows,
        int8_matmul=int8_matmul.int8_matmul,
        fused_int8_weight=int8_quantize.quantize_weight,
        fused_matmuls={name: partial(matmul.matmul, tiles) for name, tiles in candidates.items()},
    )
