"""Turns NCCL's peer-to-peer off where `doctor` has found it broken."""

import os
from pathlib import Path

import torch

from fsdpqlora.system.files import cache_folder

WITHOUT_PEER_TO_PEER = {"NCCL_P2P_DISABLE": "1"}


def workaround_file(device: torch.device) -> Path:
    """Returns the marker that exists if this GPU needs the workaround.

    It has the GPU's id, as the cache may be shared.
    """
    gpu_id = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else device.type
    return cache_folder() / f"no-peer-to-peer-{gpu_id}"


def apply_p2p_workaround(device: torch.device) -> None:
    """Applies the workaround, before NCCL starts. A variable that the user has set wins."""
    if os.path.exists(workaround_file(device)):
        for name, value in WITHOUT_PEER_TO_PEER.items():
            os.environ.setdefault(name, value)
