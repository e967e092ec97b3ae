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

# Bytes are stored four to a float, since FSDP in torch 2.11 cannot shard integers. Nothing may cast these.
WORD = torch.float32


class ShardWriter(Protocol):
    """Takes one weight from its source into this rank's shard."""

    span: range  # the values of the flattened tensor that this rank needs

    def write(self, offset: int, values: Tensor) -> None:
        """Takes the values from `offset` within the span. Pieces arrive in order."""

    def finish(self) -> None:
        """Runs on every rank, even one whose span is empty."""


class CodeCopier:
    """Is the base of a `ShardWriter` whose source is already quantized. It reads no values, and copies in `finish`."""

    span = range(0)

    def write(self, offset: int, values: Tensor) -> None:
        raise AssertionError("an empty span has no pieces")


class QuantizedLinear(nn.Module):
    """`codes` has a row for each block of 64 values, so ranks hold whole blocks whatever the layer's width.

    A quantizer is a subclass that adds its scales, and says how they are made, read and filled.
    """

    affine: bool
    block = BLOCK
    depends_on_device = False  # whether a GPU and a CPU find other codes

    @classmethod
    def replacing(cls, linear: nn.Module, config: ModelConfig, dtype: torch.dtype) -> "QuantizedLinear":
        raise NotImplementedError

    @staticmethod
    def check_library(device: torch.device) -> None:
        raise NotImplementedError

    @staticmethod
    def loading_bytes(weights: int, on_a_gpu: bool) -> int:
        """Returns what quantizing a tensor of so many weights needs for a moment."""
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
        """Reads the tensors that `holder` has under this layer's names. They may be so many `matrices`' in a row."""
        raise NotImplementedError

    def shard_writer(self, source: LazyTensor, device: torch.device, turn: int) -> ShardWriter:
        """Returns what fills this layer. `turn` counts the weights, for sharing out work that one rank does for all."""
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        """Returns a temporary dense copy, as some models multiply by a layer's weight without calling it."""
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

    It keeps the layer rather than its weight: by the backward pass, FSDP has freed that and gathered it anew.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return layer.matmul(x, backward=False)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.matmul(grad_out, backward=True), None
