"""This rank's part of a parameter, whether FSDP has sharded it by rows or left it whole."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(parameter: Tensor) -> Tensor:
    parameter = parameter.detach()
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


def own_rows(parameter: Tensor) -> slice:
    rows = len(parameter)
    if not isinstance(parameter, DTensor):
        return slice(0, rows)
    mesh = parameter.device_mesh
    each = -(-rows // mesh.size(-1))
    first = min(rows, each * mesh.get_local_rank(mesh.ndim - 1))
    return slice(first, min(rows, first + each))


def fill_from_whole(parameter: Tensor, whole: Tensor) -> None:
    local(parameter).copy_(whole[own_rows(parameter)])


def gather_rows(own: Tensor, like: Tensor) -> Tensor:
    """Joins one value a row from every rank, for rows that are spread as those of `like` are."""
    if not isinstance(like, DTensor):
        return own
    size = torch.Size([len(like)])
    return DTensor.from_local(own, like.device_mesh, like.placements, shape=size, stride=(1,)).full_tensor()


def whole(parameter: Tensor) -> Tensor:
    """Every rank must call this."""
    parameter = parameter.detach()
    if not isinstance(parameter, DTensor):
        return parameter
    # A caller's process group may have no backend for the host, where offloaded shards are.
    return parameter.to(parameter.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
