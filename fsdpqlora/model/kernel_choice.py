"""The pass that settles which kernels a run uses, after trying them on the GPU at the model's own shapes."""

import re
from contextlib import suppress

import torch
from torch import nn

from ..console import log
from ..errors import UserError
from ..kernels.dispatch import TORCH_KERNELS, Kernels, triton_kernels, verify
from ..world import World
from .quantized import QuantizedLinear


def install_kernels(model: nn.Module, requested: str, dtype: torch.dtype, world: World) -> str:
    """Returns the name of the choice."""
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    if requested == "triton" and not layers:
        log.warning("--kernels triton does not apply: the kernels are for quantized layers, and this run has none.")
    kernels = _choose(requested if layers else "torch", layers, dtype, world)
    for layer in layers:
        layer.kernels = kernels
    return kernels.name


def _choose(requested: str, layers: list[QuantizedLinear], dtype: torch.dtype, world: World) -> Kernels:
    on_gpu = world.device.type != "cpu"
    if requested == "torch" or (requested == "auto" and not on_gpu):
        return TORCH_KERNELS
    problem = None
    try:
        kernels = triton_kernels(world.device)
        if on_gpu:
            log.info("Compiling and checking the kernels")
            verify(kernels, sorted({(layer.shape, layer.bits, layer.affine) for layer in layers}), dtype, world.device)
    except Exception as error:  # a missing C compiler, a driver's refusal, a wrong result: the remedy is the same
        lines = str(error).strip().splitlines() or [""]  # a compiler's message has its cause at the end
        problem = f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1]}"
        if re.search("C compiler|gcc|clang|Python.h", str(error)):
            problem += " Triton needs a C compiler and Python's headers: apt install gcc python3-dev"
    if on_gpu:
        with suppress(RuntimeError):  # a fault of the GPU's comes again here, and must not hide the message
            world.forget_memory_use()
    if (problem := next(filter(None, world.gather(problem)), None)) is None:
        return kernels
    message = f"The Triton kernels do not work here ({problem})."
    if requested == "triton":
        raise UserError(f"{message} Give --kernels torch to do without them.")
    log.warning(f"{message} Going on with the slower PyTorch ones.")
    return TORCH_KERNELS
