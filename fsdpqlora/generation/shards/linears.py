"""Multiplies by linear layers' shards as they lie, and all-gathers the outputs in place of the weights.

A shard of whole rows gives a range of the outputs. A quantized shard may begin or end inside a row. It is then padded
with zeros, and the two ranks' outputs for that row are added.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.generation.peers import Peers
from fsdpqlora.kernels.dispatch import BUCKETS, Kernels, case_name
from fsdpqlora.kernels.quantized_weight import NESTED_BLOCK, NestedScales, QuantizedWeight
from fsdpqlora.kernels.reference import block_scales
from fsdpqlora.model.adapters.linear import LinearGroup
from fsdpqlora.model.adapters.lora import Lora, dense_weight
from fsdpqlora.model.quantization.linear import QuantizedLinear
from fsdpqlora.model.slicing import joined


class FrozenLinear:
    """Multiplies by what this rank holds of a layer's weight."""

    def __init__(self, base: Any, kernels: Kernels, rows: list[range] | None = None) -> None:
        self.base = base
        self.kernels = kernels
        self.rows = rows  # the outputs that each rank computes, or None if the weight is whole

    def multiply(self, x: Tensor) -> Tensor:
        if isinstance(self.base, QuantizedLinear):
            return self.kernels.matmul(x, self.base.quantized_weight(), False)
        weight = dense_weight(self.base)
        return self.kernels.dense_matmul(x, weight.to(x.dtype).T, None) if len(weight) else x[:, :0]

    @cached_property
    def width(self) -> int:
        """Returns the most outputs that any rank computes."""
        return max(map(len, self.rows or ()))

    @cached_property
    def is_even(self) -> bool:
        rows = self.rows or ()
        return all(own == range(rank * self.width, (rank + 1) * self.width) for rank, own in enumerate(rows))


class QuantizedShard(FrozenLinear):
    """Needs the layer to hold its own blocks, and any nested scales from the start of its first group of blocks."""

    def __init__(self, base: QuantizedLinear, kernels: Kernels, peers: Peers) -> None:
        width = base.in_features
        blocks = [peers.part_of(base.blocks, rank) for rank in range(peers.size)]
        values = [range(math.prod(base.shape))[own.start * base.block : own.stop * base.block] for own in blocks]
        rows = [range(own.start // width, math.ceil(own.stop / width)) if own else range(0) for own in values]
        super().__init__(base, kernels, rows)
        self._blocks = blocks[peers.rank]
        own_values = values[peers.rank]
        own_rows = rows[peers.rank]
        self._padding = (own_values.start - own_rows.start * width, own_rows.stop * width - own_values.stop)
        self._shape = (1, len(own_values)) if any(self._padding) else (len(own_rows), width)
        # The kernel that was timed as the fastest for the whole weight also multiplies by its shard.
        cases = {case_name(self._shape, False, tokens): case_name(base.shape, False, tokens) for tokens in BUCKETS}
        choices = {own: kernels.choices[whole] for own, whole in cases.items() if whole in kernels.choices}
        self.kernels = replace(kernels, choices=choices)

    def multiply(self, x: Tensor) -> Tensor:
        if not self._blocks:
            return x[:, :0]
        if not any(self._padding):
            return self.kernels.matmul(x, self._weight(), False)
        dense = nn.functional.pad(self.kernels.dequantize(self._weight(), x.dtype), self._padding)
        return self.kernels.dense_matmul(x, dense.view(-1, x.shape[1]).T, None)

    def _weight(self) -> QuantizedWeight:
        weight = self.base.view_of(self.base, ())
        scales = weight.scales
        if isinstance(scales, NestedScales):
            group, skipped = divmod(self._blocks.start, NESTED_BLOCK)
            codes = scales.codes[: skipped + len(self._blocks)]
            outer = scales.scales[group : math.ceil(self._blocks.stop / NESTED_BLOCK)]
            scales = NestedScales(codes, scales.table, outer, scales.offset)
            if skipped:
                scales = block_scales(scales)[skipped:]
        return replace(weight, shape=self._shape, scales=scales)


class GatheredGroup(LinearGroup):
    """Computes layers that share an input, with one all-gather for all of them. It has no backward pass."""

    def __init__(self, layers: dict[Any, tuple[FrozenLinear, Lora | None]], peers: Peers, dtype: torch.dtype) -> None:
        super().__init__(list(layers))
        self._frozen = [frozen for frozen, _ in layers.values()]
        self._adapters = [adapter for _, adapter in layers.values()]
        self._peers = peers
        self._dtype = dtype
        # DoRA's norms need the frozen weight, which may be on the device only while its layer runs.
        self._rescale: Callable[[Lora, Any], Callable[[Tensor], Tensor]] = cache(
            lambda adapter, base: adapter.fixed_rescale(base)
        )

    def _compute(self, x: Tensor) -> list[Tensor]:
        rows = x.to(self._dtype).reshape(-1, x.shape[-1])
        outputs = []
        products = multiply_all(self._frozen, rows, self._peers)
        for frozen, adapter, out in zip(self._frozen, self._adapters, products, strict=True):
            if adapter:
                hidden = rows @ adapter.a.to(rows.dtype).T
                out = out.addmm_(hidden, adapter.b.to(rows.dtype).T, alpha=adapter.scale)
                if adapter.rescales:
                    out = self._rescale(adapter, frozen.base)(out)
            if (bias := frozen.base.bias) is not None:
                out = out + bias.to(out.dtype)
            outputs.append(out.view(*x.shape[:-1], out.shape[1]))
        return outputs


def multiply_all(layers: list[FrozenLinear], x: Tensor, peers: Peers) -> list[Tensor]:
    """Returns each layer's whole product [tokens, out_features]."""
    products = {layer: layer.multiply(x) for layer in layers}
    if sharded := [layer for layer in layers if layer.rows]:
        widths = [layer.width for layer in sharded]
        own = joined([_padded(products.pop(layer), layer.width) for layer in sharded], dim=1)
        gathered = peers.gather_columns(own, sum(widths))
        del own
        products |= zip(sharded, map(_whole_output, sharded, gathered.split(widths, dim=2)), strict=True)
    return [products[layer] for layer in layers]


def _padded(product: Tensor, width: int) -> Tensor:
    return product if product.shape[1] == width else nn.functional.pad(product, (0, width - product.shape[1]))


def _whole_output(layer: FrozenLinear, parts: Tensor) -> Tensor:
    """Joins the ranks' outputs [ranks, tokens, width]."""
    if layer.is_even:
        return torch.cat(parts.unbind(), dim=1)
    out = parts.new_zeros(parts.shape[1], layer.base.out_features)
    for rows, part in zip(layer.rows or (), parts, strict=True):
        out[:, rows.start : rows.stop] += part[:, : len(rows)]
    return out
