"""Counts the memory and the work of operators as they run on fake tensors."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.kernels.int8_reference import Int8Rows
from fsdpqlora.kernels.quantized_weight import QuantizedStack, QuantizedWeight

aten = torch.ops.aten
MATMULS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm)
NARROW = 256  # a matmul with a side this short waits for memory, not for arithmetic
MAX_OPERATORS = 20_000  # a recurrence that is written as a loop over the tokens would take minutes


def allocated(size: int) -> int:
    """Returns the bytes that a GPU's allocator reserves for a tensor of `size` bytes."""
    return math.ceil(size / 512) * 512


def flash_attention_workspace(query: Tensor, key: Tensor, documents: int) -> int:
    """Returns the workspace bytes of FlashAttention's backward pass, which fake tensors do not show."""
    tokens, heads, head_size = query.shape
    # The query's gradient is summed in fp32, with each document padded by a block. One more float is a row's sum.
    floats = (tokens + 128 * documents) * heads * (math.ceil(head_size / 32) * 32 + 1)
    # Shared keys and values first get a gradient for every head.
    expanded = 2 * query.nbytes if key.shape[1] != heads else 0
    return 4 * floats + expanded


def visible_keys(length: int, options: dict[str, Any]) -> float:
    """Returns how many keys a query of a document meets on average, given the attention operator's arguments."""
    if (left := options.get("window_size_left")) is not None and left >= 0:
        window = min(left + 1, length)
        return window - window**2 / (2 * length)
    return length / 2 if options.get("is_causal") else length  # an explicit mask skips nothing


@dataclass
class PhaseStats:
    """Counts one phase of a pass. Memory is relative to the start of the phase."""

    rise: int = 0  # the peak bytes
    change: int = 0  # the bytes at the end of the phase
    flops: int = 0
    int8_ops: int = 0
    grouped_flops: int = 0
    traffic: int = 0  # bytes that all other operators read and write, except for dequantizing
    dequantized: int = 0  # the number of dequantized values
    weight_traffic: int = 0  # bytes of the quantized codes, and of the weight in the compute dtype or in INT8
    operators: int = 0
    exchanged: int = 0  # bytes that this rank receives for its experts in place


class OpCounter(TorchDispatchMode):
    def __init__(self, longest_document: int, documents: int) -> None:
        super().__init__()
        self.phases: dict[Hashable, PhaseStats] = defaultdict(PhaseStats)
        self._longest = longest_document
        self._operators = 0
        self._documents = documents
        self.begin("start")

    def begin(self, name: Hashable) -> None:
        self._now = self.phases[name]

    def so_far(self) -> PhaseStats:
        return replace(self._now)

    def count_exchange(self, size: int) -> None:
        self._now.exchanged += size
        self._now.operators += 1

    def dequantizing(self, dequantize: Callable[[QuantizedWeight, torch.dtype], Tensor]) -> Callable[..., Tensor]:
        """Wraps `dequantize`, whose traffic does not grow with the tokens. Each shape runs only once."""
        costs: dict[Hashable, PhaseStats] = {}

        def call(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
            now = self._now
            if (weight.shape, dtype) not in costs:
                self._now = PhaseStats()
                dequantize(weight, dtype)
                costs[weight.shape, dtype] = self._now
                self._now = now
            cost = costs[weight.shape, dtype]
            now.rise = max(now.rise, now.change + cost.rise)
            now.operators += min(cost.operators, 2)
            self._count_weight(weight, dtype.itemsize)
            return weight.codes.new_empty(weight.shape, dtype=dtype)

        return call

    def weight_only(self, function: Callable[..., Int8Rows]) -> Callable[..., Int8Rows]:
        """Wraps a function that builds an INT8 weight. The function's traffic does not grow with the tokens."""

        def call(weight: QuantizedWeight, *arguments: Any) -> Int8Rows:
            self._count_weight(weight, itemsize=1)
            with self._only_memory(launches=2):
                return function(weight, *arguments)

        return call

    def on_int8_cores(self, matmul: Callable[[Int8Rows, Int8Rows, Tensor, bool], None]) -> Callable[..., None]:
        def call(x: Int8Rows, weight: Int8Rows, out: Tensor, accumulate: bool) -> None:
            with self._only_memory(launches=1):
                matmul(x, weight, out, accumulate)
            now = self._now
            now.int8_ops += 2 * x.values.numel() * len(weight.values)
            if x.outlier_values is not None:
                now.flops += 2 * x.outlier_values.numel() * len(weight.values)

        return call

    def with_counted_groups(self, kernels: Kernels) -> Kernels:
        """Wraps the grouped matmuls. Each row is multiplied by one expert's matrix, but every matrix is read."""

        def counted(function: Any, launches: int) -> Callable[..., Tensor]:
            def call(x: Tensor, other: Tensor | QuantizedStack, *arguments: Any) -> Tensor:
                with self._only_memory(launches):
                    out = function(x, other, *arguments)
                now = self._now
                rows = [each for each in (x, other, out) if isinstance(each, Tensor) and each.ndim == 2]
                widths = [each.shape[1] for each in rows]
                if min(widths) > NARROW:
                    now.grouped_flops += 2 * len(x) * math.prod(widths)
                else:
                    now.traffic += sum(each.nbytes for each in rows)
                if isinstance(other, QuantizedStack):
                    now.dequantized += other.experts * math.prod(other.all.shape)
                    now.weight_traffic += other.all.codes.nbytes + 9 * len(other.all.codes)  # with the scales' pass
                else:
                    now.weight_traffic += (other if other.ndim == 3 else out).nbytes
                return out

            return call

        return replace(
            kernels,
            try_grouped=counted(kernels.try_grouped, launches=2),
            try_grouped_dense=counted(kernels.try_grouped_dense, launches=1),
            try_grouped_weight_grad=counted(kernels.try_grouped_weight_grad, launches=1),
        )

    def _count_weight(self, weight: QuantizedWeight, itemsize: int) -> None:
        values = math.prod(weight.shape)
        self._now.dequantized += values
        self._now.weight_traffic += values * itemsize + values // 2

    @contextmanager
    def _only_memory(self, launches: int) -> Iterator[None]:
        now = self._now
        before = replace(now)
        yield
        now.flops = before.flops
        now.traffic = before.traffic
        now.operators = before.operators + launches

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        outputs = _tensors(result)
        if operator.is_view or not (outputs or "_foreach_" in operator.__name__):
            return result
        inputs = _tensors((args, kwargs))
        known = {tensor.untyped_storage() for tensor in inputs}
        new = {tensor.untyped_storage() for tensor in outputs} - known
        for storage in new:
            size = allocated(storage.nbytes())
            self._add(size)
            weakref.finalize(storage, self._add, -size)
        if operator.overloadpacket is aten._flash_attention_backward:
            workspace = flash_attention_workspace(args[1], args[2], self._documents)
            self._add(workspace)
            self._add(-workspace)
        if (new or operator._schema.is_mutable) and "empty" not in operator.__name__:
            names = (argument.name for argument in operator._schema.arguments)
            self._count_work(operator, inputs, outputs, dict(zip(names, args, strict=False)) | (kwargs or {}))
        return result

    def _add(self, size: int) -> None:
        self._now.change += size
        self._now.rise = max(self._now.rise, self._now.change)

    def _count_work(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor], options: dict[str, Any]) -> None:
        now = self._now
        name = operator.__name__
        now.operators += 1
        self._operators += 1
        if self._operators > MAX_OPERATORS:
            raise TimeoutError("it runs too many operators")
        if operator.overloadpacket in MATMULS and min(inputs[-1].shape[-2:]) > NARROW:
            now.flops += 2 * outputs[0].numel() * inputs[-1].shape[-2]
        elif "flash_attention" in name:
            matmuls = 5 if "backward" in name else 2
            now.flops += int(2 * matmuls * inputs[0].numel() * visible_keys(self._longest, options))
        else:
            now.traffic += sum(tensor.nbytes for tensor in (*inputs, *outputs))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
