"""Compiles `avx2.c`, and hands it tensors. Whatever it cannot take goes to the references.

Like the Triton kernels, these are for use inside autograd functions: they record no graph.
"""

import subprocess
import tempfile
from ctypes import CDLL, Structure, byref, c_long, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from . import reference
from .storage import QuantizedWeight, can_fuse

COMPILE = ["gcc", "-O2", "-mavx2", "-mfma", "-fopenmp", "-shared", "-fPIC", str(Path(__file__).with_suffix(".c"))]


class _Matrix(Structure):
    _fields_ = (
        ("values", c_void_p),
        *((name, c_long) for name in ("rows", "columns", "down", "across")),
        *((name, c_void_p) for name in ("codes", "scales", "levels")),
        ("affine", c_long),
    )


@cache
def library() -> CDLL:
    """Compiling takes too little time to be worth keeping. Its OpenMP threads are torch's, which is loaded first."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        raise RuntimeError("this CPU has no AVX2")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # NFS keeps a file that is mapped
        command = [*COMPILE, "-o", f"{folder}/avx2.so"]
        compiled = subprocess.run(command, capture_output=True, errors="replace", timeout=60)
        if compiled.returncode:
            raise RuntimeError(compiled.stderr)
        return CDLL(f"{folder}/avx2.so")


def dense_matmul(x: Tensor, matrix: Tensor, into: Tensor | None) -> Tensor:
    if not (matrix.dtype == x.dtype and _can_multiply(x, matrix.shape, into)):
        return reference.dense_matmul(x, matrix, into)
    return _matmul(x, _describe(matrix), into)


def fused_matmul(x: Tensor, weight: QuantizedWeight, backward: bool, into: Tensor | None) -> Tensor | None:
    """The weight is dequantized a panel at a time, in the cache. None if it cannot be."""
    outputs, inputs = weight.shape
    shape, strides = ((outputs, inputs), (inputs, 1)) if backward else ((inputs, outputs), (1, inputs))
    if not (weight.bits == 4 and can_fuse(weight) and _can_multiply(x, shape, into)):
        return None
    parts = weight.codes, reference.block_scales(weight.scales).float(), weight.levels.float()
    contiguous = [part.contiguous() for part in parts]
    return _matmul(x, _Matrix(None, *shape, *strides, *map(_address, contiguous), weight.affine), into)


def dropout(x: Tensor, mask: reference.Mask, out: Tensor) -> Tensor:
    rows, columns = mask.rows.contiguous(), mask.columns[: x.shape[1]].contiguous()
    shape = rows.numel(), columns.numel()
    if not (x.numel() and _is_plain(x, shape) and _is_plain(out, shape) and rows.dtype == columns.dtype == torch.int32):
        return reference.dropout(x, mask, out)
    arguments = _address(x), *map(c_long, shape), _address(rows), _address(columns), mask.salt, mask.threshold
    library().dropout(*arguments, _address(out), torch.get_num_threads())
    return out


def _matmul(x: Tensor, matrix: _Matrix, into: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape[0], matrix.columns) if into is None else into
    library().matmul(byref(_describe(x)), byref(matrix), _address(out), into is not None, torch.get_num_threads())
    return out


def _describe(tensor: Tensor) -> _Matrix:
    return _Matrix(_address(tensor), *tensor.shape, *tensor.stride())


def _can_multiply(x: Tensor, shape: tuple[int, ...], into: Tensor | None) -> bool:
    fits = len(shape) == 2 and x.shape[1:] == shape[:1] and 0 not in (*x.shape, *shape)
    return fits and x.dtype == torch.float32 and (into is None or _is_plain(into, (x.shape[0], shape[1])))


def _is_plain(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.dtype == torch.float32 and tensor.shape == shape and tensor.is_contiguous()


def _address(tensor: Tensor) -> c_void_p:
    if not (tensor.is_cpu and tensor.untyped_storage().data_ptr()):  # such as a weight that FSDP has freed
        raise RuntimeError("a kernel was given a tensor that has no memory on the host")
    return c_void_p(tensor.data_ptr())
