"""Tells from an embedding which tokens its model has never been trained on."""

import math
from collections.abc import Collection

import torch
from torch.nn.functional import normalize

from fsdpqlora.weights.lazy import LazyTensor

MAX_COMPARED_ROWS = 256
DUPLICATE_COSINE = 0.999
NEAR_ZERO_NORM_RATIO = 0.01


def untrained_rows(table: LazyTensor, wanted: Collection[int], special: Collection[int]) -> set[int]:
    """Returns the `wanted` rows that look untrained: they have decayed to zero, or drifted along with another row."""
    size, width = table.shape

    def read(rows: Collection[int]) -> torch.Tensor:
        return torch.stack([table.read(range(row * width, (row + 1) * width)).float() for row in rows])

    if not wanted:
        return set()
    ids = [*wanted, *sorted(row for row in special if row < size and row not in wanted)[:MAX_COMPARED_ROWS]]
    rows = read(ids)
    typical_norm = read(range(0, size, math.ceil(size / 16))).norm(dim=1).median()
    similarities = (normalize(rows[: len(wanted)]) @ normalize(rows).T).fill_diagonal_(0).amax(1)
    return {
        row
        for row, values, similarity in zip(wanted, rows, similarities, strict=False)
        if similarity > DUPLICATE_COSINE or values.norm() < NEAR_ZERO_NORM_RATIO * typical_norm
    }
