"""The adapters' dropout. Each token brings its own key, so its mask is the same however a step is split."""

import numpy as np
import torch
from torch import Tensor, nn

from ..kernels.reference import Mask


class DropoutKeys(nn.Module):
    """One for all adapters. `tokens` is set for each micro-batch, and lasts through its backward pass."""

    columns: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        keys = np.random.RandomState(0).randint(-(2**31), 2**31, width, dtype=np.int32) | 1
        self.register_buffer("columns", torch.tensor(keys), persistent=False)
        self.tokens = torch.empty(0, dtype=torch.int32)

    def mask(self, x: Tensor, salt: int, rate: float) -> Mask:
        rows = self.tokens
        if len(rows) != len(x):  # a layer whose rows are not the tokens
            rows = torch.randint(-(2**31), 2**31, (len(x),), dtype=torch.int32, device=x.device) | 1
        return Mask(rows, self.columns, salt, rate)
