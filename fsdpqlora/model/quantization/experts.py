"""Stores one projection of all of a layer's experts as one quantized tensor."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.distributed.dtensor import local_rows, local_tensor
from fsdpqlora.kernels.quantized_weight import QuantizedStack, WeightKind
from fsdpqlora.model.quantization.linear import QuantizedLinear, ShardWriter, frozen_parameter
from fsdpqlora.weights.lazy import LazyTensor, parts_of


class QuantizedExperts(nn.Module):
    """Concatenates the tensors that a quantized linear layer would hold for each matrix in the files.

    A matrix is an expert's projection, or its gate or up half. Each is quantized alone, as a linear layer would be, and
    by the ranks that hold a part of it. So loading needs no collective, and any number of ranks find the same codes.
    """

    codes: nn.Parameter

    def __init__(self, matrix: QuantizedLinear, matrices: int, experts: int) -> None:
        super().__init__()
        self.matrix: QuantizedLinear
        vars(self)["matrix"] = matrix  # not registered, because it has memory only while a matrix is being loaded
        self.matrices = matrices
        self.experts = experts
        self.part = 0  # which of the equal parts of the layer's experts this is
        self.shape = (experts, matrix.out_features * matrices // experts, matrix.in_features)
        for name, tensor in (*matrix.named_parameters(), *matrix.named_buffers()):
            if name.endswith("table"):  # all matrices share the tables
                self.register_buffer(name, torch.empty(len(tensor), dtype=tensor.dtype), persistent=False)
            else:
                stacked = frozen_parameter(matrices * len(tensor), *tensor.shape[1:], dtype=tensor.dtype)
                self.register_parameter(name, stacked)

    def keep_part(self, part: int, parts: int) -> None:
        """Shrinks the stack to one of `parts` equal parts. Call it before the stack gets memory."""
        self.part = part
        self.matrices //= parts
        self.experts //= parts
        self.shape = (self.experts, *self.shape[1:])
        for name, whole in list(self.named_parameters()):
            setattr(self, name, frozen_parameter(len(whole) // parts, *whole.shape[1:], dtype=whole.dtype))

    @property
    def kind(self) -> WeightKind:
        return self.matrix.kind._replace(shape=self.shape[1:], experts=self.experts)

    def stack(self) -> QuantizedStack:
        """Returns a view that is valid only while FSDP has this layer gathered."""
        view = self.matrix.view_of(self, (self.matrices,))
        return QuantizedStack(self.experts, replace(view, shape=self.shape[1:]))

    def shard_writers(self, source: LazyTensor, device: torch.device) -> list[tuple[LazyTensor, ShardWriter]]:
        """Returns a writer for each matrix that this rank holds a part of. `source` is joined from the matrices."""
        wanted: set[int] = set()
        for parameter in self.parameters():
            rows = local_rows(parameter)
            each = len(parameter) // self.matrices
            wanted.update(range(rows.start // each, math.ceil(rows.stop / each)))
        parts = parts_of(source)[self.part * self.matrices :]
        # A rank with no rows still needs the tables.
        return [(parts[index], _MatrixWriter(self, index, parts[index], device)) for index in sorted(wanted or {0})]

    def extra_repr(self) -> str:
        return f"shape={self.shape}, bits={self.matrix.bits}"


class _MatrixWriter:
    """Fills the stand-in linear layer, and then copies this rank's rows of it."""

    def __init__(self, stack: QuantizedExperts, index: int, source: LazyTensor, device: torch.device) -> None:
        self._stack = stack
        self._index = index
        self._device = device
        self._writer = stack.matrix.shard_writer(source, device, 0)
        self.span = self._writer.span

    def write(self, offset: int, values: Tensor) -> None:
        self._allocate()
        self._writer.write(offset, values)

    def finish(self) -> None:
        self._allocate()
        self._writer.finish()
        matrix = self._stack.matrix
        for name, table in self._stack.named_buffers():
            table.copy_(getattr(matrix, name))
        for name, parameter in self._stack.named_parameters():
            values: Any = getattr(matrix, name).detach()
            own = local_rows(parameter)
            first = self._index * len(values)
            if rows := range(max(own.start, first), min(own.stop, first + len(values))):
                target = local_tensor(parameter)[rows.start - own.start : rows.stop - own.start]
                target.copy_(values[rows.start - first : rows.stop - first])
        matrix.to_empty(device="meta")

    def _allocate(self) -> None:
        if self._stack.matrix.codes.is_meta:
            self._stack.matrix.to_empty(device=self._device)
