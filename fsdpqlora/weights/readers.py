"""The tensors in a model's weight files: safetensors, or torch's `.bin`."""

import math
import zipfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import UserError, first_line
from .files import INSTEAD
from .sources import Sources, rows_holding


@dataclass(frozen=True)
class SafeTensor:
    path: Path
    key: str
    shape: tuple[int, ...]

    def read(self, span: range) -> Tensor:
        rows, within = rows_holding(span, math.prod(self.shape[1:]))
        # Opened anew each time: the pages of a file that stays mapped pile up in the resident size.
        with safe_open(self.path, framework="pt") as file:
            values = file.get_slice(self.key)[rows] if self.shape else file.get_tensor(self.key)
            return values.flatten()[within].clone()


@dataclass(frozen=True)
class PickledTensor:
    path: Path
    key: str
    shape: tuple[int, ...]

    def read(self, span: range) -> Tensor:
        return HeldTensor(_unpickle(self.path)[self.key]).read(span)


@dataclass(frozen=True, eq=False)
class HeldTensor:
    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def read(self, span: range) -> Tensor:
        return self.values.detach().flatten()[span.start : span.stop].clone()


def list_tensors(paths: list[Path]) -> Sources:
    tensors: Sources = {}
    for path in paths:
        try:
            listed, dtypes = _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickled(path)
        except Exception as error:  # each reader, and each kind of damage, has its own
            if "GLOBAL" in str(error):
                raise UserError(
                    f"{path} holds code as well as weights, and is not opened. Use safetensors files."
                ) from None
            raise UserError(f"{path} is damaged or incomplete ({first_line(error)}). Download it again.") from None
        if any(dtype.startswith(("F8", "torch.float8")) for dtype in dtypes):
            raise UserError(f"{path} holds FP8 weights, which cannot be trained. {INSTEAD}")
        tensors |= listed
    return tensors


def _list_safetensors(path: Path) -> tuple[Sources, set[str]]:
    with safe_open(path, framework="pt") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
        listed: Sources = {key: SafeTensor(path, key, tuple(part.get_shape())) for key, part in slices.items()}
        return listed, {part.get_dtype() for part in slices.values()}


def _list_pickled(path: Path) -> tuple[Sources, set[str]]:
    # A file from before torch 1.6 cannot be mapped, so it is held whole rather than read again for each piece.
    mapped, tensors = zipfile.is_zipfile(path), _unpickle(path)
    listed: Sources = {
        key: PickledTensor(path, key, tuple(values.shape)) if mapped else HeldTensor(values)
        for key, values in tensors.items()
    }
    return listed, {str(values.dtype) for values in tensors.values()}


def _unpickle(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
