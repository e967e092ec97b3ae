"""A set of kernels: the PyTorch references, with a CPU's shortcuts or without, or the Triton ones."""

import os
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from . import reference
from .storage import QuantizedWeight

FusedMatmul = Callable[[Tensor, QuantizedWeight, bool, Tensor | None], Tensor]
BUCKETS = (64, 128, 256, 512, 1024, 2048, 4096)  # of token counts, by their upper ends. The last has none


def bucket_of(tokens: int) -> int:
    return BUCKETS[min(bisect_left(BUCKETS, tokens), len(BUCKETS) - 1)]


def case_name(weight: QuantizedWeight, backward: bool, tokens: int) -> str:
    return f"{weight.shape[0]}x{weight.shape[1]} {'backward' if backward else 'forward'} {bucket_of(tokens)}"


@dataclass(frozen=True)
class Kernels:
    """`reference` says what each one computes."""

    name: str = "torch"
    dequantize: Callable[[QuantizedWeight, torch.dtype], Tensor] = reference.dequantize
    dense_matmul: Callable[[Tensor, Tensor, Tensor | None], Tensor] = reference.dense_matmul
    swiglu: Callable[[Tensor, Tensor], Tensor] = reference.swiglu
    swiglu_backward: Callable[[Tensor, Tensor, Tensor], None] = reference.swiglu_backward
    rope: Callable[[Tensor, Tensor, Tensor, bool], Tensor] = reference.rope
    dropout: Callable[[Tensor, reference.Mask, Tensor], Tensor] = reference.dropout
    cross_entropy: Callable[[Tensor, Tensor, float, float | None], Tensor] = reference.cross_entropy
    rms_norm: Callable[..., Tensor] = reference.rms_norm
    flash_attention: bool = False
    short_attention: bool = False
    cpu_matmul: str | None = None  # the name of what stands in for torch's
    # These two need no choosing by case. They return None for a case that they cannot take.
    try_dropped: Callable[[Tensor, Tensor, reference.Mask, reference.Side], Tensor | None] | None = None
    try_fused: Callable[[Tensor, QuantizedWeight, bool, Tensor | None], Tensor | None] | None = None
    fused_matmuls: Mapping[str, FusedMatmul] = field(default_factory=dict)
    # By `case_name`, which of `fused_matmuls` to use. Any other case is dequantized first.
    choices: Mapping[str, str] = field(default_factory=dict)

    @property
    def matmuls(self) -> dict[str, str]:
        """What a later start has to keep, to give the same bits."""
        on_a_cpu = {"dense": self.cpu_matmul, "adapters": "AVX2" if self.try_dropped else None}
        return dict(self.choices) | {use: name for use, name in on_a_cpu.items() if name}

    def matmul(self, x: Tensor, weight: QuantizedWeight, backward: bool, into: Tensor | None = None) -> Tensor:
        """`x @ W.T`, or `x @ W` in the backward pass. If there is an `into`, the product is added to it."""
        if self.choices and len(x) and (choice := self.choices.get(case_name(weight, backward, len(x)))):
            return self.fused_matmuls[choice](x, weight, backward, into)
        if self.try_fused and (out := self.try_fused(x, weight, backward, into)) is not None:
            return out
        dense = self.dequantize(weight, x.dtype)
        return self.dense_matmul(x, dense if backward else dense.T, into)

    def dropped_matmul(self, x: Tensor, matrix: Tensor, mask: reference.Mask | None, side: reference.Side) -> Tensor:
        """`x @ matrix`, with dropout on one of the two or on their product."""
        if mask is None:
            return self.dense_matmul(x, matrix, None)
        if self.try_dropped and (out := self.try_dropped(x, matrix, mask, side)) is not None:
            return out
        if side == "left":
            return self.dense_matmul(self.dropout(x, mask, x.new_empty(x.shape)), matrix, None)
        if side == "right":
            return self.dense_matmul(x, self.dropout(matrix, mask, matrix.new_empty(matrix.shape)), None)
        return self.dropout(out := self.dense_matmul(x, matrix, None), mask, out)


TORCH_KERNELS = Kernels()


def is_interpreted(device: torch.device) -> bool:
    return device.type == "cpu"


def triton_kernels(device: torch.device) -> Kernels:
    """With no fused matmul chosen yet: `tuning` does that."""
    if is_interpreted(device):
        # Read when a kernel is defined, hence the late imports. The kernels call only Triton's builtins, not its
        # library functions such as `tl.zeros`, which stay compiled if Triton was imported earlier.
        os.environ["TRITON_INTERPRET"] = "1"
    from . import cross_entropy, dequantize, dropout, matmul, rope, swiglu

    return replace(
        TORCH_KERNELS,
        name="triton",
        dequantize=dequantize.dequantize,
        swiglu=swiglu.swiglu,
        swiglu_backward=swiglu.swiglu_backward,
        rope=rope.rope,
        dropout=dropout.dropout,
        cross_entropy=cross_entropy.cross_entropy,
        fused_matmuls={name: partial(matmul.matmul, tiles) for name, tiles in matmul.tiles_for(device).items()},
    )
