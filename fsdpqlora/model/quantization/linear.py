"""Frozen linear layers whose weights stay quantized, in parameters that FSDP can shard."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..config import Config
from ..kernels.dispatch import TORCH_KERNELS
from ..kernels.samples import WeightKind
from ..kernels.storage import BLOCK, QuantizedWeight
from .skeleton import linear_shape
from .sources import Source

# Bytes are stored four to a float, since FSDP in torch 2.11 cannot shard integers. Nothing may cast these.
WORD = torch.float32


class Filler(Protocol):
    """Takes one weight from its source into this rank's shard."""

    span: range  # the values of the flattened tensor that this rank needs

    def write(self, offset: int, values: Tensor) -> None:
        """Takes the values from `offset` within the span. Pieces arrive in order."""

    def finish(self) -> None:
        """Called on every rank, even one whose span is empty."""


class QuantizedLinear(nn.Module):
    """`codes` has a row for each block of 64 values, so ranks hold whole blocks whatever the layer's width.

    A quantizer is a subclass that adds its scales, and says how they are made, read and filled.
    """

    affine: bool
    depends_on_device = False  # whether a GPU and a CPU find other codes

    @classmethod
    def replacing(cls, linear: nn.Module, config: Config, dtype: torch.dtype) -> "QuantizedLinear":
        raise NotImplementedError

    @staticmethod
    def check_library(device: torch.device) -> None:
        raise NotImplementedError

    @staticmethod
    def loading_bytes(weights: int, on_a_gpu: bool) -> int:
        """What quantizing a tensor of so many weights needs for a moment."""
        return weights // 4 + 16 * min(weights, 2**22)

    def __init__(self, linear: nn.Module, bits: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = self.shape = linear_shape(linear)
        self.bits, self.compute_dtype, self.kernels = bits, dtype, TORCH_KERNELS
        self.blocks = -(-self.out_features * self.in_features // BLOCK)
        self.bias: Any = linear.bias
        self.codes = frozen_parameter(self.blocks, BLOCK * bits // 8 // WORD.itemsize)

    def quantized_weight(self) -> QuantizedWeight:
        """Valid only while FSDP has this layer gathered."""
        raise NotImplementedError

    def filler(self, source: Source, device: torch.device, turn: int) -> Filler:
        """`turn` counts the weights that are loaded, for sharing out work that one rank does for all."""
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        """A passing dense copy, outputs by inputs. Some models multiply by a layer's weight without calling it."""
        return self.kernels.dequantize(self.quantized_weight(), self.compute_dtype)

    @property
    def kind(self) -> WeightKind:
        return WeightKind(self.shape, self.bits, self.affine)

    def forward(self, x: Tensor) -> Tensor:
        flat = x.to(self.compute_dtype).reshape(-1, self.in_features)
        out = _QuantizedMatmul.apply(flat, self).view(*x.shape[:-1], self.out_features)
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bits={self.bits}"


def frozen_parameter(*shape: int, dtype: torch.dtype = WORD) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class _QuantizedMatmul(torch.autograd.Function):
    """Keeps the layer rather than its weight: by the backward pass, FSDP has freed that and gathered it anew."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return layer.kernels.matmul(x, layer.quantized_weight(), False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.kernels.matmul(gradient, ctx.layer.quantized_weight(), True), None
