"""Reads parts of the tensors in a model's weight files."""

import math
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import UserError, first_line


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    shape: tuple[int, ...]

    def read(self, span: range) -> Tensor:
        """These values of the flattened tensor. Only the rows that hold them are touched."""
        width = math.prod(self.shape[1:])
        first = span.start // width
        # Opened anew each time: the pages of a file that stays mapped pile up in the resident size.
        with safe_open(self.path, framework="pt") as file:
            rows = file.get_slice(self.key)[first : -(-span.stop // width)] if self.shape else file.get_tensor(self.key)
            return rows.flatten()[span.start - first * width :][: len(span)].clone()


def list_tensors(paths: list[Path]) -> dict[str, StoredTensor]:
    tensors = {}
    for path in paths:
        try:
            with safe_open(path, framework="pt") as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    tensors[key] = StoredTensor(path, key, tuple(file.get_slice(key).get_shape()))
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is damaged or incomplete ({first_line(error)}). Download it again.") from None
    return tensors
