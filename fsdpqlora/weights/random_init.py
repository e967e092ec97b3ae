"""Sources for a model that has no files: for `--random_weights`, and to plan and try a run before its download."""

import math
import zlib
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .sources import Sources
from .weights import HeldTensor

POOL = 2**22 + 15  # a prime, so that no two rows of a matrix start at the same place


@dataclass(frozen=True, eq=False)
class RandomTensor:
    """A stretch of one cyclic pool of values, since drawing 70 billion would take a quarter of an hour."""

    pool: Any  # makes it, on first use
    start: int
    shape: tuple[int, ...]
    mean: float
    deviation: float

    def read(self, span: range) -> Tensor:
        pool, first = self.pool(), (self.start + span.start) % POOL
        values = torch.cat([pool[first:], *[pool] * ((first + len(span)) // POOL)])[: len(span)]
        return values.mul_(self.deviation).add_(self.mean)


def random_sources(model: Any, seed: int, device: torch.device) -> Sources:
    """The same values on any number of ranks. Norms are one and biases zero; buffers keep their values."""
    pool, made = cache(partial(_draw, seed, device)), dict[int, Any]()
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        is_matrix = tensor.ndim > 1 and "bias" not in name
        mean, deviation = (0.0, 1 / math.sqrt(tensor.shape[-1])) if is_matrix else (float("bias" not in name), 0.0)
        source = RandomTensor(pool, zlib.crc32(name.encode()), tuple(tensor.shape), mean, deviation)
        made.setdefault(id(tensor), source if tensor.is_meta else HeldTensor(tensor))
    return {name: made[id(tensor)] for name, tensor in state.items()}


def _draw(seed: int, device: torch.device) -> Tensor:
    return torch.randn(POOL, generator=torch.Generator().manual_seed(seed)).to(device)
