"""The pass that makes each decoder layer recompute its activations in the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .skeleton import find_layers


def recompute(model: Any, reentrant: bool) -> None:
    # Inside `forward`, and so inside FSDP's hooks: recomputing then uses the backward pass's gather.
    for layer in find_layers(model)[1]:
        layer.forward = partial(_checkpointed, layer.forward, reentrant)


def _checkpointed(forward: Callable[..., Any], reentrant: bool, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(hidden, *args, **kwargs)
    if reentrant and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()  # or the first layer's adapters would get no gradient
    return checkpoint(lambda hidden: forward(hidden, *args, **kwargs), hidden, use_reentrant=reentrant)
