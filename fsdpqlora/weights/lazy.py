"""Tensors that are read a span at a time, and views of them. None holds the values that it stands for."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

PIECE = 2**22  # values read at a time; a whole number of quantization blocks


class Source(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, span: range) -> Tensor:
        """These values of the flattened tensor."""


Sources = dict[str, Source]  # by the names that the model gives its weights


def size(source: Source) -> int:
    return math.prod(source.shape)


def read_whole(source: Source) -> Tensor:
    return source.read(range(size(source))).view(source.shape)


def fingerprint(tensors: Sources) -> str:
    """From the first values of a few, which tells a model from its fine-tunes without reading it."""
    digest, names = hashlib.sha256(), sorted(name for name, source in tensors.items() if len(source.shape) > 1)
    for name in names[:: max(1, len(names) // 16)]:
        digest.update(str(tensors[name].read(range(min(64, size(tensors[name])))).float().tolist()).encode())
    return digest.hexdigest()


def pieces(span: range) -> list[range]:
    return [span[first : first + PIECE] for first in range(0, len(span), PIECE)]


def rows_holding(span: range, width: int) -> tuple[slice, slice]:
    """The rows that hold a span, and where it lies in them once they are flattened."""
    first, offset = divmod(span.start, width)
    return slice(first, -(-span.stop // width)), slice(offset, offset + len(span))


@dataclass(frozen=True)
class Constant:
    like: Source  # in shape and dtype
    value: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.like.shape

    def read(self, span: range) -> Tensor:
        return self.like.read(range(1)).new_full((len(span),), self.value)


@dataclass(frozen=True)
class Joined:
    """Tensors end to end, as the experts of a file make up one 3-D weight."""

    parts: tuple[Source, ...]
    shape: tuple[int, ...]

    def read(self, span: range) -> Tensor:
        values, first = [], 0
        for part in self.parts:
            if overlap := range(max(span.start - first, 0), min(span.stop - first, size(part))):
                values.append(part.read(overlap))
            first += size(part)
        return torch.cat(values)


@dataclass(frozen=True)
class Window:
    source: Source
    start: int
    shape: tuple[int, ...]

    def read(self, span: range) -> Tensor:
        return self.source.read(range(self.start + span.start, self.start + span.stop))


def window(source: Source, start: int, shape: tuple[int, ...]) -> Source:
    """A stretch of a tensor. If that is one of its parts, the part itself, which may be already quantized."""
    first = 0
    for part in source.parts if isinstance(source, Joined) else ():
        if first == start and part.shape == shape:
            return part
        first += size(part)
    return Window(source, start, shape)


@dataclass(frozen=True)
class Transposed:
    """Reads all of the tensor for each span. Only small models store their weights so."""

    source: Source

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[::-1]

    def read(self, span: range) -> Tensor:
        rows, within = rows_holding(span, self.shape[1])
        return read_whole(self.source).T[rows].flatten()[within].clone()


def transposed(source: Source) -> Source:
    return source.source if isinstance(source, Transposed) else Transposed(source)


@dataclass(frozen=True)
class MeanRows:
    """Rows that each hold the mean of another tensor's rows: a new token starts as an average one."""

    source: Source
    rows: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *self.source.shape[1:])

    @cached_property
    def _mean(self) -> Tensor:
        width = math.prod(self.shape[1:])
        step, total = width * max(1, PIECE // width), range(size(self.source))
        parts = (self.source.read(total[first : first + step]).view(-1, width) for first in total[::step])
        return torch.stack([part.sum(0, dtype=torch.float32) for part in parts]).sum(0) / self.source.shape[0]

    def read(self, span: range) -> Tensor:
        return self._mean.repeat(self.rows)[span.start : span.stop]
