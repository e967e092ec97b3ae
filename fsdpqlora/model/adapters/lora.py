"""Implements LoRA, which every other kind of adapter extends."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fsdpqlora.distributed.dtensor import copy_local_shard, local_tensor
from fsdpqlora.kernels.dispatch import TORCH_KERNELS
from fsdpqlora.kernels.dropout_mask import Mask
from fsdpqlora.model.adapters.dropout import DropoutKeys
from fsdpqlora.model.adapters.experts import ExpertSettings
from fsdpqlora.model.hf.modules import is_transposed, linear_shape
from fsdpqlora.model.quantization.linear import QuantizedLinear


@dataclass(frozen=True)
class AdapterSettings:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    kind: type["Lora"]
    experts: ExpertSettings | None = None


class Lora(nn.Module):
    """Adds `alpha / rank * B @ A` to a frozen weight. A and B are fp32, because bf16 would round small updates away."""

    title = "LoRA"
    peft_switch: str | None = None  # the key that is true in PEFT's config for this kind
    peft_names: ClassVar[dict[str, str]] = {"a": ".lora_A.weight", "b": ".lora_B.weight"}
    needs_frozen_weight = False

    def __init__(self, name: str, base: nn.Module, settings: AdapterSettings, keys: DropoutKeys, dtype: torch.dtype):
        super().__init__()
        self.scale = settings.alpha / settings.rank
        self.dropout = settings.dropout
        self.compute_dtype = dtype
        self.kernels = TORCH_KERNELS
        self._mask = partial(keys.mask, salt=zlib.crc32(name.encode()) >> 1 | 1)
        out_features, in_features = linear_shape(base)
        self.a = nn.Parameter(torch.empty(settings.rank, in_features, device="meta"))
        self.b = nn.Parameter(torch.empty(out_features, settings.rank, device="meta"))

    def read_frozen_weight(self, base: nn.Module) -> None:
        """Runs once before `initialize` if `needs_frozen_weight` is set, while the frozen layer is gathered."""

    def initialize(self, generator: torch.Generator) -> None:
        # A is drawn whole and then sliced, so that it does not depend on the number of ranks.
        bound = self.a.shape[1] ** -0.5
        copy_local_shard(self.a, torch.empty(self.a.shape).uniform_(-bound, bound, generator=generator))
        local_tensor(self.b).zero_()

    def dropout_mask(self, x: Tensor) -> Mask | None:
        return self._mask(x, rate=self.dropout) if self.dropout and self.training else None

    def multiply_frozen(self, x: Tensor, base: Any, backward: bool = False, into: Tensor | None = None) -> Tensor:
        """Multiplies by the frozen weight, without its bias."""
        if isinstance(base, QuantizedLinear):
            return base.matmul(x, backward, into)
        weight = dense_weight(base).to(x.dtype)
        return self.kernels.dense_matmul(x, weight if backward else weight.T, into)

    def rescale(self, out: Tensor, base: Any) -> Tensor:
        """Lets a subclass change `out`, the sum of the frozen layer's and the adapter's outputs before the bias."""
        return out

    def fixed_rescale(self, base: Any) -> Callable[[Tensor], Tensor]:
        """Returns `rescale` for as long as the weights do not change, so that a subclass can prepare it once."""
        return partial(self.rescale, base=base)

    @property
    def rescales(self) -> bool:
        return type(self).rescale is not Lora.rescale

    def merge_into(self, weight: Tensor, saved: dict[str, Tensor]) -> None:
        """Merges the `saved` adapter parameters into the frozen weight [out, in], in place."""
        weight.addmm_(saved["b"], saved["a"], alpha=self.scale)


def dense_weight(base: Any) -> Tensor:
    return base.weight.T if is_transposed(base) else base.weight
