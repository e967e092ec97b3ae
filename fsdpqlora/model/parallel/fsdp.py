"""The pass that hands the model to FSDP, and gives each rank's shards their memory."""

from collections.abc import Callable, Collection
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from ..config import Config, recipe_of
from ..devices import Precision
from ..world import World
from .blocks import Block
from .transfer import HOST, HostMemory


def shard(
    root: nn.Module,
    blocks: list[Block],
    offloaded: Collection[int],
    host: HostMemory,
    config: Config,
    precision: Precision,
    world: World,
) -> None:
    """A group is made only where it has work to do: FSDP would copy even a lone rank's weights for every use."""
    device, shards, reshard = world.device, world.mesh.size(-1), not config.sharding_strategy.endswith("shard_grad_op")

    def group(module: nn.Module, weights: list[nn.Parameter], offload: bool, reshard: bool, casts: bool) -> None:
        if offload:  # pinning the shards tells whether FSDP can, and leaves it the blocks in torch's cache
            _ = [host.empty([-(-len(each) // shards), *each.shape[1:]], each.dtype) for each in weights]
            del _
        # Never on a frozen group: it would cast the packed codes as if they were numbers.
        policy = MixedPrecisionPolicy(precision.frozen, reduce_dtype=torch.float32, cast_forward_inputs=False)
        fully_shard(
            module,
            mesh=world.mesh,
            reshard_after_forward=reshard,
            mp_policy=policy if casts else MixedPrecisionPolicy(),
            offload_policy=CPUOffloadPolicy(pin_memory=host.pins) if offload else OffloadPolicy(),
            ignored_params=set(module.parameters()) - set(weights),
        )

    buffers = _detach_buffers(root)
    for index, block in enumerate(blocks):
        offload, weights = index in offloaded, list(block.layer.parameters())
        if shards > 1 or block.trains:
            group(block.layer, weights, offload, reshard, casts=block.trains)
            block.layer.to_empty(device=HOST if offload else device)
        elif offload:
            allocate(block.layer, lambda weight: host.empty(weight.shape, weight.dtype))
        if world.size > 1:
            group(block, list(block.adapters.parameters()), False, reshard, casts=False)
            block.adapters.to_empty(device=device)
        else:
            allocate(block.adapters, lambda weight: torch.empty_like(weight, device=device))
    # A gathered head would briefly exist twice, so what is frozen outside the layers stays whole on each device.
    trainable = [weight for weight in root.parameters() if weight.is_meta and weight.requires_grad]
    offload = recipe_of(config).trains_all and len(offloaded) == len(blocks)
    if trainable or any(isinstance(module, FSDPModule) for module in root.modules()):
        group(root, trainable, offload, reshard=False, casts=True)
    allocate(root, lambda weight: torch.empty_like(weight, device=HOST if offload and weight.requires_grad else device))
    for module, name, buffer in buffers:
        setattr(module, name, buffer.to(device))
    if shards > 1:
        # By itself FSDP would prefetch only the small adapter group, and that only in the backward pass.
        for earlier, later in pairwise(blocks):
            earlier.layer.set_modules_to_forward_prefetch([later, later.layer])
            later.layer.set_modules_to_backward_prefetch([earlier, earlier.layer])


def allocate(root: nn.Module, empty_like: Callable[[nn.Parameter], Tensor]) -> None:
    """Like `to_empty`, but only for what has no memory yet, and tied weights stay tied."""
    real = {old: nn.Parameter(empty_like(old), old.requires_grad) for old in root.parameters() if old.is_meta}
    for module in root.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old in real:
                setattr(module, name, real[old])


def _detach_buffers(root: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """`to_empty` would wipe them, and would move those of an offloaded layer to the host."""
    buffers = [(module, *named) for module in root.modules() for named in module.named_buffers("", False, False)]
    for module, name, _ in buffers:
        setattr(module, name, None)
    return buffers
