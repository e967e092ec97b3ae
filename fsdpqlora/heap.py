"""Stops glibc's heap from growing with every layer of a model that computes on the CPU."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
SMALL_WIDTH = 640


def keep_heap_compact(model_width: int) -> None:
    """Has every tensor beyond the smallest mapped by itself, so that freeing it gives its pages back.

    By default glibc serves up to 32 MiB from the heap, where each layer's gathered and dequantized weights leave
    holes that the next layer's do not reuse: about four times the model's 4-bit size. Mapping costs page faults,
    so a model whose holes cannot add up to much is left alone. Call it before the model is built: even its
    skeleton leaves holes.
    """
    if model_width > SMALL_WIDTH and platform.libc_ver()[0] == "glibc":
        for threshold in (M_MMAP_THRESHOLD, M_TRIM_THRESHOLD):
            ctypes.CDLL(None).mallopt(threshold, 128 * 1024)
