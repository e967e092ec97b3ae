"""Compares a set of kernels with the references, on the device that is to run them."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import methodcaller

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .attention import attend
from .dispatch import TORCH_KERNELS, Kernels
from .samples import Samples, WeightKind
from .short_attention import attend_short

# Relative error: a few roundings of the result, as the order of the sum differs.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def compare(operation: str, actual: Tensor, expected: Tensor) -> None:
    size = torch.linalg.vector_norm(expected, dtype=torch.float32)
    error = float(torch.linalg.vector_norm(actual - expected, dtype=torch.float32) / size)
    if not error <= TOLERANCE[expected.dtype]:
        raise ArithmeticError(f"{operation} differs from the reference by {error:.1e}")


def verify(kernels: Kernels, kinds: Iterable[WeightKind], samples: Samples) -> None:
    """Raises unless they agree. `tuning` checks each fused matmul that it chooses."""

    def check(operation: str, compute: Callable[[Kernels], Tensor]) -> None:
        compare(operation, compute(kernels), compute(TORCH_KERNELS))

    for weight in map(samples.weight, kinds):
        check(f"dequantizing {weight.shape}", methodcaller("dequantize", weight, samples.dtype))
    x, y, z = (samples.normal(9, 4608) for _ in range(3))
    heads, (cos, sin) = x.view(9, -1, 128), samples.normal(2, 9, 128)
    mask, targets = samples.mask(*x.shape), samples.whole(x.shape[1], len(x))

    def swiglu_gradients(each: Kernels) -> Tensor:
        both = torch.stack([x, y])
        each.swiglu_backward(both[0], both[1], z)
        return both

    def cross_entropy(each: Kernels, cap: float | None) -> Tensor:
        losses = each.cross_entropy(logits := x.clone(), targets, 2.0, cap)
        return logits * losses[:, None].to(x.dtype)

    check("SwiGLU", lambda each: each.swiglu(x, y))
    check("SwiGLU's gradient", swiglu_gradients)
    check("RoPE", lambda each: torch.cat([each.rope(heads, cos, sin, backward) for backward in (False, True)]))
    check("dropout", lambda each: each.dropout(x, mask, torch.empty_like(x)))
    check("cross-entropy", lambda each: torch.cat([cross_entropy(each, cap) for cap in (None, 5.0)]))


def verify_flash_attention(samples: Samples) -> None:
    offsets = torch.tensor([0, 30, 100], dtype=torch.int32, device=samples.device)
    for window in (None, 5):
        _verify_attention(partial(attend, offsets=offsets, longest=70, window=window), window, samples)


def verify_short_attention(samples: Samples) -> None:
    _verify_attention(partial(attend_short, lengths=(30, 70)), None, samples)


def _verify_attention(kernel: Callable[..., Tensor], window: int | None, samples: Samples) -> None:
    """Outputs and gradients, for documents of 30 and 70 tokens with shared keys, against attention under a mask."""
    document = torch.arange(100, device=samples.device) >= 30
    visible = (document[:, None] == document).tril().triu(1 - (window or 100))
    states = [samples.normal(100, heads, 64).requires_grad_() for heads in (4, 2, 2)]
    gradient = samples.normal(100, 4, 64)
    q, k, v = (each.float().transpose(0, 1) for each in states)
    masked = scaled_dot_product_attention(q, k, v, visible, scale=0.2, enable_gqa=True)
    outputs = kernel(*states, scale=0.2), masked.transpose(0, 1).to(samples.dtype)
    results = (torch.cat([out.detach(), *torch.autograd.grad(out, states, gradient)], 1) for out in outputs)
    compare("attention", *results)
