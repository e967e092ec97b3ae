"""Defines lazy tensors, which read a span of their values on demand, and views of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

CHUNK_VALUES = 2**22  # values read at a time; a whole number of quantization blocks


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


class LazyTensor(Shaped, Protocol):
    def read(self, span: range) -> Tensor:
        """Returns these values of the flattened tensor."""


LazyStateDict = dict[str, LazyTensor]  # by the names that the model gives its weights


def numel(source: Shaped) -> int:
    return math.prod(source.shape)


def read_full(source: LazyTensor) -> Tensor:
    return source.read(range(numel(source))).view(source.shape)


def inputs_of(source: LazyTensor) -> list[LazyTensor]:
    """Returns the lazy tensors that `source` is computed from."""
    values = (each for value in vars(source).values() for each in (value if isinstance(value, tuple) else [value]))
    return [value for value in values if hasattr(value, "read") and hasattr(value, "shape")]


def walk(source: LazyTensor) -> Iterator[LazyTensor]:
    """Yields `source` and everything that it is computed from, depth first."""
    yield source
    for each in inputs_of(source):
        yield from walk(each)


def chunk_ranges(span: range) -> list[range]:
    return [span[first : first + CHUNK_VALUES] for first in range(0, len(span), CHUNK_VALUES)]


def rows_holding(span: range, width: int) -> tuple[slice, slice]:
    """Returns the rows that hold a span, and where it lies in them once they are flattened."""
    first, offset = divmod(span.start, width)
    return slice(first, math.ceil(span.stop / width)), slice(offset, offset + len(span))


@dataclass(frozen=True)
class Constant:
    like: LazyTensor  # gives the shape and dtype
    value: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.like.shape

    def read(self, span: range) -> Tensor:
        return self.like.read(range(1)).new_full((len(span),), self.value)


@dataclass(frozen=True)
class Joined:
    """Concatenates flattened tensors, for example a file's separate experts into one 3-D weight."""

    parts: tuple[LazyTensor, ...]
    shape: tuple[int, ...]

    def read(self, span: range) -> Tensor:
        values = []
        first = 0
        for part in self.parts:
            if overlap := range(max(span.start - first, 0), min(span.stop - first, numel(part))):
                values.append(part.read(overlap))
            first += numel(part)
        return torch.cat(values)


@dataclass(frozen=True)
class Window:
    source: LazyTensor
    start: int
    shape: tuple[int, ...]

    def read(self, span: range) -> Tensor:
        return self.source.read(range(self.start + span.start, self.start + span.stop))


def parts_of(source: LazyTensor) -> tuple[LazyTensor, ...]:
    return source.parts if isinstance(source, Joined) else (source,)


def split_into(source: LazyTensor, shape: tuple[int, ...]) -> tuple[LazyTensor, ...]:
    """Splits a tensor into tensors of this shape. Parts that already have the shape are reused, and stay quantized."""
    if all(part.shape == shape for part in parts_of(source)):
        return parts_of(source)
    return tuple(Window(source, start, shape) for start in range(0, numel(source), math.prod(shape)))


@dataclass(frozen=True)
class Transposed:
    """Transposes a matrix. Each `read` reads the whole matrix."""

    source: LazyTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[::-1]

    def read(self, span: range) -> Tensor:
        rows, within = rows_holding(span, self.shape[1])
        return read_full(self.source).T[rows].flatten()[within].clone()


def transposed(source: LazyTensor) -> LazyTensor:
    return source.source if isinstance(source, Transposed) else Transposed(source)


@dataclass(frozen=True)
class MeanRows:
    """Repeats the mean of another tensor's rows. A new token's embedding starts at this mean."""

    source: LazyTensor
    rows: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *self.source.shape[1:])

    @cached_property
    def _mean(self) -> Tensor:
        width = math.prod(self.shape[1:])
        step = width * max(1, CHUNK_VALUES // width)
        total = range(numel(self.source))
        parts = (self.source.read(total[first : first + step]).view(-1, width) for first in total[::step])
        return torch.stack([part.sum(0, dtype=torch.float32) for part in parts]).sum(0) / self.source.shape[0]

    def read(self, span: range) -> Tensor:
        return self._mean.repeat(self.rows)[span.start : span.stop]


@dataclass(frozen=True, eq=False)
class HeldTensor:
    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def read(self, span: range) -> Tensor:
        return self.values.detach().flatten()[span.start : span.stop].clone()
