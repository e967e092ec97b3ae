"""Implements each kernel in plain PyTorch, as the reference and the fallback for the Triton and C kernels."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from fsdpqlora.kernels.dropout_mask import Mask
from fsdpqlora.kernels.quantized_weight import NESTED_BLOCK, NestedScales, QuantizedWeight, unpack


def block_scales(scales: Tensor | NestedScales) -> Tensor:
    if isinstance(scales, Tensor):
        return scales
    outer = scales.scales.repeat_interleave(NESTED_BLOCK, dim=-1)[..., : scales.codes.shape[-1]]
    inner = scales.table.index_select(0, scales.codes.int().flatten()).view(scales.codes.shape)
    return inner.mul_(outer).add_(scales.offset).flatten()


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Returns the dense weight, [out, in]. `QuantizedWeight` has the formula."""
    if weight.affine:
        values = unpack(weight.codes, weight.bits).float().sub_(weight.levels[:, None])
    else:
        # One 8-byte look-up per byte yields both of its floats, which is faster than unpacking nibbles.
        pairs = torch.cartesian_prod(weight.levels, weight.levels).view(torch.int64).flatten()
        values = pairs.index_select(0, weight.codes.flatten().int()).view(torch.float32).view(len(weight.codes), -1)
    values *= block_scales(weight.scales)[:, None]
    rows, columns = weight.shape
    return values.flatten()[: rows * columns].view(rows, columns).to(dtype)


def dense_matmul(x: Tensor, matrix: Tensor, into: Tensor | None) -> Tensor:
    """Returns `x @ matrix`, which is added to `into` if there is one."""
    return x @ matrix if into is None else into.addmm_(x, matrix)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`. All tensors are [tokens, intermediate_size]."""
    return silu(gate).mul_(up)


def swiglu_backward(gate: Tensor, up: Tensor, grad_out: Tensor) -> None:
    """Overwrites `gate` with `grad_out * up * silu'(gate)`, and `up` with `grad_out * silu(gate)`."""
    activation = silu(gate)
    torch.ops.aten.silu_backward.grad_input(up.mul_(grad_out), gate, grad_input=gate)
    torch.mul(grad_out, activation, out=up)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """Does what `swiglu` does, with GELU in tanh's approximation."""
    return gelu(gate, approximate="tanh").mul_(up)


def geglu_backward(gate: Tensor, up: Tensor, grad_out: Tensor) -> None:
    activation = gelu(gate, approximate="tanh")
    torch.ops.aten.gelu_backward.grad_input(up.mul_(grad_out), gate, approximate="tanh", grad_input=gate)
    torch.mul(grad_out, activation, out=up)


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Returns `x * cos + rotate_half(x) * sin`, or its gradient if x is grad_out.

    x is [tokens, heads, head_dim], and cos and sin are [tokens, head_dim].
    """
    low, high = x.chunk(2, -1)
    sin_low, sin_high = sin[:, None].chunk(2, -1)
    if backward:
        sin_low, sin_high = -sin_high, -sin_low
    out = x * cos[:, None]
    out_low, out_high = out.chunk(2, -1)
    out_low.addcmul_(high, sin_low, value=-1)
    out_high.addcmul_(low, sin_high)
    return out.to(x.dtype)


def dropout(x: Tensor, mask: Mask, out: Tensor) -> Tensor:
    """Zeroes values of x [tokens, features], and leaves it to the caller to scale the others. `out` may be `x`."""
    keys = (mask.rows * mask.salt)[:, None], mask.columns[: x.shape[1]]
    if x.dtype != torch.float32:
        return torch.mul(x, torch.mul(*keys) > mask.threshold, out=out)
    bits = out.view(torch.int32)
    hashes = torch.mul(*keys, out=None if out is x else bits)  # writing to fresh memory is most of the cost
    # One vectorized pass, which a CPU does several times faster than it multiplies by booleans.
    torch.ops.aten.threshold_backward.grad_input(x.view(torch.int32), hashes, mask.threshold, grad_input=bits)
    return out


def rms_norm(x: Tensor, shape: tuple[int], weight: Tensor | None, epsilon: float) -> Tensor:
    is_frozen = weight is not None and not weight.requires_grad
    if x.is_cpu and x.dtype == torch.float32 and is_frozen:  # where torch's operator is not fused
        return _FrozenNorm.apply(x, weight, epsilon)
    return torch.nn.functional.rms_norm(x, shape, weight, epsilon)


class _FrozenNorm(torch.autograd.Function):
    """Computes RMSNorm over the last dimension of x [..., hidden_size], for a weight that does not train.

    scale = rsqrt(mean(x**2) + epsilon)
    out = x * scale * weight
    g = grad_out * weight
    grad_x = scale * (g - x * scale**2 * mean(g * x))
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        g = grad_out * weight
        along_x = torch.linalg.vecdot(g, x)[..., None].mul_(scale.square() / -x.shape[-1])
        return g.addcmul_(x, along_x).mul_(scale), None, None


def cross_entropy(logits: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    """Returns each row's loss as fp32 [tokens], and overwrites `logits` [tokens, vocab_size] with their gradient.

    z = cap * tanh(scale * logits / cap), or scale * logits without a cap
    loss = logsumexp(z) - z[target]
    grad_logits = (softmax(z) - onehot(target)) * scale * (1 - (z / cap)**2)
    """
    z = logits.float()
    targets = targets[:, None]
    slope = None
    if cap:
        z.mul_(scale / cap).tanh_()
        slope = z.square().neg_().add_(1)
        z.mul_(cap)
    elif scale != 1:
        z.mul_(scale)
    z.sub_(z.amax(1, keepdim=True))
    target_logits = z.gather(1, targets)
    sum_exp = z.exp_().sum(1, keepdim=True)
    grad_logits = z.mul_(scale / sum_exp).scatter_add_(1, targets, torch.full_like(sum_exp, -scale))
    if slope is not None:
        grad_logits.mul_(slope)
    logits.copy_(grad_logits)
    return (sum_exp.log() - target_logits)[:, 0]


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor, cu_seqlens_cpu: Tensor
) -> Tensor:
    """Computes the gated delta rule a token at a time, which is fast enough only for a check.

    query, key and value are [1, tokens, heads, size], where value may have more heads. g and beta lack the last
    dimension. With q and k normalized, and a state of zero at the start of each document:

    state = state * exp(g)
    state = state + outer(k, beta * (v - k @ state))
    out = q @ state / sqrt(size)
    """
    sharing = value.shape[2] // key.shape[2]
    q, k = (each[0].float().repeat_interleave(sharing, dim=1) for each in (query, key))
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    outputs = []
    for start, stop in pairwise(cu_seqlens_cpu.tolist()):
        state = k.new_zeros(*k.shape[1:], value.shape[3])
        for token in range(start, stop):
            state = state * g[0, token, :, None, None].exp()
            change = beta[0, token, :, None, None] * (value[0, token, :, None] - k[token, :, None] @ state)
            state = state + k[token, :, :, None] * change
            outputs.append((q[token, :, None] @ state)[:, 0])
    return (torch.stack(outputs)[None] * k.shape[2] ** -0.5).to(value.dtype)
