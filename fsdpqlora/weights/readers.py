"""Lists the tensors in a model's weight files: safetensors, or torch's `.bin`."""

import math
import pickle
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from fsdpqlora.errors import UserError, first_line
from fsdpqlora.weights.lazy import HeldTensor, LazyStateDict, rows_holding


@dataclass(frozen=True)
class FileTensor:
    path: Path
    key: str
    shape: tuple[int, ...]
    is_fp8: bool


class SafeTensor(FileTensor):
    def read(self, span: range) -> Tensor:
        rows, within = rows_holding(span, math.prod(self.shape[1:]))
        # The file is opened for each read, because the pages of a file that stays mapped add up in resident memory.
        with safe_open(self.path, framework="pt") as file:
            values = file.get_slice(self.key)[rows] if self.shape else file.get_tensor(self.key)
            return values.flatten()[within].clone()


class PickledTensor(FileTensor):
    def read(self, span: range) -> Tensor:
        return HeldTensor(_unpickle(self.path)[self.key]).read(span)


def list_tensors(paths: list[Path]) -> LazyStateDict:
    tensors: LazyStateDict = {}
    for path in paths:
        try:
            tensors |= _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickled(path)
        except Exception as error:  # the type depends on the reader and on the kind of damage
            if "GLOBAL" in str(error):
                raise UserError(
                    f"{path} holds code as well as weights, and is not opened.", "Use safetensors files."
                ) from None
            if "_use_new_zipfile_serialization" in str(error) and _is_a_pickle(path):
                raise UserError(
                    f"{path} is in the format of torch before 1.6, which cannot be read in chunks.",
                    "Save the model again with transformers' save_pretrained, and pass that folder.",
                ) from None
            raise UserError(f"{path} is damaged or incomplete ({first_line(error)}).", "Download it again.") from None
    return tensors


def _is_a_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def _list_safetensors(path: Path) -> LazyStateDict:
    with safe_open(path, framework="pt") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (the file is not a dict)
        return {
            key: SafeTensor(path, key, tuple(part.get_shape()), part.get_dtype().startswith("F8"))
            for key, part in slices.items()
        }


def _list_pickled(path: Path) -> LazyStateDict:
    return {
        key: PickledTensor(path, key, tuple(values.shape), "float8" in str(values.dtype))
        for key, values in _unpickle(path).items()
    }


def _unpickle(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
