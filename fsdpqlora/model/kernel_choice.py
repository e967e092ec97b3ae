"""Settles which kernels a run uses, after trying them on the GPU at the model's own shapes."""

from typing import Any

import torch
from torch import nn

from ..console import log
from ..errors import UserError, first_line
from ..kernels.dispatch import TORCH_KERNELS, Kernels, triton_kernels, verify
from ..world import World
from .skeleton import modules_of_layers


def choose_kernels(requested: str, model: Any, dtype: torch.dtype, world: World) -> Kernels:
    on_gpu = world.device.type != "cpu"
    if requested == "torch" or (requested == "auto" and not on_gpu):
        return TORCH_KERNELS
    problem = None
    try:
        kernels = triton_kernels(world.device)
        if on_gpu:
            log.info("Compiling and checking the kernels")
            shapes = {tuple(linear.weight.shape) for linear in modules_of_layers(model, nn.Linear).values()}
            verify(kernels, sorted(shapes), dtype, world.device)
    except Exception as error:  # a missing C compiler, a driver's refusal, a wrong result: the remedy is the same
        problem = f"{type(error).__name__}: {first_line(error)}"
    if on_gpu:
        world.forget_memory_use()
    if (problem := next(filter(None, world.gather(problem)), None)) is None:
        return kernels
    message = f"The Triton kernels do not work here ({problem}). Triton needs a C compiler and Python's headers."
    if requested == "triton":
        raise UserError(f"{message} Give --kernels torch to do without them.")
    log.warning(f"{message} Going on with the slower PyTorch ones.")
    return TORCH_KERNELS
