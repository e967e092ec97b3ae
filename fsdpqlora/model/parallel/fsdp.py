"""Hands the model to FSDP, and gives each rank's shards their memory."""

import math
from collections.abc import Callable, Collection
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from fsdpqlora.distributed.dtensor import local_tensor, sharded_like
from fsdpqlora.distributed.world import World
from fsdpqlora.model.parallel.block import Block
from fsdpqlora.model.parallel.host_memory import HOST, HostMemory
from fsdpqlora.model.parallel.layout import ShardingLayout
from fsdpqlora.model.precision import Precision


def apply_fsdp(
    root: nn.Module,
    blocks: list[Block],
    offloaded: Collection[int],
    host: HostMemory,
    trains_all: bool,
    precision: Precision,
    world: World,
) -> None:
    """Makes the groups that `ShardingLayout` describes, and allocates their shards."""
    device = world.device
    shards = world.mesh.size(-1)
    layout = ShardingLayout(world.strategy, world.size, shards)

    def in_a_slab(weight: Tensor) -> bool:
        return not weight.requires_grad and layout.fits_a_slab(len(weight))

    def group(module: nn.Module, weights: list[nn.Parameter], offload: bool, reshard: bool, casts: bool) -> None:
        if offload:  # a trial shows whether pinning works, and leaves the pinned blocks in torch's cache for FSDP
            left_to_fsdp = [each for each in weights if not in_a_slab(each)]
            pinned = [host.empty([math.ceil(len(each) / shards), *each.shape[1:]], each.dtype) for each in left_to_fsdp]
            del pinned
        # A frozen group must not get this policy, which would cast the packed codes as if they were numbers.
        policy = MixedPrecisionPolicy(precision.frozen, reduce_dtype=torch.float32, cast_forward_inputs=False)
        fully_shard(
            module,
            mesh=world.mesh,
            reshard_after_forward=reshard,
            mp_policy=policy if casts else MixedPrecisionPolicy(),
            offload_policy=CPUOffloadPolicy(pin_memory=host.pins) if offload else OffloadPolicy(),
            ignored_params=set(module.parameters()) - set(weights),
        )

    def empty_on_host(weight: Tensor) -> Tensor:
        if not in_a_slab(weight):
            return torch.empty_like(weight, device=HOST)
        return sharded_like(weight, host.empty(local_tensor(weight).shape, weight.dtype))

    buffers = _detach_buffers(root)
    offloaded_weights = [weight for index in offloaded for weight in blocks[index].layer.parameters()]
    host.reserve(weight.nbytes // shards for weight in offloaded_weights if in_a_slab(weight))
    for index, block in enumerate(blocks):
        offload = index in offloaded
        weights = list(block.layer.parameters())
        reshards = layout.reshards_after_forward(index, len(blocks))
        if layout.has_layer_group(block.trains):
            group(block.layer, weights, offload, reshards, casts=block.trains)
            if offload:
                block.layer._apply(empty_on_host)  # as `to_empty` does, after which FSDP finds its new shards
            else:
                block.layer.to_empty(device=device)
        elif offload:
            allocate(block.layer, lambda weight: host.empty(weight.shape, weight.dtype))
        if layout.has_adapter_groups:
            group(block, list(block.adapters.parameters()), False, reshards, casts=False)
            block.adapters.to_empty(device=device)
        else:
            allocate(block.adapters, lambda weight: torch.empty_like(weight, device=device))
    # A gathered head would briefly exist twice, so frozen weights outside the layers stay whole on each device.
    trainable = [weight for weight in root.parameters() if weight.is_meta and weight.requires_grad]
    offload = trains_all and len(offloaded) == len(blocks)
    if trainable or any(isinstance(module, FSDPModule) for module in root.modules()):
        group(root, trainable, offload, reshard=False, casts=True)
    allocate(root, lambda weight: torch.empty_like(weight, device=HOST if offload and weight.requires_grad else device))
    for module, name, buffer in buffers:
        setattr(module, name, buffer.to(device))
    if shards > 1:
        # By itself FSDP would prefetch only the small adapter group, and only in the backward pass.
        for earlier, later in pairwise(blocks):
            earlier.layer.set_modules_to_forward_prefetch([later, later.layer])
            later.layer.set_modules_to_backward_prefetch([earlier, earlier.layer])


def allocate(root: nn.Module, empty_like: Callable[[nn.Parameter], Tensor], recurse: bool = True) -> None:
    """Allocates the parameters that are still on the meta device. Unlike `to_empty`, it keeps tied weights tied."""
    real = {old: nn.Parameter(empty_like(old), old.requires_grad) for old in root.parameters(recurse) if old.is_meta}
    for module in root.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old in real:
                setattr(module, name, real[old])


def _detach_buffers(root: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Removes and returns the buffers. `to_empty` would wipe them, and move an offloaded layer's to the host."""
    buffers = [(module, *named) for module in root.modules() for named in module.named_buffers("", False, False)]
    for module, name, _ in buffers:
        setattr(module, name, None)
    return buffers


def reshard(root: nn.Module) -> None:
    """Frees the groups that stay gathered for a backward pass. If no backward pass follows, they go stale."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
