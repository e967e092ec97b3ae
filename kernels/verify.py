"""Compares a set of kernels with the references, on the device that is to run them."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import methodcaller

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fsdpqlora.kernels import reference
from fsdpqlora.kernels.cpu.attention import attend_short
from fsdpqlora.kernels.dispatch import TORCH_KERNELS, Kernels
from fsdpqlora.kernels.gpu.varlen_attention import varlen_attention
from fsdpqlora.kernels.int8_reference import largest_inputs, weight_scales
from fsdpqlora.kernels.quantized_weight import WeightKind
from fsdpqlora.kernels.random_inputs import RandomInputs

# The relative error allows for a few roundings, because kernels sum in different orders.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
INT8_TOLERANCE = 0.03  # against the exact product. On normal values, rounding both operands gives about half of this


def compare(operation: str, actual: Tensor, expected: Tensor, *, tolerance: float | None = None) -> None:
    size = torch.linalg.vector_norm(expected, dtype=torch.float32)
    error = float(torch.linalg.vector_norm(actual - expected, dtype=torch.float32) / size)
    if not error <= (tolerance or TOLERANCE[expected.dtype]):
        raise ArithmeticError(f"{operation} differs from the reference by {error:.1e}")


def verify(kernels: Kernels, kinds: Iterable[WeightKind], inputs: RandomInputs) -> None:
    """Raises unless the kernels agree with the references. `autotune` checks each fused matmul that it chooses."""

    def check(operation: str, compute: Callable[[Kernels], Tensor]) -> None:
        compare(operation, compute(kernels), compute(TORCH_KERNELS))

    for kind in kinds:
        if kind.experts:
            verify_grouped(kernels, kind._replace(experts=3), inputs)
        else:
            check(f"dequantizing {kind.shape}", methodcaller("dequantize", inputs.weight(kind), inputs.dtype))
    x, y, z = (inputs.normal(9, 4608) for _ in range(3))
    heads = x.view(9, -1, 128)
    cos, sin = inputs.normal(2, 9, 128)
    mask = inputs.mask(*x.shape)
    targets = inputs.integers(x.shape[1], len(x))

    def gradients(backward: Callable[[Tensor, Tensor, Tensor], None]) -> Tensor:
        both = torch.stack([x, y])
        backward(both[0], both[1], z)
        return both

    def cross_entropy(each: Kernels, cap: float | None) -> Tensor:
        logits = x.clone()
        losses = each.cross_entropy(logits, targets, 2.0, cap)
        return logits * losses[:, None].to(x.dtype)

    check("SwiGLU", lambda each: each.swiglu(x, y))
    check("SwiGLU's gradient", lambda each: gradients(each.swiglu_backward))
    check("GeGLU", lambda each: each.geglu(x, y))
    check("GeGLU's gradient", lambda each: gradients(each.geglu_backward))
    check("RoPE", lambda each: torch.cat([each.rope(heads, cos, sin, backward) for backward in (False, True)]))
    narrow = inputs.normal(9, 16)
    check("dropout on the input", lambda each: each.dropped_matmul(x, y.T, mask, "x"))
    check("dropout for A's gradient", lambda each: each.dropped_matmul(narrow.T, x, mask, "matrix"))
    check("dropout on the product", lambda each: each.dropped_matmul(narrow[:, :9], y, mask, "product", z.clone()))
    check("cross-entropy", lambda each: torch.cat([cross_entropy(each, cap) for cap in (None, 5.0)]))


def verify_grouped(kernels: Kernels, kind: WeightKind, inputs: RandomInputs) -> None:
    """Compares the grouped matmuls, with few rows for each expert and with many."""
    stack = inputs.stack(kind)
    for rows in (20 * kind.experts, 260 * kind.experts):
        groups = inputs.groups(rows, kind.experts)
        grad_out, x, narrow = (inputs.normal(rows, width) for width in (*kind.shape, 4))
        calls = [
            methodcaller("grouped_matmul", x, stack, groups, False),
            methodcaller("grouped_matmul", grad_out, stack, groups, True),
            methodcaller("grouped_dense_matmul", x, inputs.normal(kind.experts, 4, x.shape[1]).mT, groups),
            methodcaller("grouped_dense_matmul", narrow, inputs.normal(kind.experts, 4, x.shape[1]), groups),
            methodcaller("grouped_weight_grad", x, narrow, groups),
            methodcaller("grouped_weight_grad", narrow, grad_out, groups),
        ]
        for call in calls:
            compare(f"a grouped matmul of {kind.shape}", call(kernels), call(TORCH_KERNELS))


def verify_int8(kernels: Kernels, kinds: Iterable[WeightKind], inputs: RandomInputs) -> None:
    """Raises unless both passes are near the exact product, for a number of tokens that no tile divides."""
    for weight in map(inputs.weight, kinds):
        dense = kernels.dequantize(weight, inputs.dtype)
        for matrix, scales in zip((dense, dense.T), weight_scales(dense), strict=True):
            x = inputs.normal(139, matrix.shape[1])
            outliers = largest_inputs(x) if matrix is dense else None
            expected = x @ matrix.T
            out = expected.clone()
            quantized = kernels.int8_weight(weight, scales, outliers, inputs.dtype)
            kernels.int8_matmul(kernels.int8_rows(x, outliers), quantized, out, True)
            compare(f"the INT8 matmul of {weight.shape}", out - expected, expected, tolerance=INT8_TOLERANCE)


def verify_delta_rule(kernel: Callable[..., Tensor], inputs: RandomInputs) -> None:
    """Compares outputs and gradients for two documents, with Qwen3.5's head size."""
    cu_seqlens = torch.tensor([0, 30, 100])
    states = [inputs.normal(1, 100, heads, 128) for heads in (2, 2, 4)]
    states += [-inputs.normal(1, 100, 4).float().sigmoid() / 8, inputs.normal(1, 100, 4).sigmoid()]
    grad_out = inputs.normal(1, 100, 4, 128)

    def results(compute: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [each.clone().requires_grad_() for each in states]
        out = compute(*leaves, cu_seqlens.to(inputs.device), cu_seqlens)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad_out)]

    for actual, expected in zip(results(kernel), results(reference.delta_rule), strict=True):
        compare("the gated delta rule", actual, expected, tolerance=3 * TOLERANCE[inputs.dtype])


def verify_flash_attention(inputs: RandomInputs) -> None:
    cu_seqlens = torch.tensor([0, 30, 100], dtype=torch.int32, device=inputs.device)
    for window, slice_tokens in ((None, 0), (5, 0), (None, 50), (5, 50)):
        kernel = partial(
            varlen_attention, cu_seqlens=cu_seqlens, max_seqlen=70, window=window, slice_tokens=slice_tokens
        )
        _verify_attention(kernel, window, inputs)


def verify_flash_sinks(inputs: RandomInputs) -> None:
    cu_seqlens = torch.tensor([0, 30, 100], dtype=torch.int32, device=inputs.device)
    sinks = inputs.normal(4) + 3
    _verify_attention(
        partial(varlen_attention, cu_seqlens=cu_seqlens, max_seqlen=70, window=5, sinks=sinks), 5, inputs, sinks
    )


def verify_short_attention(inputs: RandomInputs) -> None:
    _verify_attention(partial(attend_short, seq_lens=(30, 70)), None, inputs)


def _verify_attention(
    kernel: Callable[..., Tensor], window: int | None, inputs: RandomInputs, sinks: Tensor | None = None
) -> None:
    """Compares outputs and gradients with attention under a mask, for two documents with shared keys."""
    document = torch.arange(100, device=inputs.device) >= 30
    visible = (document[:, None] == document).tril().triu(1 - (window or 100))
    states = [inputs.normal(100, heads, 64).requires_grad_() for heads in (4, 2, 2)]
    grad_out = inputs.normal(100, 4, 64)
    q, k, v = (each.float().transpose(0, 1) for each in states)
    if sinks is not None:  # each is one more key, with a value of zero
        k, v = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (k, v))
        bias = torch.where(visible, 0.0, -torch.inf).expand(4, -1, -1)
        visible = torch.cat([bias, sinks.float()[:, None, None].expand(-1, 100, 1)], dim=2)
    masked = scaled_dot_product_attention(q, k, v, visible, scale=0.2, enable_gqa=True)
    outputs = kernel(*states, scale=0.2), masked.transpose(0, 1).to(inputs.dtype)
    results = (torch.cat([out.detach().clone(), *torch.autograd.grad(out, states, grad_out)], 1) for out in outputs)
    compare("attention", *results)
