"""Tells from an embedding which tokens its model has never been trained on."""

import math
from collections.abc import Collection

import torch
from torch.nn.functional import normalize

from fsdpqlora.weights.lazy import LazyTensor

COMPARED = 256  # rows
TWINS = 0.999
FAINT = 0.01


def untrained_rows(table: LazyTensor, wanted: Collection[int], special: Collection[int]) -> set[int]:
    """Returns the rows that never got a gradient of their own: they have decayed to nothing, or all drifted the same
    way.
    """
    size, width = table.shape

    def read(rows: Collection[int]) -> torch.Tensor:
        return torch.stack([table.read(range(row * width, (row + 1) * width)).float() for row in rows])

    if not wanted:
        return set()
    ids = [*wanted, *sorted(row for row in special if row < size and row not in wanted)[:COMPARED]]
    rows = read(ids)
    usual = read(range(0, size, math.ceil(size / 16))).norm(dim=1).median()
    likeness = (normalize(rows[: len(wanted)]) @ normalize(rows).T).fill_diagonal_(0).amax(1)
    return {
        row
        for row, values, alike in zip(wanted, rows, likeness, strict=False)
        if alike > TWINS or values.norm() < FAINT * usual
    }
