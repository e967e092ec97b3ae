"""Turns NCCL's peer-to-peer off where `doctor` has found it broken."""

import os
from pathlib import Path

import torch

from fsdpqlora.system.files import cache_folder

WITHOUT_PEER_TO_PEER = {"NCCL_P2P_DISABLE": "1"}


def workaround_file(device: torch.device) -> Path:
    """Returns the marker file for a GPU that needs the workaround. It is per GPU because the cache may be shared."""
    gpu_id = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else device.type
    return cache_folder() / f"no-peer-to-peer-{gpu_id}"


def apply_p2p_workaround(device: torch.device) -> None:
    """Disables peer-to-peer if this GPU is marked, unless the user set the variable. Call it before NCCL starts."""
    if os.path.exists(workaround_file(device)):
        for name, value in WITHOUT_PEER_TO_PEER.items():
            os.environ.setdefault(name, value)
