"""Decodes a small model on a CPU with its adapters merged into a dense copy, which lasts for one round.

There, each operator costs more than its arithmetic, and this takes one operator for q, k and v in place of eighteen.
It needs fp32, because 16 bits would round an adapter's small changes away.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.generation.shards.linears import GatheredGroup
from fsdpqlora.model.adapters.lora import dense_weight
from fsdpqlora.model.quantization.linear import QuantizedLinear


class MergedGroup(GatheredGroup):
    """Needs whole weights on this rank."""

    @cached_property
    def _weights(self) -> tuple[Tensor, list[int]]:
        """Returns the layers' merged weights, one below the other, and each layer's outputs."""
        weights = []
        for frozen, adapter in zip(self._frozen, self._adapters, strict=True):
            base: Any = frozen.base
            weights.append(base.weight if isinstance(base, QuantizedLinear) else dense_weight(base).clone())
            if adapter:
                adapter.merge_into(weights[-1], dict(adapter.named_parameters()))
        return torch.cat(weights), list(map(len, weights))

    def _compute(self, x: Tensor) -> list[Tensor]:
        weight, widths = self._weights
        products = self._frozen[0].kernels.dense_matmul(x.reshape(-1, x.shape[-1]), weight.T, None).split(widths, 1)
        outputs = (
            product.contiguous() if frozen.base.bias is None else product + frozen.base.bias
            for frozen, product in zip(self._frozen, products, strict=True)
        )
        return [out.view(*x.shape[:-1], out.shape[1]) for out in outputs]
