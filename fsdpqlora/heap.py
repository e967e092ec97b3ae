"""Stops glibc's heap from growing with every layer of a model that computes on the CPU."""

import ctypes
import platform

M_MMAP_THRESHOLD = -3
SMALL_LAYER = 2**22  # weights


def keep_heap_compact(largest_layer: int) -> None:
    """Has every tensor beyond the smallest mapped by itself, so that freeing it gives its pages back.

    By default glibc serves up to 32 MiB from the heap, where each layer's gathered and dequantized weights leave
    holes that the next layer's do not reuse: about four times the model's 4-bit size. Mapping costs page faults,
    so a model whose holes cannot add up to much is left alone.
    """
    if largest_layer > SMALL_LAYER and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 * 1024)
