"""Describes a dropout mask by its keys, so that it is never stored."""

from typing import Literal, NamedTuple

from torch import Tensor


class Mask(NamedTuple):
    """Keeps value (i, j) by the top bits of `rows[i] * salt * columns[j]`, which are random odd 32-bit integers.

    This multiply-shift hash recomputes a mask with one multiplication per value.
    """

    rows: Tensor
    columns: Tensor
    salt: int
    rate: float

    @property
    def threshold(self) -> int:
        return int(self.rate * 2**32) - 2**31


DropTarget = Literal["x", "matrix", "product"]  # which part of `product = x @ matrix` the mask applies to
