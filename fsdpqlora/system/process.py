"""Tunes this process for training: torch's environment variables, glibc's heap and the garbage collector."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
SMALL_HIDDEN_SIZE = 640


def tune_heap(hidden_size: int) -> None:
    """Sets glibc's heap up for a model on the CPU. Call it before the model is built: even a meta model leaves holes.

    In the heap, each layer's gathered and dequantized weights leave holes that the next layer's do not reuse: about
    four times the model's 4-bit size. So a large model has every tensor beyond the smallest mapped by itself, and
    freeing it gives its pages back. That costs page faults. A small model's holes cannot add up to much, so its heap
    keeps all that is freed.
    """
    if platform.libc_ver()[0] == "glibc":
        large = {M_MMAP_THRESHOLD: 2**17, M_TRIM_THRESHOLD: 2**17, M_MMAP_MAX: 2**16}
        small = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
        for setting, value in (large if hidden_size > SMALL_HIDDEN_SIZE else small).items():
            ctypes.CDLL(None).mallopt(setting, value)


def set_process_defaults() -> None:
    """Sets up a process that is ours and no caller's, before it imports torch."""
    set_torch_defaults()
    # We compile nothing, but importing hqq, as transformers does, would spend seconds on loading the compiler.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")


def set_torch_defaults() -> None:
    # torch's own Triton operators need a C compiler, and have no fall-back as ours do.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    # Huge pages for large CPU tensors, whose page faults can otherwise take longer than their arithmetic.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Flat batches differ in size at every step, which fragments a plain allocator. Some WSL drivers lack this one.
    if "microsoft" not in platform.release().lower():
        _add_expandable_segments()
    # By default OpenMP's threads spin while they wait, and one other busy process then slows training many times over.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _add_expandable_segments() -> None:
    """Adds the setting to each of these variables that the user has set, as torch reads only one of them."""
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "")
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"):
        if name in os.environ and "expandable_segments" not in os.environ[name]:
            os.environ[name] = f"{os.environ[name].strip(', ')},expandable_segments:True".lstrip(",")


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pauses the garbage collector, which would search torch's and transformers' 400,000 objects again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def hidden_module(name: str) -> Iterator[None]:
    """Makes importing a package fail at once, for a library that would use it if it could."""
    imported = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
        if imported:
            sys.modules[name] = imported
