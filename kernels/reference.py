"""Each kernel in plain PyTorch: what the Triton ones are held against, and what runs without them."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from .storage import NESTED_BLOCK, NestedScales, QuantizedWeight, unpack


def block_scales(scales: Tensor | NestedScales) -> Tensor:
    if isinstance(scales, Tensor):
        return scales
    outer = scales.scales.repeat_interleave(NESTED_BLOCK)[: len(scales.codes)]
    return scales.table.index_select(0, scales.codes.int()).mul_(outer).add_(scales.offset)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    if weight.affine:
        values = unpack(weight.codes, weight.bits).float().sub_(weight.levels[:, None])
    else:
        # One 8-byte look-up a byte yields both of its floats, which is faster than unpacking nibbles.
        pairs = torch.cartesian_prod(weight.levels, weight.levels).view(torch.int64).flatten()
        values = pairs.index_select(0, weight.codes.flatten().int()).view(torch.float32).view(len(weight.codes), -1)
    values *= block_scales(weight.scales)[:, None]
    rows, columns = weight.shape
    return values.flatten()[: rows * columns].view(rows, columns).to(dtype)


def dense_matmul(x: Tensor, matrix: Tensor, into: Tensor | None) -> Tensor:
    return x @ matrix if into is None else into.addmm_(x, matrix)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def swiglu_backward(gate: Tensor, up: Tensor, gradient: Tensor) -> None:
    """Overwrites `gate` and `up` with their gradients."""
    activation = silu(gate)
    torch.ops.aten.silu_backward.grad_input(up.mul_(gradient), gate, grad_input=gate)
    torch.mul(gradient, activation, out=up)


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Rotates [tokens, heads, width] by [tokens, width], pairing each value with the one half a head further."""
    (low, high), (sin_low, sin_high) = x.chunk(2, -1), sin[:, None].chunk(2, -1)
    if backward:
        sin_low, sin_high = -sin_high, -sin_low
    out = x * cos[:, None]
    out_low, out_high = out.chunk(2, -1)
    out_low.addcmul_(high, sin_low, value=-1)
    out_high.addcmul_(low, sin_high)
    return out.to(x.dtype)


class Mask(NamedTuple):
    """Keeps value (i, j) by the top bits of `rows[i] * salt * columns[j]`, which are random odd 32-bit integers.

    That is multiply-shift hashing: a mask costs one multiplication a value to make again, and is never stored.
    """

    rows: Tensor
    columns: Tensor
    salt: int
    rate: float

    @property
    def threshold(self) -> int:
        return int(self.rate * 2**32) - 2**31


Side = Literal["left", "right", "product"]  # of a matmul, which a mask is laid on


def dropout(x: Tensor, mask: Mask, out: Tensor) -> Tensor:
    """Zeroes values, and leaves it to the caller to scale the others. `out` may be `x`."""
    keys = (mask.rows * mask.salt)[:, None], mask.columns[: x.shape[1]]
    if x.dtype != torch.float32:
        return torch.mul(x, torch.mul(*keys) > mask.threshold, out=out)
    bits = out.view(torch.int32)
    hashes = torch.mul(*keys, out=None if out is x else bits)  # writing to fresh memory is most of the cost
    # One vectorized pass, which a CPU does several times faster than it multiplies by booleans.
    torch.ops.aten.threshold_backward.grad_input(x.view(torch.int32), hashes, mask.threshold, grad_input=bits)
    return out


def rms_norm(x: Tensor, shape: tuple[int], weight: Tensor, epsilon: float) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32 and not weight.requires_grad:  # where torch's operator is not fused
        return _FrozenNorm.apply(x, weight, epsilon)
    return torch.nn.functional.rms_norm(x, shape, weight, epsilon)


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        gradient = gradient * weight
        along_x = torch.linalg.vecdot(gradient, x)[..., None].mul_(scale.square() / -x.shape[-1])
        return gradient.addcmul_(x, along_x).mul_(scale), None, None


def cross_entropy(logits: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    """Each row's loss on `cap * tanh(scale * logits / cap)`. Overwrites `logits` with the gradient of their sum."""
    values, targets = logits.float(), targets[:, None]
    slope = values.mul_(scale / cap).tanh_().square().neg_().add_(1) if cap else None
    if (cap or scale) != 1:
        values *= cap or scale
    chosen = values.sub_(values.amax(1, keepdim=True)).gather(1, targets)
    total = values.exp_().sum(1, keepdim=True)
    values.mul_(scale / total).scatter_add_(1, targets, torch.full_like(total, -scale))
    logits.copy_(values if slope is None else values.mul_(slope))
    return (total.log() - chosen)[:, 0]
