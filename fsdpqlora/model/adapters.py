"""LoRA and DoRA, and the pass that attaches them to a model's linear layers."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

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

    def __init__(self, base: nn.Module, settings: AdapterSettings, dtype: torch.dtype) -> None:
        super().__init__()
        self.scale, self.dropout, self.compute_dtype = settings.alpha / settings.rank, settings.dropout, dtype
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

    def update(self, x: Tensor) -> Tensor:
        narrow = linear(dropout(x, self.dropout, self.training), self.a.to(x.dtype)) * self.scale
        return linear(narrow, self.b.to(x.dtype))

    def forward(self, x: Tensor, base: nn.Module) -> Tensor:
        x = x.to(self.compute_dtype)
        # The frozen matmul saves no tensor. Running it last lets recomputation stop before a layer's final one.
        return self.update(x) + base(x)


class Dora(Lora):
    """Rescales each row of `W + scale * B @ A` to a trained magnitude, without ever forming that sum."""

    frozen_squares: Tensor

    def __init__(self, base: nn.Module, settings: AdapterSettings, dtype: torch.dtype) -> None:
        super().__init__(base, settings, dtype)
        self.magnitude = nn.Parameter(torch.empty(len(self.b), device="meta"))
        self.register_buffer("frozen_squares", torch.empty(len(self.b)), persistent=False)

    def measure(self, base: Any) -> None:
        self.frozen_squares.copy_(torch.linalg.vector_norm(_dense_weight(base), dim=1, dtype=torch.float32).square())

    def initialize(self, generator: torch.Generator) -> None:
        super().initialize(generator)
        fill_from_whole(self.magnitude, self.frozen_squares.sqrt())

    def forward(self, x: Tensor, base: Any) -> Tensor:
        x = x.to(self.compute_dtype)
        direction = self.update(x) + _multiply(x, base)
        # Added as a correction: near 1, a 16-bit factor could not follow the magnitude's small changes.
        out = torch.addcmul(direction, direction, (self.magnitude / self._row_norms(base) - 1).to(x.dtype))
        return out if base.bias is None else out + base.bias.to(out.dtype)

    @torch.no_grad()  # as the DoRA paper and PEFT have it
    def _row_norms(self, base: nn.Module) -> Tensor:
        """|w + bA|² = |w|² + b·(2Aw + AAᵀb) for each row, which takes only matmuls of the adapter's rank."""
        b = self.b * self.scale
        cross = _multiply(self.a.to(self.compute_dtype), base).T.float()
        squares = self.frozen_squares + (b * (2 * cross + b @ (self.a @ self.a.T))).sum(1)
        return squares.clamp_min(1e-24).sqrt()


def _dense_weight(base: Any) -> Tensor:
    return base.weight.T if is_transposed(base) else base.weight


def _multiply(x: Tensor, base: nn.Module) -> Tensor:
    """The frozen layer without its bias."""
    return base.multiply(x) if isinstance(base, QuantizedLinear) else linear(x, _dense_weight(base).to(x.dtype))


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


def adapt(model: nn.Module, names: list[str], settings: AdapterSettings, dtype: torch.dtype) -> dict[str, Lora]:
    """The pass. Returns the adapters by the names of their linear layers."""
    adapters = {}
    for name in names:
        base = model.get_submodule(name)
        adapters[name] = (Dora if settings.dora else Lora)(base, settings, dtype)
        model.set_submodule(name, Adapted(base, adapters[name]))
    return adapters


def initialize_adapters(adapters: dict[str, Lora], seed: int) -> None:
    for name, adapter in adapters.items():
        adapter.initialize(torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())))
