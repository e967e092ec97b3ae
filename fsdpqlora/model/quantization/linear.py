"""Defines frozen linear layers whose weights stay quantized, in parameters that FSDP can shard."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.kernels.dispatch import TORCH_KERNELS
from fsdpqlora.kernels.quantized_weight import BLOCK, QuantizedWeight, WeightKind
from fsdpqlora.model.hf.modules import linear_shape
from fsdpqlora.model.quantization.int8 import Int8Matmul
from fsdpqlora.weights.lazy import LazyTensor

# Bytes are stored four to a float, since FSDP in torch 2.11 cannot shard integers. Never cast such a tensor.
WORD = torch.float32


class ShardWriter(Protocol):
    """Writes one weight from its source into this rank's shard."""

    span: range  # the values of the flattened tensor that this rank needs

    def write(self, offset: int, values: Tensor) -> None:
        """Takes the values from `offset` within the span. Pieces arrive in order."""

    def finish(self) -> None:
        """Runs on every rank, even one whose span is empty."""


class CodeCopier:
    """The base of writers whose source is already quantized. They read no values, and copy the codes in `finish`."""

    span = range(0)

    def write(self, offset: int, values: Tensor) -> None:
        raise AssertionError("an empty span has no pieces")


class QuantizedLinear(nn.Module):
    """`codes` has a row for each block of 64 values, so ranks hold whole blocks whatever the layer's width.

    A quantizer is a subclass that adds its scales, and says how they are made, read and filled.
    """

    affine: bool
    block = BLOCK
    depends_on_device = False  # whether a GPU and a CPU produce different codes

    @classmethod
    def replacing(cls, linear: nn.Module, config: ModelConfig, dtype: torch.dtype) -> "QuantizedLinear":
        raise NotImplementedError

    @staticmethod
    def check_library(device: torch.device) -> None:
        raise NotImplementedError

    @staticmethod
    def loading_bytes(weights: int, on_a_gpu: bool) -> int:
        """Returns the temporary bytes needed to quantize a tensor of `weights` values."""
        return weights // 4 + 16 * min(weights, 2**22)

    def __init__(self, linear: nn.Module, bits: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = linear_shape(linear)
        self.out_features, self.in_features = self.shape
        self.bits = bits
        self.compute_dtype = dtype
        self.kernels = TORCH_KERNELS
        self.blocks = math.ceil(self.out_features * self.in_features / self.block)
        self.bias: Any = linear.bias
        self.int8: Int8Matmul | None = None
        self.codes = frozen_parameter(self.blocks, self.block * bits // 8 // WORD.itemsize)

    def quantized_weight(self) -> QuantizedWeight:
        """Returns a view that is valid only while FSDP has this layer gathered."""
        return self.view_of(self, matrices=())

    def view_of(self, holder: Any, matrices: tuple[int, ...]) -> QuantizedWeight:
        """Views `holder`'s codes and scales in this layer's format. `matrices` is (count,) for a stack, or else ()."""
        raise NotImplementedError

    def shard_writer(self, source: LazyTensor, device: torch.device, turn: int) -> ShardWriter:
        """Returns this layer's writer. `turn` is the weight's index, by which ranks can take turns quantizing."""
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        """Returns a temporary dense copy, because some models multiply by a layer's weight without calling it."""
        return self.kernels.dequantize(self.quantized_weight(), self.compute_dtype)

    @property
    def kind(self) -> WeightKind:
        return WeightKind(self.shape, self.bits, self.affine, self.block)

    def matmul(self, x: Tensor, backward: bool, into: Tensor | None = None) -> Tensor:
        """Does `Kernels.matmul` with this layer's weight."""
        if self.int8 and self.int8.wants_calibration:
            self.int8.calibrate(x, self.weight)
        if self.int8 and self.int8.is_enabled:
            return self.int8(x, self.quantized_weight(), self.kernels, backward, into)
        return self.kernels.matmul(x, self.quantized_weight(), backward, into)

    def forward(self, x: Tensor) -> Tensor:
        flat = x.to(self.compute_dtype).reshape(-1, self.in_features)
        out = _QuantizedMatmul.apply(flat, self).view(*x.shape[:-1], self.out_features)
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bits={self.bits}"


def frozen_parameter(*shape: int, dtype: torch.dtype = WORD) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class _QuantizedMatmul(torch.autograd.Function):
    """Computes `out = x @ W.T` for x [tokens, in], and `grad_x = grad_out @ W`.

    It saves the layer instead of the weight, because FSDP frees the weight and gathers it again for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return layer.matmul(x, backward=False)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.matmul(grad_out, backward=True), None
