"""Sets glibc's heap up for a model that computes on the CPU."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
SMALL_WIDTH = 640


def tune_heap(model_width: int) -> None:
    """Call it before the model is built: even its skeleton leaves holes.

    In the heap, each layer's gathered and dequantized weights leave holes that the next layer's do not reuse: about
    four times the model's 4-bit size. So a large model has every tensor beyond the smallest mapped by itself, and
    freeing it gives its pages back. That costs page faults. A small model's holes cannot add up to much, so its
    heap keeps all that is freed.
    """
    if platform.libc_ver()[0] == "glibc":
        large = {M_MMAP_THRESHOLD: 2**17, M_TRIM_THRESHOLD: 2**17, M_MMAP_MAX: 2**16}
        small = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
        for setting, value in (large if model_width > SMALL_WIDTH else small).items():
            ctypes.CDLL(None).mallopt(setting, value)
