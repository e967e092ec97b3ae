"""Makes the adapters' dropout masks. Each token has its own key, so its mask is the same however a step is split."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn

from fsdpqlora.kernels.dropout_mask import Mask

# Adapters sit deep inside transformers' layers, which pass them no argument but their input.
_TOKEN_KEYS: ContextVar[Tensor] = ContextVar("fsdpqlora.token_keys")


@contextmanager
def token_keys(keys: Tensor) -> Iterator[None]:
    """Gives the adapters that run inside the block the keys of their input's rows, as int32 [tokens].

    A checkpointed layer remembers the keys of its own call, so blocks may nest and backward passes come in any order.
    """
    previous = _TOKEN_KEYS.set(keys)
    try:
        yield
    finally:
        _TOKEN_KEYS.reset(previous)


def current_token_keys() -> Tensor:
    return _TOKEN_KEYS.get()


class DropoutKeys(nn.Module):
    """Holds a key for each input feature. All adapters share it, and differ by a salt."""

    columns: Tensor

    def __init__(self, max_in_features: int) -> None:
        super().__init__()
        keys = np.random.RandomState(0).randint(-(2**31), 2**31, max_in_features, dtype=np.int32) | 1
        self.register_buffer("columns", torch.tensor(keys), persistent=False)

    def mask(self, x: Tensor, salt: int, rate: float) -> Mask:
        rows = current_token_keys()
        if len(rows) != len(x):  # a layer whose rows are not the tokens
            rows = torch.randint(-(2**31), 2**31, (len(x),), dtype=torch.int32, device=x.device) | 1
        return Mask(rows, self.columns, salt, rate)
