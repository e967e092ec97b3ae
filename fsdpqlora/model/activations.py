"""The passes that decide what a decoder layer keeps for the backward pass, and where."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .skeleton import find_layers


def recompute(model: Any, reentrant: bool) -> None:
    # Inside `forward`, and so inside FSDP's hooks: recomputing then uses the backward pass's gather.
    for layer in find_layers(model)[1]:
        layer.forward = partial(_checkpointed, layer.forward, reentrant)


def offload_activations(model: Any) -> None:
    """After `recompute`, all that a layer keeps is its input."""
    for layer in find_layers(model)[1]:
        layer.forward = partial(_offloading, layer.forward)


def _checkpointed(forward: Callable[..., Any], reentrant: bool, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    hidden, *rest = args or [kwargs.pop("hidden_states")]
    if reentrant and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()  # or the first layer's adapters would get no gradient
    return checkpoint(lambda hidden: forward(hidden, *rest, **kwargs), hidden, use_reentrant=reentrant)


def _offloading(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host):
        return forward(*args, **kwargs)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Unlike torch's `save_on_cpu`, this leaves weights to FSDP."""
    if isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter):
        return tensor, tensor.device
    # Both copies run on the compute stream, which orders them. A copy to the host that does not block is pinned.
    return tensor.detach().to("cpu", non_blocking=True, copy=True), tensor.device


def _from_host(saved: tuple[Tensor, torch.device]) -> Tensor:
    tensor, device = saved
    return tensor.to(device, non_blocking=True)
