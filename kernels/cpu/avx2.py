"""Compiles the kernels in `c/`, and hands them tensors. Unsupported inputs fall back on `reference.py`.

Like the Triton kernels, these are for use inside autograd functions: they record no graph.
"""

import subprocess
import tempfile
from ctypes import CDLL, Structure, byref, c_int, c_long, c_void_p
from functools import cache
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from fsdpqlora.kernels import reference
from fsdpqlora.kernels.dropout_mask import DropTarget, Mask
from fsdpqlora.kernels.quantized_weight import BLOCK, NestedScales, QuantizedWeight, can_fuse

COMPILE = ["gcc", "-O2", "-mavx2", "-mfma", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC"]


class _Matrix(Structure):
    _fields_ = (
        ("values", c_void_p),
        *((name, c_long) for name in ("rows", "columns", "down", "across")),
        *((name, c_void_p) for name in ("codes", "scales", "levels")),
        ("affine", c_long),
        *((name, c_void_p) for name in ("scale_codes", "scale_table", "scale_offset")),
    )


class _Mask(Structure):
    _fields_ = (("drop", c_int), ("salt", c_int), ("threshold", c_int), ("rows", c_void_p), ("columns", c_void_p))


@cache
def library() -> CDLL:
    """Compiles the C code, which is too quick to be worth caching. It shares torch's OpenMP runtime."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        raise RuntimeError("this CPU has no AVX2")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # NFS keeps a file that is mapped
        command = [*COMPILE, *map(str, Path(__file__).parent.glob("c/*.c")), "-o", f"{folder}/avx2.so"]
        compiled = subprocess.run(command, capture_output=True, errors="replace", timeout=60)
        if compiled.returncode:
            raise RuntimeError(compiled.stderr)
        return CDLL(f"{folder}/avx2.so")


def dense_matmul(x: Tensor, matrix: Tensor, into: Tensor | None) -> Tensor:
    if not (matrix.dtype == x.dtype and _can_multiply(x, matrix.shape, into)):
        return reference.dense_matmul(x, matrix, into)
    return _matmul(x, _describe(matrix), into)


def fused_matmul(x: Tensor, weight: QuantizedWeight, backward: bool, into: Tensor | None) -> Tensor | None:
    """Does `Kernels.matmul`, and dequantizes a panel at a time in the cache. Returns None if it cannot."""
    outputs, inputs = weight.shape
    shape, strides = ((outputs, inputs), (inputs, 1)) if backward else ((inputs, outputs), (1, inputs))
    if not (weight.bits == 4 and weight.block == BLOCK and can_fuse(weight) and _can_multiply(x, shape, into)):
        return None
    parts = {"codes": weight.codes, "levels": weight.levels.float()}
    scales = weight.scales
    if isinstance(scales, NestedScales):
        parts.update(scale_codes=scales.codes, scale_table=scales.table.float(), scale_offset=scales.offset.float())
        scales = scales.scales
    parts = {name: part.contiguous() for name, part in (parts | {"scales": scales.float()}).items()}
    addresses = {name: address(part) for name, part in parts.items()}
    return _matmul(x, _Matrix(None, *shape, *strides, affine=weight.affine, **addresses), into)


def dropped_matmul(
    x: Tensor, matrix: Tensor, mask: Mask, drop: DropTarget, into: Tensor | None = None
) -> Tensor | None:
    """Does `Kernels.dropped_matmul` without a dropped copy. Returns None if it cannot."""
    if not (matrix.dtype == x.dtype and _can_multiply(x, matrix.shape, None)):
        return None
    shape = {"x": x.shape, "matrix": matrix.shape, "product": (len(x), matrix.shape[1])}[drop]
    rows = mask.rows.contiguous()
    columns = mask.columns[: shape[1]].contiguous()
    fits = (rows.numel(), columns.numel()) == shape and rows.dtype == columns.dtype == torch.int32
    if not fits or (drop == "x" and x.stride(1) != 1):
        return None
    described = _Mask(1 + get_args(DropTarget).index(drop), mask.salt, mask.threshold, *map(address, (rows, columns)))
    product = _matmul(x, _describe(matrix), None, described)
    return product if into is None else into.add_(product)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if not _are_alike(gate, up):
        return reference.swiglu(gate, up)
    out = torch.empty_like(gate)
    library().swiglu(*map(address, (gate, up, out)), c_long(gate.numel()), torch.get_num_threads())
    return out


def swiglu_backward(gate: Tensor, up: Tensor, grad_out: Tensor) -> None:
    if not _are_alike(gate, up, grad_out):
        return reference.swiglu_backward(gate, up, grad_out)
    library().swiglu_backward(*map(address, (gate, up, grad_out)), c_long(gate.numel()), torch.get_num_threads())


def _matmul(x: Tensor, matrix: _Matrix, into: Tensor | None, mask: _Mask | None = None) -> Tensor:
    out = x.new_empty(x.shape[0], matrix.columns) if into is None else into
    arguments = byref(_describe(x)), byref(matrix), address(out), into is not None, mask or _Mask()
    library().matmul(*arguments, torch.get_num_threads())
    return out


def _describe(tensor: Tensor) -> _Matrix:
    return _Matrix(address(tensor), *tensor.shape, *tensor.stride())


def _can_multiply(x: Tensor, shape: tuple[int, ...], into: Tensor | None) -> bool:
    fits = len(shape) == 2 and x.shape[1:] == shape[:1] and 0 not in (*x.shape, *shape)
    return fits and x.dtype == torch.float32 and (into is None or _is_plain(into, (x.shape[0], shape[1])))


def _are_alike(*tensors: Tensor) -> bool:
    return tensors[0].numel() > 0 and all(_is_plain(tensor, tensors[0].shape) for tensor in tensors)


def _is_plain(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.dtype == torch.float32 and tensor.shape == shape and tensor.is_contiguous()


def address(tensor: Tensor) -> c_void_p:
    if not (tensor.is_cpu and tensor.untyped_storage().data_ptr()):  # such as a weight that FSDP has freed
        raise RuntimeError("a kernel was given a tensor that has no memory on the host")
    return c_void_p(tensor.data_ptr())
