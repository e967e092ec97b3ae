"""Implements DoRA, which is LoRA with a trained magnitude for each output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.distributed.dtensor import copy_local_shard
from fsdpqlora.model.adapters.lora import Lora, dense_weight
from fsdpqlora.model.quantization.int8 import exact_matmuls


class Dora(Lora):
    """Rescales each row of `W + scale * B @ A` to a trained magnitude, without ever forming that sum."""

    title = "DoRA"
    peft_switch = "use_dora"
    needs_frozen_weight = True
    peft_names = Lora.peft_names | {"magnitude": ".lora_magnitude_vector"}
    frozen_squares: Tensor

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.magnitude = nn.Parameter(torch.empty(len(self.b), device="meta"))
        self.register_buffer("frozen_squares", torch.empty(len(self.b)), persistent=False)

    def read_frozen_weight(self, base: Any) -> None:
        self.frozen_squares.copy_(torch.linalg.vector_norm(dense_weight(base), dim=1, dtype=torch.float32).square())

    def initialize(self, generator: torch.Generator) -> None:
        super().initialize(generator)
        copy_local_shard(self.magnitude, self.frozen_squares.sqrt())

    def rescale(self, out: Tensor, base: Any) -> Tensor:
        return self.fixed_rescale(base)(out)

    def fixed_rescale(self, base: Any) -> Callable[[Tensor], Tensor]:
        # Added as a correction: near 1, a 16-bit factor could not follow the magnitude's small changes.
        correction = self.magnitude / self._row_norms(base) - 1
        return lambda out: torch.addcmul(out, out, correction.to(out.dtype))

    def merge_into(self, weight: Tensor, saved: dict[str, Tensor]) -> None:
        super().merge_into(weight, saved)
        weight *= (saved["magnitude"] / torch.linalg.vector_norm(weight, dim=1).clamp_min(1e-12))[:, None]

    @torch.no_grad()  # the DoRA paper and PEFT treat the norms as constants
    def _row_norms(self, base: nn.Module) -> Tensor:
        """Returns each row's norm by |w + bA|² = |w|² + b·(2Aw + AAᵀb), which needs only low-rank matmuls."""
        b = self.b * self.scale
        with exact_matmuls(base):  # INT8's outliers were calibrated on activations, and do not apply to A
            cross = self.multiply_frozen(self.a.to(self.compute_dtype), base).T.float()
        squares = self.frozen_squares + (b * (2 * cross + b @ (self.a @ self.a.T))).sum(1)
        return squares.clamp_min(1e-24).sqrt()
