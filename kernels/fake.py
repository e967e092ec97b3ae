"""Stands in for code that cannot run on fake tensors, with the same allocations and none of the arithmetic."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.kernels.dispatch import TORCH_KERNELS, Kernels
from fsdpqlora.kernels.dropout_mask import DropTarget, Mask
from fsdpqlora.kernels.grouped_reference import Groups, expert_matrix
from fsdpqlora.kernels.int8_reference import OUTLIERS, Int8Rows, Outliers
from fsdpqlora.kernels.quantized_weight import QuantizedStack, QuantizedWeight, can_fuse
from fsdpqlora.kernels.reference import dense_matmul


def gpu_kernels(triton: bool, has_bf16: bool = True) -> Kernels:
    """Returns fakes of a GPU's kernels. A GPU without bf16 also lacks FlashAttention and Triton's dot."""
    kernels = replace(TORCH_KERNELS, rms_norm=_FusedNorm.apply, flash_attention=has_bf16, flash_sinks=has_bf16)
    if not triton:
        return kernels
    return replace(
        kernels,
        name="triton",
        dequantize=_dequantize,
        int8_rows=_int8_rows,
        fused_int8_weight=_int8_weight,
        int8_matmul=lambda x, weight, out, accumulate: None,
        swiglu=torch.mul,
        swiglu_backward=_swiglu_backward,
        geglu=torch.mul,
        delta_rule=_DeltaRule.apply,
        geglu_backward=_swiglu_backward,
        rope=lambda x, cos, sin, backward: x.contiguous().clone(),
        try_dropped=_dropped_matmul if has_bf16 else None,
        cross_entropy=lambda logits, *_: logits.neg_().new_empty(len(logits), dtype=torch.float32),
    )


def _swiglu_backward(gate: Tensor, up: Tensor, grad_out: Tensor) -> None:
    gate.mul_(grad_out)
    up.neg_()


def _dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    return weight.codes.new_zeros(weight.shape, dtype=dtype)


def _dropped_matmul(x: Tensor, matrix: Tensor, mask: Mask, drop: DropTarget, into: Tensor | None) -> Tensor | None:
    return None if x.dtype == torch.float32 else dense_matmul(x, matrix, into)


def _int8_rows(x: Tensor, outliers: Outliers | None) -> Int8Rows:
    outlier_values = x.new_empty(len(x), OUTLIERS) if outliers else None
    return Int8Rows(x.to(torch.int8), x.new_empty(len(x), dtype=torch.float32), outlier_values)


def _int8_weight(weight: QuantizedWeight, scales: Tensor, outliers: Outliers | None, dtype: torch.dtype) -> Int8Rows:
    values = weight.codes.new_empty(weight.shape if outliers else weight.shape[::-1], dtype=torch.int8)
    outlier_values = weight.codes.new_empty(weight.shape[0], OUTLIERS, dtype=dtype)
    weight.codes.new_empty(len(weight.codes), dtype=torch.float32)  # the blocks' scales
    return Int8Rows(values, scales, outlier_values)


class _FusedNorm(torch.autograd.Function):
    """Allocates and saves what torch's fused RMSNorm does on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Any, weight: Tensor | None, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _ = ctx.saved_tensors
        return grad_out * x, None, weight.clone() if ctx.needs_input_grad[2] else None, None


class _DeltaRule(torch.autograd.Function):
    """Allocates and saves what flash-linear-attention 0.6 does: it keeps a state for each chunk of 64 tokens."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor, _: Tensor
    ) -> Tensor:
        ctx.states = (v.shape[1] // 64 + len(cu_seqlens), v.shape[2], k.shape[3], v.shape[3])
        v = v.contiguous()
        ctx.save_for_backward(q.clone(), k.clone(), v, g.clone(), beta, v.new_zeros(*v.shape[:3], 64))
        temporaries = [v.clone() for _ in ("w", "u", "v_new")], v.new_zeros(ctx.states)
        return temporaries[0][0].clone()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, _ = ctx.saved_tensors
        states = [v.new_zeros(ctx.states) for _ in ("h", "dh")]
        like_v = [v.clone() for _ in ("do", "w", "u", "v_new", "dv", "dq", "dk", "dv2")]
        grads = (q.clone(), k.clone(), like_v[-1], g.clone(), beta.clone(), None, None)
        del states
        return grads


def with_fake_groups(kernels: Kernels, as_triton: bool) -> Kernels:
    """Stands in for the grouped matmuls, whose references read the experts' counts."""

    def matmul(x: Tensor, stack: QuantizedStack, groups: Groups, backward: bool, into: Tensor | None) -> Tensor:
        out = x.new_empty(len(x), stack.all.shape[1 if backward else 0]) if into is None else into
        if as_triton and can_fuse(stack.all) and x.dtype != torch.float32:
            x.new_empty(len(stack.all.codes), dtype=torch.float32)  # the blocks' scales
        else:
            TORCH_KERNELS.dequantize(expert_matrix(stack, 0), x.dtype)
        return out

    return replace(
        kernels,
        try_grouped=matmul,
        try_grouped_dense=lambda x, matrices, groups: x.new_empty(len(x), matrices.shape[2]),
        try_grouped_weight_grad=lambda x, grad_out, groups: x.new_empty(groups.experts, x.shape[1], grad_out.shape[1]),
    )
