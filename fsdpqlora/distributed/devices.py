"""Chooses the device that a rank computes on."""

import glob
import os
import shutil
import subprocess
import warnings

import torch

from fsdpqlora.config.flags import MachineFlags
from fsdpqlora.distributed.cluster_env import cluster_variables
from fsdpqlora.errors import UserError, counted, first_line

VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def choose_device_type(requested: str) -> str:
    if requested == "cpu":
        return "cpu"
    with warnings.catch_warnings(record=True) as caught:  # torch explains a driver's refusal only in a warning
        warnings.simplefilter("always")
        for kind in ("cuda", "xpu"):
            if requested in ("auto", kind) and torch.get_device_module(kind).is_available():
                return kind
    if requested == "auto" and not _machine_has_gpu():
        return "cpu"
    found = (
        "This machine has a GPU that torch cannot use" if requested == "auto" else f"torch has no {requested} device"
    )
    cause = first_line(Warning(caught[0].message)) if caught else f"this is torch {torch.__version__}"
    raise UserError(
        f"{found} ({cause}).",
        "Install the build of torch that suits the GPU and its driver (for NVIDIA, nvidia-smi shows the newest CUDA "
        "that it runs). To train on the CPU, pass --device cpu.",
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
    return "No devices" not in listing.stdout + listing.stderr  # any other error means a broken driver


def count_ranks(config: MachineFlags) -> int:
    """Returns how many ranks to start on this machine."""
    kind = choose_device_type(config.device)
    if kind == "cpu":
        return max(1, config.world_size)
    gpus = torch.get_device_module(kind).device_count()
    if config.world_size > gpus:
        raise UserError(
            f"--world_size is {config.world_size}, but torch sees {counted(gpus, 'GPU')}.", "Lower it or leave it out."
        )
    return gpus if config.world_size == -1 else config.world_size


def claim_device(requested: str, local_rank: int) -> torch.device:
    kind = choose_device_type(requested)
    if kind == "cpu":
        return torch.device("cpu")
    module = torch.get_device_module(kind)
    if module.device_count() == 1 and cluster_variables() and any(map(os.environ.get, VISIBLE_DEVICES)):
        local_rank = 0  # under `srun --gpus-per-task=1`, each rank sees only its own GPU
    device = torch.device(kind, local_rank)
    if local_rank >= module.device_count():
        raise UserError(
            f"torch sees {counted(module.device_count(), 'GPU')}, too few for this many ranks.", "Start one per GPU."
        )
    try:
        module.set_device(device)
        torch.ones(1, device=device).add(1).item()  # a torch build that lacks this GPU's kernels fails only here
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} cannot compute on GPU {local_rank} ({first_line(error)}).",
            "Check with nvidia-smi that the GPU is free, and install a build of torch that supports it.",
        ) from None
    return device
