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
    """Tunes glibc's heap for a model on the CPU. Call it before building the model: even a meta model fragments it.

    Each layer's all-gathered and dequantized weights leave holes in the heap that the next layer does not reuse, about
    four times the model's 4-bit size in total. A large model therefore uses mmap for all except the smallest tensors,
    which returns freed pages but costs page faults. A small model fragments little, so its heap keeps freed memory.
    """
    if platform.libc_ver()[0] == "glibc":
        large = {M_MMAP_THRESHOLD: 2**17, M_TRIM_THRESHOLD: 2**17, M_MMAP_MAX: 2**16}
        small = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
        for setting, value in (large if hidden_size > SMALL_HIDDEN_SIZE else small).items():
            ctypes.CDLL(None).mallopt(setting, value)


def set_process_defaults() -> None:
    """Sets defaults for a process that fsdpqlora owns, unlike a Python caller's. Call it before importing torch."""
    set_torch_defaults()
    # Nothing here uses torch.compile, but transformers imports hqq, which would spend seconds loading the compiler.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")


def set_torch_defaults() -> None:
    # torch's own Triton operators need a C compiler, and unlike our kernels they have no fallback.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    # Without huge pages, the page faults of large CPU tensors can take longer than the arithmetic.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Batches vary in size, which fragments the default allocator. Some WSL drivers lack expandable segments.
    if "microsoft" not in platform.release().lower():
        _add_expandable_segments()
    # By default OpenMP's threads spin while they wait, and one other busy process then slows training many times over.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _add_expandable_segments() -> None:
    """Enables expandable segments in every allocator variable that is set, because torch reads only one of them."""
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "")
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"):
        if name in os.environ and "expandable_segments" not in os.environ[name]:
            os.environ[name] = f"{os.environ[name].strip(', ')},expandable_segments:True".lstrip(",")


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pauses the garbage collector, which would repeatedly scan torch's and transformers' 400,000 objects."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def hidden_module(name: str) -> Iterator[None]:
    """Makes importing the package fail, so that a library does not use it as an optional dependency."""
    imported = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
        if imported:
            sys.modules[name] = imported
