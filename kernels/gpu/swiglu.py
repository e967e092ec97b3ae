"""`silu(gate) * up` and its gradients, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

CONSTANTS = {"TILE": 2048}


@triton.jit
def swiglu_kernel(
    gate: tl.tensor, up: tl.tensor, other: tl.tensor, size: tl.int64, TILE: tl.constexpr, BACKWARD: tl.constexpr
) -> None:
    """`other` takes the result, or holds its gradient."""
    position = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = position < size
    stored: tl.constexpr = gate.dtype.element_ty
    g = tl.load(gate + position, mask=inside, other=0.0).to(tl.float32)
    u = tl.load(up + position, mask=inside, other=0.0).to(tl.float32)
    sigmoid = 1 / (1 + tl.exp(-g))
    if BACKWARD:
        scaled = tl.load(other + position, mask=inside, other=0.0).to(tl.float32) * sigmoid
        tl.store(gate + position, (scaled * u * (1 + g * (1 - sigmoid))).to(stored), mask=inside)
        tl.store(up + position, (scaled * g).to(stored), mask=inside)
    else:
        tl.store(other + position, (g * sigmoid * u).to(stored), mask=inside)


def _launch(gate: Tensor, up: Tensor, other: Tensor, backward: bool) -> None:
    size = gate.numel()
    swiglu_kernel[(triton.cdiv(size, CONSTANTS["TILE"]),)](gate, up, other, size, **CONSTANTS, BACKWARD=backward)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    _launch(gate, up, out := torch.empty_like(gate), backward=False)
    return out


def swiglu_backward(gate: Tensor, up: Tensor, gradient: Tensor) -> None:
    _launch(gate, up, gradient.contiguous(), backward=True)
