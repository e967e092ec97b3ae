"""Builds a model for one process to generate with, its layers spread over as many devices as they need."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fsdpqlora.errors import UserError, counted
from fsdpqlora.generation.peer_copies import CopiesThroughHost, peer_copies_work
from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.model.build import Model, initialize_added_weights
from fsdpqlora.model.load import load_weights
from fsdpqlora.model.parallel.fsdp import allocate
from fsdpqlora.model.parallel.host_memory import HOST, HostMemory
from fsdpqlora.model.parallel.placement import slots_of
from fsdpqlora.model.parallel.weight_offload import WeightOffloader
from fsdpqlora.system.logging import log
from fsdpqlora.system.resources import GIB, free_memory

SPARE = 2 * 2**30  # bytes kept free on each GPU, for a dequantized weight, the KV cache and the activations
CopyContext = Callable[[], AbstractContextManager[object]]


def infer_device_map(sizes: list[int], outside: int, free_bytes: dict[torch.device, int]) -> list[torch.device | None]:
    """Returns each layer's device, filling the devices in order. The first also holds `outside` bytes of other weights.

    A layer that does not fit gets None: it stays on the host, and is streamed to the first device whenever it runs.
    """
    devices = _fill_in_turn(sizes, outside, free_bytes)
    return _fill_in_turn(sizes, outside + 2 * max(sizes), free_bytes) if None in devices else devices


def _fill_in_turn(sizes: list[int], used: int, free_bytes: dict[torch.device, int]) -> list[torch.device | None]:
    waiting = list(free_bytes)
    devices = []
    for size in sizes:
        while waiting and used + size > free_bytes[waiting[0]]:
            waiting = waiting[1:]
            used = 0
        devices.append(waiting[0] if waiting else None)
        used += size
    return devices


def check_memory(needed: int, gpus: list[torch.device]) -> None:
    """Refuses a model that trains only by streaming from the disk. Generating would read it again for every token."""
    if needed > (free := free_memory() + sum(map(_free_bytes, gpus))):
        raise UserError(
            f"Generating needs the quantized model's {needed / GIB:,.1f} GiB in memory, and this machine has "
            f"{free / GIB:,.1f} GiB free in RAM and on its GPUs.",
            "Use a larger machine, or run `fsdpqlora merge --gguf` and serve the result with llama.cpp.",
        )


def dispatch_model(model: Model, hf_model: nn.Module, gpus: list[torch.device], kernels: Kernels, seed: int) -> None:
    """Loads `model`, which was assembled from `hf_model`, onto the devices. The first device takes the inputs."""
    main_device = gpus[0] if gpus else HOST
    blocks = model.blocks
    sizes = [_bytes(block.layer.parameters()) for block in blocks]
    devices: list[torch.device | None] = [HOST] * len(blocks)
    if gpus:
        free_bytes = {gpu: _free_bytes(gpu) - SPARE for gpu in gpus}
        devices = infer_device_map(sizes, _bytes(model.module.parameters()) - sum(sizes), free_bytes)
    streamed = [index for index, device in enumerate(devices) if device is None]
    if streamed:
        log.info(f"The GPUs have no room for {counted(len(streamed), 'layer')}, which are streamed from the host")
    copying = _way_to_copy([gpu for gpu in gpus if gpu in (main_device, *devices)])
    host = HostMemory(main_device)
    host.reserve(weight.nbytes for index in streamed for weight in blocks[index].layer.parameters())
    for block, device in zip(blocks, devices, strict=True):
        if device is None:
            allocate(block.layer, lambda weight: host.empty(weight.shape, weight.dtype))
        _put(block, device or main_device)
        if device not in (None, main_device):
            block.forward = partial(_run_on, device, main_device, copying, block.forward)  # type: ignore[method-assign, arg-type]
    _put(model.module, main_device, besides=[module for block in blocks for module in block.modules()])
    # A vision tower is never run, but transformers asks the model's first weight for its device.
    allocate(hf_model, lambda weight: weight.new_empty((), device=main_device).expand(weight.shape))
    with copying():  # every weight is quantized on the first GPU, and then copied to its own
        load_weights(model.load_targets, main_device, shards=1, workers=2, read_ahead=1)
        offloaded = {index: slots_of(blocks[index].layer) for index in streamed}
        initialize_added_weights(model, WeightOffloader(blocks, offloaded, main_device) if streamed else None, seed)
        model.load_init_adapter()
    model.use_kernels(kernels)


def _way_to_copy(gpus: list[torch.device]) -> CopyContext:
    if peer_copies_work(gpus):
        return nullcontext
    log.warning(
        "A direct copy between these GPUs arrives corrupted, so copies go through the host, which is slower. "
        "Turning off the IOMMU or ACS in the BIOS often fixes this."
    )
    return CopiesThroughHost


def _free_bytes(gpu: torch.device) -> int:
    module = torch.get_device_module(gpu)
    module.empty_cache()  # frees what the kernel check has left in the allocator
    return module.mem_get_info(gpu)[0]


def _bytes(weights: Iterable[Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


def _put(root: nn.Module, device: torch.device, besides: Iterable[nn.Module] = ()) -> None:
    allocate(root, lambda weight: torch.empty_like(weight, device=device))
    for module in set(root.modules()) - set(besides):
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))


def _run_on(
    device: torch.device, main_device: torch.device, copying: CopyContext, forward: Any, *args: Any, **kwargs: Any
) -> Any:
    # Triton launches on the current device.
    with copying(), torch.get_device_module(device).device(device):
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return tree_map_only(Tensor, lambda tensor: tensor.to(main_device), forward(*args, **kwargs))
