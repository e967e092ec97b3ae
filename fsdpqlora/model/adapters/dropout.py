"""Makes the adapters' dropout masks. Each token has its own key, so its mask is the same however a step is split."""

import numpy as np
import torch
from torch import Tensor, nn

from fsdpqlora.kernels.dropout_mask import Mask
from fsdpqlora.model.context import current_context


class DropoutKeys(nn.Module):
    """Holds a key for each input feature. All adapters share the keys, and each adapter has its own salt."""

    columns: Tensor

    def __init__(self, max_in_features: int) -> None:
        super().__init__()
        keys = np.random.RandomState(0).randint(-(2**31), 2**31, max_in_features, dtype=np.int32) | 1
        self.register_buffer("columns", torch.tensor(keys), persistent=False)

    def mask(self, x: Tensor, salt: int, rate: float) -> Mask:
        context = current_context()
        assert context
        rows = context.dropout_keys
        if len(rows) != len(x):  # a layer whose rows are not the tokens
            rows = torch.randint(-(2**31), 2**31, (len(x),), dtype=torch.int32, device=x.device) | 1
        return Mask(rows, self.columns, salt, rate)
