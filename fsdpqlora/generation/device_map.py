"""Builds a model for one process to generate with, its layers spread over as many devices as they need."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..console import log
from ..kernels.dispatch import TORCH_KERNELS, Kernels
from .build import Model, initialize_added_weights, use_kernels
from .load import load
from .shard import allocate
from .transfer import HOST

SPARE = 2 * 2**30  # on each GPU, for a dequantized weight, the cache and the activations


def assign(sizes: list[int], outside: int, rooms: dict[torch.device, int]) -> list[torch.device]:
    """Fills the devices in turn, the first beside what is `outside` the layers. What is left over goes to the host."""
    waiting, places, used = list(rooms), [], outside
    for size in sizes:
        while waiting and used + size > rooms[waiting[0]]:
            waiting, used = waiting[1:], 0
        places.append(waiting[0] if waiting else HOST)
        used += size
    return places


def spread(model: Model, whole: nn.Module, gpus: list[torch.device], kernels: Kernels, seed: int) -> torch.device:
    """`whole` is transformers' model that `model` was assembled from. Returns the device of its inputs."""
    home, sizes = gpus[0] if gpus else HOST, [_bytes(block.parameters()) for block in model.blocks]
    rooms = {gpu: _free_bytes(gpu) - SPARE for gpu in gpus}
    places = assign(sizes, _bytes(model.loss.parameters()) - sum(sizes), rooms)
    if gpus and HOST in places:
        log.warning(f"{places.count(HOST)} layers do not fit the GPUs, and run on the CPU, slowly.")
    for block, place in zip(model.blocks, places, strict=True):
        _put(block, place)
        if place != home:
            block.forward = partial(_run_on, place, home, block.forward)  # type: ignore[method-assign]
    _put(model.loss, home, besides=[module for block in model.blocks for module in block.modules()])
    # A vision tower is never run, but transformers asks the model's first weight for its device.
    allocate(whole, lambda weight: weight.new_empty((), device=home).expand(weight.shape))
    load(model.slots, home, shards=1, workers=2, low_memory=True)
    initialize_added_weights(model, None, seed)
    for block, place in zip(model.blocks, places, strict=True):
        use_kernels(block, TORCH_KERNELS if place == HOST else kernels)
    return home


def _free_bytes(gpu: torch.device) -> int:
    module = torch.get_device_module(gpu)
    module.empty_cache()  # of what the kernels' check has left
    return module.mem_get_info(gpu)[0]


def _bytes(weights: Iterable[Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


def _put(root: nn.Module, device: torch.device, besides: Iterable[nn.Module] = ()) -> None:
    allocate(root, lambda weight: torch.empty_like(weight, device=device))
    for module in set(root.modules()) - set(besides):
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))


def _run_on(device: torch.device, home: torch.device, forward: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    # Triton launches on the current device.
    with nullcontext() if device == HOST else torch.get_device_module(device).device(device):
        return tree_map_only(Tensor, lambda tensor: tensor.to(home), forward(*args, **kwargs))
