"""Says in which dtypes a run stores its weights and computes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from fsdpqlora.errors import UserError


@dataclass(frozen=True)
class Precision:
    name: str
    compute: torch.dtype  # matmuls
    frozen: torch.dtype  # frozen weights that are not quantized. Trainable ones and buffers are always fp32
    autocast: bool

    def casting(self, device: torch.device) -> AbstractContextManager[object]:
        # The cache would keep a 16-bit copy of every trainable layer, unsharded, until the forward pass ends.
        return torch.autocast(device.type, self.compute, cache_enabled=False) if self.autocast else nullcontext()


PRECISIONS = (
    Precision("fp32", torch.float32, torch.float32, autocast=False),
    Precision("bf16", torch.bfloat16, torch.bfloat16, autocast=False),
    Precision("fp16_autocast", torch.float16, torch.float32, autocast=True),
    Precision("bf16_autocast", torch.bfloat16, torch.float32, autocast=True),
    Precision("bf16_buffers_autocast", torch.bfloat16, torch.bfloat16, autocast=True),
)


def precision_named(name: str) -> Precision:
    return next(precision for precision in PRECISIONS if precision.name == name)


def choose_precision(name: str, device: torch.device, gather: Callable[[bool], list[bool]] | None = None) -> Precision:
    """Resolves `--precision`. `gather` collects every rank's bf16 support, because all ranks need the same dtype."""
    has_bf16 = device.type == "cpu" or torch.get_device_module(device).is_bf16_supported(including_emulation=False)
    has_bf16 = all(gather(has_bf16)) if gather else has_bf16
    if name == "auto" and device.type == "cpu":
        name = "fp32"
    return gpu_precision(name, has_bf16)


def gpu_precision(name: str, has_bf16: bool) -> Precision:
    if name == "auto":
        name = "bf16" if has_bf16 else "fp16_autocast"
    precision = precision_named(name)
    if precision.compute == torch.bfloat16 and not has_bf16:
        raise UserError(f"This GPU has no bf16, which --precision {name} needs.", "Use --precision fp16_autocast.")
    return precision
