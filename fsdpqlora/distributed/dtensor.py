"""Accesses this rank's part of a parameter, whether FSDP has sharded it by rows or left it whole."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local_tensor(parameter: Tensor) -> Tensor:
    if isinstance(parameter, DTensor):
        with torch.no_grad():  # without autograd, `to_local` is a plain lookup; DTensor operators are slow
            parameter = parameter.to_local()
    return parameter.detach()


@torch.no_grad()
def sharded_like(parameter: Tensor, local: Tensor) -> Tensor:
    """Returns a tensor that is sharded as `parameter` is, and whose part on this rank is `local` itself."""
    if not isinstance(parameter, DTensor):
        return local
    # `DTensor.from_local` would move a tensor on the host to the device.
    sharded: Any = torch.empty_like(parameter, device=local.device)
    sharded.to_local().set_(local)
    return sharded


def local_rows(parameter: Tensor) -> slice:
    rows = len(parameter)
    if not isinstance(parameter, DTensor):
        return slice(0, rows)
    mesh = parameter.device_mesh
    each = math.ceil(rows / mesh.size(-1))
    first = min(rows, each * mesh.get_local_rank(mesh.ndim - 1))
    return slice(first, min(rows, first + each))


def copy_local_shard(parameter: Tensor, whole: Tensor) -> None:
    local_tensor(parameter).copy_(whole[local_rows(parameter)])


def gather_rows(own: Tensor, like: Tensor) -> Tensor:
    """All-gathers a vector that has one value per row of `like`, and is sharded in the same way."""
    if not isinstance(like, DTensor):
        return own
    size = torch.Size([len(like)])
    return DTensor.from_local(own, like.device_mesh, like.placements, shape=size, stride=(1,)).full_tensor()


def full_tensor(parameter: Tensor) -> Tensor:
    """All-gathers a parameter. Every rank must call this."""
    parameter = parameter.detach()
    if not isinstance(parameter, DTensor):
        return parameter
    # A caller's process group may have no backend for the host, where offloaded shards are.
    return parameter.to(parameter.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
