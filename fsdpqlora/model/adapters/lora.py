"""LoRA, which every other kind of adapter extends."""

import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..kernels.dispatch import TORCH_KERNELS
from ..kernels.reference import Mask
from .dropout import DropoutKeys
from .quantized import QuantizedLinear
from .shards import fill_from_whole, local
from .skeleton import is_transposed, linear_shape


@dataclass(frozen=True)
class AdapterSettings:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    kind: type["Lora"]


class Lora(nn.Module):
    """The weights are fp32 and are cast for each use: in bf16, most small updates would round to nothing."""

    title = "LoRA"
    peft_switch: str | None = None  # the key that is true in PEFT's config for this kind
    peft_names: ClassVar[dict[str, str]] = {"a": ".lora_A.weight", "b": ".lora_B.weight"}
    measures = False

    def __init__(self, name: str, base: nn.Module, settings: AdapterSettings, keys: DropoutKeys, dtype: torch.dtype):
        super().__init__()
        self.scale, self.dropout, self.compute_dtype = settings.alpha / settings.rank, settings.dropout, dtype
        self.kernels, self._mask = TORCH_KERNELS, partial(keys.mask, salt=zlib.crc32(name.encode()) >> 1 | 1)
        outputs, inputs = linear_shape(base)
        self.a = nn.Parameter(torch.empty(settings.rank, inputs, device="meta"))
        self.b = nn.Parameter(torch.empty(outputs, settings.rank, device="meta"))

    def measure(self, base: nn.Module) -> None:
        """If it `measures`: called once, while the frozen layer is gathered and before `initialize`."""

    def initialize(self, generator: torch.Generator) -> None:
        # Drawn whole and then sliced, so that it is the same on any number of ranks.
        bound = self.a.shape[1] ** -0.5
        fill_from_whole(self.a, torch.empty(self.a.shape).uniform_(-bound, bound, generator=generator))
        local(self.b).zero_()

    def forward(self, x: Tensor, base: Any) -> Tensor:
        rows = x.to(self.compute_dtype).reshape(-1, x.shape[-1])
        mask = self._mask(rows, rate=self.dropout) if self.dropout and self.training else None
        out = _AdaptedMatmul.apply(rows, self.a, self.b, self, base, mask)
        # After the function has saved its tensors, where recomputation stops: so a layer's last matmul is skipped.
        self.multiply_frozen(rows.detach(), base, into=out.detach())
        out = self.rescale(out, base)
        return (out if base.bias is None else out + base.bias.to(out.dtype)).view(*x.shape[:-1], out.shape[1])

    def multiply_frozen(self, x: Tensor, base: Any, backward: bool = False, into: Tensor | None = None) -> Tensor:
        """The frozen layer without its bias."""
        if isinstance(base, QuantizedLinear):
            return self.kernels.matmul(x, base.quantized_weight(), backward, into)
        weight = dense_weight(base).to(x.dtype)
        return self.kernels.dense_matmul(x, weight if backward else weight.T, into)

    def rescale(self, out: Tensor, base: Any) -> Tensor:
        return out

    def merge_into(self, weight: Tensor, saved: dict[str, Tensor]) -> None:
        """Makes the frozen weight, outputs by inputs, compute what it did with the `saved` parameters."""
        weight.addmm_(saved["b"], saved["a"], alpha=self.scale)


class _AdaptedMatmul(torch.autograd.Function):
    """Returns the adapter's part, to which the caller adds the frozen layer's. The gradient is that of their sum.

    The frozen matmuls add to what is there, so no second tensor of the output's or the input's size exists.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, adapter: Lora, base: Any, mask: Mask | None) -> Tensor:
        ctx.adapter, ctx.base, ctx.mask = adapter, base, mask
        ctx.scale = adapter.scale / (1 - mask.rate if mask else 1)
        a, b = a.to(x.dtype), b.to(x.dtype)
        narrow = adapter.kernels.dropped_matmul(x, a.T, mask, "left").mul_(ctx.scale)
        ctx.save_for_backward(x, narrow, a, b)
        return adapter.kernels.dense_matmul(narrow, b.T, None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, a, b = ctx.saved_tensors
        matmul, dropped_matmul = ctx.adapter.kernels.dense_matmul, ctx.adapter.kernels.dropped_matmul
        by_narrow = matmul(gradient, b, None).mul_(ctx.scale)
        by_b = matmul(narrow.T, gradient, None).T  # on a CPU, faster than `gradient.T @ narrow`
        by_a, by_x = dropped_matmul(by_narrow.T, x, ctx.mask, "right"), None
        if ctx.needs_input_grad[0]:
            by_x = dropped_matmul(by_narrow, a, ctx.mask, "product")
            ctx.adapter.multiply_frozen(gradient, ctx.base, backward=True, into=by_x)
        return by_x, by_a, by_b, None, None, None


def dense_weight(base: Any) -> Tensor:
    return base.weight.T if is_transposed(base) else base.weight
