"""Computes SwiGLU and its gradients in Triton. All tensors have one shape, and s = sigmoid(gate):

out = gate * s * up
grad_gate = grad_out * up * s * (1 + gate * (1 - s))
grad_up = grad_out * gate * s

GeGLU with tanh's approximation is the same with s = sigmoid(a * gate + b * gate**3), and that slope in grad_gate.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

CONSTANTS = {"TILE": 2048}


@triton.jit
def swiglu_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    other: tl.tensor,
    size: tl.int64,
    TILE: tl.constexpr,
    GELU: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Writes the result to `other`. With BACKWARD, `other` is grad_out, and gradients overwrite `gate` and `up`."""
    position = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = position < size
    stored: tl.constexpr = gate.dtype.element_ty
    g = tl.load(gate + position, mask=inside, other=0.0).to(tl.float32)
    u = tl.load(up + position, mask=inside, other=0.0).to(tl.float32)
    if GELU:
        sigmoid = 1 / (1 + tl.exp(-g * (1.5957691216 + 0.0713548163 * g * g)))  # a = sqrt(8 / pi), b = 0.044715 * a
        g_times_slope = g * (1.5957691216 + 0.2140644488 * g * g)
    else:
        sigmoid = 1 / (1 + tl.exp(-g))
        g_times_slope = g
    if BACKWARD:
        scaled = tl.load(other + position, mask=inside, other=0.0).to(tl.float32) * sigmoid
        tl.store(gate + position, (scaled * u * (1 + g_times_slope * (1 - sigmoid))).to(stored), mask=inside)
        tl.store(up + position, (scaled * g).to(stored), mask=inside)
    else:
        tl.store(other + position, (g * sigmoid * u).to(stored), mask=inside)


def _launch(gate: Tensor, up: Tensor, other: Tensor, gelu: bool, backward: bool) -> None:
    size = gate.numel()
    swiglu_kernel[(math.ceil(size / CONSTANTS["TILE"]),)](
        gate, up, other, size, **CONSTANTS, GELU=gelu, BACKWARD=backward
    )


def swiglu(gate: Tensor, up: Tensor, gelu: bool = False) -> Tensor:
    out = torch.empty_like(gate)
    _launch(gate, up, out, gelu, backward=False)
    return out


def swiglu_backward(gate: Tensor, up: Tensor, grad_out: Tensor, gelu: bool = False) -> None:
    _launch(gate, up, grad_out.contiguous(), gelu, backward=True)
