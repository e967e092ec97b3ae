"""A frozen linear layer whose weight stays quantized, in parameters that FSDP can shard."""

from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.dispatch import Kernels
from ..kernels.storage import BLOCK, NESTED_BLOCK, NestedScales, QuantizedWeight
from .skeleton import modules_of_layers

# Bytes are stored four to a float, since FSDP in torch 2.11 cannot shard integers. Nothing may cast these.
WORD = torch.float32


def quantize(model: Any, double_quant: bool, dtype: torch.dtype, kernels: Kernels) -> None:
    """The pass: every linear layer inside a decoder layer becomes a `QuantizedLinear`."""
    for name, linear in modules_of_layers(model, nn.Linear).items():
        model.set_submodule(name, QuantizedLinear(linear, double_quant, dtype, kernels))


class QuantizedLinear(nn.Module):
    """`codes` has a row for each block of 64 values, so ranks hold whole blocks whatever the layer's width."""

    table: Tensor
    nested_table: Tensor
    nested_scales: Tensor
    nested_offset: Tensor

    def __init__(self, linear: nn.Linear, double_quant: bool, dtype: torch.dtype, kernels: Kernels) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.double_quant, self.compute_dtype, self.kernels = double_quant, dtype, kernels
        self.bias = linear.bias
        blocks = -(-linear.weight.numel() // BLOCK)
        self.codes = _frozen(blocks, BLOCK // 2 // WORD.itemsize)
        self.scales = _frozen(-(-blocks // WORD.itemsize) if double_quant else blocks)
        # These are tiny, so every rank keeps them whole.
        nested = {"nested_table": 256, "nested_scales": -(-blocks // NESTED_BLOCK), "nested_offset": 1}
        for name, size in ({"table": 16} | (nested if double_quant else {})).items():
            self.register_buffer(name, torch.empty(size, dtype=torch.float32), persistent=False)

    def quantized_weight(self) -> QuantizedWeight:
        """Valid only while FSDP has this layer gathered."""
        scales: Tensor | NestedScales = self.scales
        if self.double_quant:
            scale_codes = self.scales.view(torch.uint8)[: len(self.codes)]
            scales = NestedScales(scale_codes, self.nested_table, self.nested_scales, self.nested_offset)
        return QuantizedWeight((self.out_features, self.in_features), self.codes.view(torch.uint8), scales, self.table)

    def forward(self, x: Tensor) -> Tensor:
        flat = x.to(self.compute_dtype).reshape(-1, self.in_features)
        out = _QuantizedMatmul.apply(flat, self).view(*x.shape[:-1], self.out_features)
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, double_quant={self.double_quant}"


def _frozen(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=WORD, device="meta"), requires_grad=False)


class _QuantizedMatmul(torch.autograd.Function):
    """Keeps the layer rather than its weight: by the backward pass, FSDP has freed that and gathered it anew."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return layer.kernels.matmul(x, layer.quantized_weight(), False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.kernels.matmul(gradient, ctx.layer.quantized_weight(), True), None
