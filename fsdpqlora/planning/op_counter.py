"""Counts the memory and the work of operators as they run on fake tensors."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..kernels.storage import QuantizedWeight

aten = torch.ops.aten
MATMULS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm)
NARROW = 256  # a matmul with a side this short waits for memory, not for arithmetic
MAX_OPERATORS = 20_000  # a recurrence that is written as a loop over the tokens would take minutes


def allocated(size: int) -> int:
    """What a GPU's allocator hands out for so many bytes."""
    return -(-size // 512) * 512


@dataclass
class Stretch:
    """A part of a pass. Memory is counted from where it began."""

    rise: int = 0  # the highest
    change: int = 0  # at its end
    flops: int = 0
    last_matmul_flops: int = 0
    traffic: int = 0  # bytes that all other operators read and write, but for dequantizing
    operators: int = 0


class Meter(TorchDispatchMode):
    def __init__(self, longest_document: int) -> None:
        super().__init__()
        self.stretches: dict[Hashable, Stretch] = defaultdict(Stretch)
        self._longest, self._operators = longest_document, 0
        self.begin("start")

    def begin(self, name: Hashable) -> None:
        self._now = self.stretches[name]

    def dequantizing(self, dequantize: Callable[[QuantizedWeight, torch.dtype], Tensor]) -> Callable[..., Tensor]:
        """Its traffic does not grow with the tokens, so it is not counted. Each shape runs once, as that is slow."""
        rises: dict[Hashable, int] = {}

        def call(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
            now = self._now
            if (weight.shape, dtype) not in rises:
                self._now = Stretch()
                dequantize(weight, dtype)
                rises[weight.shape, dtype], self._now = self._now.rise, now
            now.rise, now.operators = max(now.rise, now.change + rises[weight.shape, dtype]), now.operators + 2
            return weight.codes.new_empty(weight.shape, dtype=dtype)

        return call

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.is_view or not (outputs := _tensors(result)):
            return result
        inputs = _tensors((args, kwargs))
        known = {tensor.untyped_storage() for tensor in inputs}
        new = {tensor.untyped_storage() for tensor in outputs} - known
        for storage in new:
            self._add(size := allocated(storage.nbytes()))
            weakref.finalize(storage, self._add, -size)
        if (new or operator._schema.is_mutable) and "empty" not in operator.__name__:
            self._count_work(operator, inputs, outputs)
        return result

    def _add(self, size: int) -> None:
        self._now.change += size
        self._now.rise = max(self._now.rise, self._now.change)

    def _count_work(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        now, name = self._now, operator.__name__
        now.operators, self._operators = now.operators + 1, self._operators + 1
        if self._operators > MAX_OPERATORS:
            raise TimeoutError("it runs too many operators")
        if operator.overloadpacket in MATMULS and min(inputs[-1].shape[-2:]) > NARROW:
            now.last_matmul_flops = 2 * outputs[0].numel() * inputs[-1].shape[-2]
            now.flops += now.last_matmul_flops
        elif "flash_attention" in name:
            # Two causal matmuls forward and five backward, which reach about half the rate of plain ones.
            now.flops += (10 if "backward" in name else 4) * inputs[0].numel() * self._longest
        else:
            now.traffic += sum(tensor.nbytes for tensor in (*inputs, *outputs))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
