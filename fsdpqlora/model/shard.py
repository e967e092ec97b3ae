"""The pass that hands the model to FSDP, and gives each rank's shards their memory."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from .adapters import Lora
from .loss import NextTokenLoss
from .skeleton import find_layers


class Block(nn.Module):
    """Two nested FSDP groups: the frozen layer, which may live on the host, and its adapters, which never do."""

    def __init__(self, layer: nn.Module, adapters: list[Lora]) -> None:
        super().__init__()
        self.adapters = nn.ModuleList(adapters)
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)


def shard(
    root: NextTokenLoss, adapters: dict[str, Lora], mesh: DeviceMesh, device: torch.device, offload: bool
) -> None:
    prefix, layers = find_layers(root.model)
    policy = CPUOffloadPolicy(pin_memory=device.type != "cpu") if offload else OffloadPolicy()
    buffers = _detach_buffers(root)
    # A gathered head would briefly exist twice, so what is frozen outside the layers stays whole on each device.
    outside = _allocate(root, set(root.parameters()) - set(layers.parameters()), device)
    blocks: list[Any] = []
    for index, layer in enumerate(layers):
        own = [adapter for name, adapter in adapters.items() if name.startswith(f"{prefix}.{index}.")]
        blocks.append(block := Block(layer, own))
        layers[index] = block
        # No MixedPrecisionPolicy: it would cast the packed codes as if they were numbers.
        fully_shard(layer, mesh=mesh, offload_policy=policy, reshard_after_forward=True)
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
        layer.to_empty(device="cpu" if offload else device)
        block.adapters.to_empty(device=device)
    for module, name, buffer in buffers:
        setattr(module, name, buffer.to(device))
    fully_shard(root, mesh=mesh, ignored_params=outside)
    # By itself FSDP would prefetch only the small adapter group, and every large gather would wait.
    for earlier, later in pairwise(blocks):
        later.layer.set_modules_to_backward_prefetch([earlier, earlier.layer])


def _allocate(root: nn.Module, parameters: set[nn.Parameter], device: torch.device) -> set[nn.Parameter]:
    """Like `to_empty` for some parameters only, and tied weights stay tied."""
    real = {old: nn.Parameter(torch.empty_like(old, device=device), old.requires_grad) for old in parameters}
    for module in root.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            setattr(module, name, real.get(old, old))
    return set(real.values())


def _detach_buffers(root: nn.Module) -> list[tuple[nn.Module, str, torch.Tensor]]:
    """`to_empty` would wipe them, and would move those of an offloaded layer to the host."""
    buffers = [(module, *named) for module in root.modules() for named in module.named_buffers(recurse=False)]
    for module, name, _ in buffers:
        setattr(module, name, None)
    return buffers
