"""What a trace runs in the place of code that fake tensors cannot: the same allocations, and none of the arithmetic."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.dispatch import TORCH_KERNELS, Kernels
from ..kernels.storage import QuantizedWeight
from ..model.experts import Experts


def gpu_kernels(triton: bool) -> Kernels:
    kernels = replace(TORCH_KERNELS, rms_norm=_FusedNorm.apply, flash_attention=True)
    if not triton:
        return kernels
    return replace(
        kernels,
        dequantize=_dequantize,
        swiglu=torch.mul,
        swiglu_backward=lambda gate, up, gradient: _nothing(gate.mul_(gradient), up.neg_()),
        rope=lambda x, cos, sin, backward: x.contiguous().clone(),
        dropout=lambda x, mask, out: torch.neg(x, out=out),
        cross_entropy=lambda logits, *_: logits.neg_().new_empty(len(logits), dtype=torch.float32),
    )


def _nothing(*results: Tensor) -> None:
    pass


def _dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    scales = weight.codes.new_zeros(len(weight.codes), dtype=torch.float32)
    return scales.new_zeros(weight.shape, dtype=dtype)


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Any, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _ = ctx.saved_tensors
        return gradient * x, None, weight.clone() if ctx.needs_input_grad[2] else None, None


def fix_routing(model: nn.Module) -> None:
    """Sends every token to the same few experts, which takes the most memory."""
    module: Any
    for module in model.modules():
        if isinstance(module, Experts):
            module.count_tokens = partial(_crowded, len(module))  # type: ignore[method-assign]
        elif getattr(getattr(module, "down_proj", None), "ndim", 0) == 3 and hasattr(module, "_apply_gate"):
            module.forward = partial(_fused_experts, module)


def _crowded(experts: int, chosen: Tensor) -> list[int]:
    tokens, each = chosen.shape
    return [tokens] * each + [0] * (experts - each)


def _fused_experts(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    def multiply(x: Tensor, matrix: Tensor) -> Tensor:
        return x @ (matrix if getattr(experts, "is_transposed", False) else matrix.T)

    total = torch.zeros_like(hidden)
    for index in range(chosen.shape[1]):
        inner = experts._apply_gate(multiply(hidden.clone(), experts.gate_up_proj[index]))
        total = total + (multiply(inner, experts.down_proj[index]) * weights[:, index, None]).to(total.dtype)
    return total
