"""The pass that hands the model to FSDP, and gives each rank's shards their memory."""

from itertools import pairwise

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from ..config import Config, recipe_of
from ..devices import Precision
from ..world import World
from .blocks import Block

HOST = torch.device("cpu")


def shard(root: nn.Module, blocks: list[Block], config: Config, precision: Precision, world: World) -> None:
    device, reshard = world.device, not config.sharding_strategy.endswith("shard_grad_op")

    def group(module: nn.Module, trains: bool, reshard: bool, ignored: set[nn.Parameter] | None = None) -> torch.device:
        """Makes a group of weights that are not adapters, and says where its shards live."""
        offload = config.use_cpu_offload is True and (not trains or recipe_of(config).method == "full")
        # Never on a frozen group: it would cast the packed codes as if they were numbers.
        casts = MixedPrecisionPolicy(precision.frozen, reduce_dtype=torch.float32, cast_forward_inputs=False)
        fully_shard(
            module,
            mesh=world.mesh,
            reshard_after_forward=reshard,
            mp_policy=casts if trains else MixedPrecisionPolicy(),
            offload_policy=CPUOffloadPolicy(pin_memory=device != HOST) if offload else OffloadPolicy(),
            ignored_params=ignored,
        )
        return HOST if offload else device

    buffers = _detach_buffers(root)
    for block in blocks:
        home = group(block.layer, any(weight.requires_grad for weight in block.layer.parameters()), reshard)
        fully_shard(block, mesh=world.mesh, reshard_after_forward=reshard)
        block.layer.to_empty(device=home)
        block.adapters.to_empty(device=device)
    # A gathered head would briefly exist twice, so what is frozen outside the layers stays whole on each device.
    frozen = {weight for weight in root.parameters() if weight.is_meta and not weight.requires_grad}
    home = group(root, trains=True, reshard=False, ignored=frozen)
    _allocate_the_rest(root, trainable_on=home, frozen_on=device)
    for module, name, buffer in buffers:
        setattr(module, name, buffer.to(device))
    # By itself FSDP would prefetch only the small adapter group, and every large gather would wait.
    for earlier, later in pairwise(blocks):
        later.layer.set_modules_to_backward_prefetch([earlier, earlier.layer])


def _allocate_the_rest(root: nn.Module, trainable_on: torch.device, frozen_on: torch.device) -> None:
    """Like `to_empty`, but only for what has no memory yet, and tied weights stay tied."""
    real = {
        old: nn.Parameter(
            torch.empty_like(old, device=trainable_on if old.requires_grad else frozen_on), old.requires_grad
        )
        for old in root.parameters()
        if old.is_meta
    }
    for module in root.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old in real:
                setattr(module, name, real[old])


def _detach_buffers(root: nn.Module) -> list[tuple[nn.Module, str, torch.Tensor]]:
    """`to_empty` would wipe them, and would move those of an offloaded layer to the host."""
    buffers = [(module, *named) for module in root.modules() for named in module.named_buffers("", False, False)]
    for module, name, _ in buffers:
        setattr(module, name, None)
    return buffers
