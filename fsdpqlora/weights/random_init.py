"""Makes random weights for `--random_weights`, and for the plan and the dry run before a download."""

import math
import zlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.weights.lazy import HeldTensor, LazyStateDict

POOL = 2**22 + 15  # a prime, so that no two rows of a matrix start at the same place


@dataclass(frozen=True, eq=False)
class RandomTensor:
    """Reads a range of one cyclic pool of values, since drawing 70 billion would take a quarter of an hour."""

    pool: Any  # a function that returns the pool, and draws it on first use
    start: int
    shape: tuple[int, ...]
    mean: float
    deviation: float

    def read(self, span: range) -> Tensor:
        pool = self.pool()
        first = (self.start + span.start) % POOL
        values = torch.cat([pool[first:], *[pool] * ((first + len(span)) // POOL)])[: len(span)]
        return values.mul_(self.deviation).add_(self.mean)


def random_sources(model: Any, seed: int, device: torch.device) -> LazyStateDict:
    """Returns the same values on any number of ranks. Norms are one and biases zero; buffers keep their values."""
    pool = cache(lambda: torch.randn(POOL, generator=torch.Generator().manual_seed(seed)).to(device))
    made = dict[int, Any]()
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        is_weight = "bias" not in name
        mean = 1.0 if is_weight and tensor.ndim <= 1 else 0.0
        deviation = 1 / math.sqrt(tensor.shape[-1]) if is_weight and tensor.ndim > 1 else 0.0
        source = RandomTensor(pool, zlib.crc32(name.encode()), tuple(tensor.shape), mean, deviation)
        made.setdefault(id(tensor), source if tensor.is_meta else HeldTensor(tensor))
    return {name: made[id(tensor)] for name, tensor in state.items()}
