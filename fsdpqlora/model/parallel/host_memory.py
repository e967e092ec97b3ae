"""Allocates the pinned host memory that offloaded tensors live in."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from fsdpqlora.errors import first_line
from fsdpqlora.system.logging import log

HOST = torch.device("cpu")
MAX_SLAB = 2**33
ALIGNMENT = 512


def power_of_two(size: int) -> int:
    """Rounds up, as torch does with pinned memory."""
    return 1 << (size - 1).bit_length() if size else 0


def pack_slabs(sizes: Iterable[int]) -> list[tuple[int, Counter[int]]]:
    """Packs buffers into slabs whose sizes are powers of two. Returns each slab's size and its buffers' sizes."""
    left = Counter(size for size in sizes if size)
    slabs = []
    while left:
        total = sum(_aligned(size) * count for size, count in left.items())
        largest_within_total = 1 << total.bit_length() - 1
        slab_size = max(power_of_two(_aligned(max(left))), min(largest_within_total, MAX_SLAB))
        room = slab_size
        taken: Counter[int] = Counter()
        for size in sorted(left, reverse=True):
            taken[size] = min(left[size], room // _aligned(size))
            room -= taken[size] * _aligned(size)
        slabs.append((slab_size, taken))
        left -= taken
    return slabs


def _aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


class HostMemory:
    """Allocates pinned memory until the driver refuses, as WSL's driver does beyond a limit."""

    def __init__(self, device: torch.device) -> None:
        self.pins = device != HOST
        self._reserved: dict[int, list[Tensor]] = defaultdict(list)

    def reserve(self, sizes: Iterable[int]) -> None:
        """Reserves buffers for `empty` in shared slabs. Allocated alone, a buffer could be rounded up to double."""
        for slab_size, taken in pack_slabs(sizes):
            slab = self._allocate((slab_size,), torch.uint8)
            offset = 0
            for size in taken.elements():
                self._reserved[size].append(slab[offset : offset + size])
                offset += _aligned(size)

    def empty(self, shape: Iterable[int], dtype: torch.dtype) -> Tensor:
        shape = tuple(shape)
        if buffers := self._reserved.get(math.prod(shape) * dtype.itemsize):
            return buffers.pop().view(dtype).view(shape)
        return self._allocate(shape, dtype)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.pins:
            try:
                return torch.empty(shape, dtype=dtype, pin_memory=True)
            except RuntimeError as error:
                self.pins = False
                log.warning(f"Host memory cannot be pinned here ({first_line(error)}), so offload will be slower.")
        return torch.empty(shape, dtype=dtype)
