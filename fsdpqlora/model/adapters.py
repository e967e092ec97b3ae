"""LoRA and DoRA, and the pass that attaches them to a model's linear layers."""

import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.dispatch import TORCH_KERNELS
from ..kernels.reference import Mask
from .dropout import DropoutKeys
from .quantized import QuantizedLinear
from .shards import fill_from_whole, local
from .skeleton import is_transposed, linear_shape

LINEAR_ATTRIBUTES = ("weight", "bias", "in_features", "out_features")


@dataclass(frozen=True)
class AdapterSettings:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    dora: bool


class Lora(nn.Module):
    """The weights are fp32 and are cast for each use: in bf16, most small updates would round to nothing."""

    def __init__(self, name: str, base: nn.Module, settings: AdapterSettings, keys: DropoutKeys, dtype: torch.dtype):
        super().__init__()
        self.scale, self.dropout, self.compute_dtype = settings.alpha / settings.rank, settings.dropout, dtype
        self.kernels, self._mask = TORCH_KERNELS, partial(keys.mask, salt=zlib.crc32(name.encode()) >> 1 | 1)
        outputs, inputs = linear_shape(base)
        self.a = nn.Parameter(torch.empty(settings.rank, inputs, device="meta"))
        self.b = nn.Parameter(torch.empty(outputs, settings.rank, device="meta"))

    def measure(self, base: nn.Module) -> None:
        """Called once, while the frozen layer is gathered and before `initialize`."""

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
        out = self._rescale(out, base)
        return (out if base.bias is None else out + base.bias.to(out.dtype)).view(*x.shape[:-1], out.shape[1])

    def multiply_frozen(self, x: Tensor, base: Any, backward: bool = False, into: Tensor | None = None) -> Tensor:
        """The frozen layer without its bias."""
        if isinstance(base, QuantizedLinear):
            return self.kernels.matmul(x, base.quantized_weight(), backward, into)
        weight = _dense_weight(base).to(x.dtype)
        return self.kernels.dense_matmul(x, weight if backward else weight.T, into)

    def _rescale(self, out: Tensor, base: Any) -> Tensor:
        return out


class _AdaptedMatmul(torch.autograd.Function):
    """Returns the adapter's part, to which the caller adds the frozen layer's. The gradient is that of their sum.

    The frozen matmuls add to what is there, so no second tensor of the output's or the input's size exists.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, adapter: Lora, base: Any, mask: Mask | None) -> Tensor:
        ctx.adapter, ctx.base, ctx.mask = adapter, base, mask
        ctx.scale = adapter.scale / (1 - mask.rate if mask else 1)
        a, b = a.to(x.dtype), b.to(x.dtype)
        narrow = adapter.kernels.dense_matmul(_dropped(ctx, x), a.T, None).mul_(ctx.scale)
        ctx.save_for_backward(x, narrow, a, b)
        return adapter.kernels.dense_matmul(narrow, b.T, None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, a, b = ctx.saved_tensors
        matmul = ctx.adapter.kernels.dense_matmul
        by_narrow = matmul(gradient, b, None).mul_(ctx.scale)
        by_b = matmul(narrow.T, gradient, None).T  # on a CPU, faster than `gradient.T @ narrow`
        by_a, by_x = matmul(by_narrow.T, _dropped(ctx, x), None), None
        if ctx.needs_input_grad[0]:
            by_x = _dropped(ctx, matmul(by_narrow, a, None), in_place=True)
            ctx.adapter.multiply_frozen(gradient, ctx.base, backward=True, into=by_x)
        return by_x, by_a, by_b, None, None, None


def _dropped(ctx: Any, x: Tensor, in_place: bool = False) -> Tensor:
    return ctx.adapter.kernels.dropout(x, ctx.mask, x if in_place else x.new_empty(x.shape)) if ctx.mask else x


class Dora(Lora):
    """Rescales each row of `W + scale * B @ A` to a trained magnitude, without ever forming that sum."""

    frozen_squares: Tensor

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.magnitude = nn.Parameter(torch.empty(len(self.b), device="meta"))
        self.register_buffer("frozen_squares", torch.empty(len(self.b)), persistent=False)

    def measure(self, base: Any) -> None:
        self.frozen_squares.copy_(torch.linalg.vector_norm(_dense_weight(base), dim=1, dtype=torch.float32).square())

    def initialize(self, generator: torch.Generator) -> None:
        super().initialize(generator)
        fill_from_whole(self.magnitude, self.frozen_squares.sqrt())

    def _rescale(self, out: Tensor, base: Any) -> Tensor:
        # Added as a correction: near 1, a 16-bit factor could not follow the magnitude's small changes.
        return torch.addcmul(out, out, (self.magnitude / self._row_norms(base) - 1).to(out.dtype))

    @torch.no_grad()  # as the DoRA paper and PEFT have it
    def _row_norms(self, base: nn.Module) -> Tensor:
        """|w + bA|² = |w|² + b·(2Aw + AAᵀb) for each row, which takes only matmuls of the adapter's rank."""
        b = self.b * self.scale
        cross = self.multiply_frozen(self.a.to(self.compute_dtype), base).T.float()
        squares = self.frozen_squares + (b * (2 * cross + b @ (self.a @ self.a.T))).sum(1)
        return squares.clamp_min(1e-24).sqrt()


def _dense_weight(base: Any) -> Tensor:
    return base.weight.T if is_transposed(base) else base.weight


class Adapted(nn.Module):
    def __init__(self, base: nn.Module, adapter: Lora) -> None:
        super().__init__()
        self.base: Any = base
        # In a tuple, and so not a submodule: the adapter belongs to another FSDP group than the frozen layer.
        self._adapter = (adapter,)

    @property
    def adapter(self) -> Lora:
        return self._adapter[0]

    def __getattr__(self, name: str) -> Any:
        """Models look at their layers' weights, biases and sizes."""
        return getattr(self.base, name) if name in LINEAR_ATTRIBUTES else super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        return self.adapter(x, self.base)


def adapt(
    model: nn.Module, names: list[str], settings: AdapterSettings, dtype: torch.dtype
) -> tuple[dict[str, Lora], DropoutKeys]:
    """The pass. Returns the adapters by the names of their linear layers."""
    bases = {name: model.get_submodule(name) for name in names}
    keys, adapters = DropoutKeys(max(linear_shape(base)[1] for base in bases.values())), {}
    for name, base in bases.items():
        adapters[name] = (Dora if settings.dora else Lora)(name, base, settings, keys, dtype)
        model.set_submodule(name, Adapted(base, adapters[name]))
    return adapters, keys


def initialize_adapters(adapters: dict[str, Lora], seed: int) -> None:
    for name, adapter in adapters.items():
        adapter.initialize(torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())))
