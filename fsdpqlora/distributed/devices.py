"""Which device a run computes on, and in which number formats."""

import glob
import os
import shutil
import subprocess
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from .config import Config
from .errors import UserError, first_line
from .launchers import find_place

VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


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
    """`gather` brings every rank's answer, since ranks on different cards must still send each other the same dtype."""
    has_bf16 = device.type == "cpu" or torch.get_device_module(device).is_bf16_supported(including_emulation=False)
    has_bf16 = all(gather(has_bf16)) if gather else has_bf16
    if name == "auto":
        name = "fp32" if device.type == "cpu" else "bf16" if has_bf16 else "fp16_autocast"
    precision = precision_named(name)
    if precision.compute == torch.bfloat16 and not has_bf16:
        raise UserError(f"This GPU has no bf16, which --precision {name} needs. Use --precision fp16_autocast.")
    return precision


def choose_device_type(requested: str) -> str:
    if requested == "cpu":
        return "cpu"
    with warnings.catch_warnings(record=True) as complaints:  # torch explains a driver's refusal only in a warning
        warnings.simplefilter("always")
        for kind in ("cuda", "xpu"):
            if requested in ("auto", kind) and torch.get_device_module(kind).is_available():
                return kind
    if requested == "auto" and not _machine_has_gpu():
        return "cpu"
    found = (
        "This machine has a GPU that torch cannot use" if requested == "auto" else f"torch has no {requested} device"
    )
    cause = first_line(Warning(complaints[0].message)) if complaints else f"this is torch {torch.__version__}"
    raise UserError(
        f"{found} ({cause}). Install the build of torch that suits the GPU and its driver (for NVIDIA, "
        "nvidia-smi shows the newest CUDA that it runs). To train on the CPU, give --device cpu."
    )


def _machine_has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False  # hiding every GPU is a way to ask for the CPU
    if glob.glob("/dev/nvidia[0-9]*") or os.path.exists("/dev/kfd"):
        return True
    if not shutil.which("nvidia-smi"):
        return False
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10)
    except subprocess.TimeoutExpired:
        return True
    return "No devices" not in listing.stdout + listing.stderr  # any other complaint is from a broken driver


def count_ranks(config: Config) -> int:
    """How many ranks to start on this machine."""
    kind = choose_device_type(config.device)
    if kind == "cpu":
        return max(1, config.world_size)
    gpus = torch.get_device_module(kind).device_count()
    if config.world_size > gpus:
        raise UserError(f"--world_size is {config.world_size}, but torch sees {gpus} GPU(s). Lower it or leave it out.")
    return gpus if config.world_size == -1 else config.world_size


def claim_device(requested: str, local_rank: int) -> torch.device:
    kind = choose_device_type(requested)
    if kind == "cpu":
        return torch.device("cpu")
    module = torch.get_device_module(kind)
    if module.device_count() == 1 and find_place() and any(map(os.environ.get, VISIBLE_DEVICES)):
        local_rank = 0  # as under `srun --gpus-per-task=1`, where each rank sees only its own
    device = torch.device(kind, local_rank)
    if local_rank >= module.device_count():
        raise UserError(f"torch sees {module.device_count()} GPU(s), too few for this many ranks. Start one a GPU.")
    try:
        module.set_device(device)
        torch.ones(1, device=device).add(1).item()  # a build without code for this card fails only when it computes
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} cannot compute on GPU {local_rank} ({first_line(error)}). Check with "
            "nvidia-smi that the GPU is free, and install a build of torch that supports it."
        ) from None
    return device
