"""What `doctor` found that this machine's GPUs need in order to talk, kept for `train` to apply."""

import os
from pathlib import Path

import torch

from .atomic import cache_folder

WITHOUT_PEER_TO_PEER = {"NCCL_P2P_DISABLE": "1"}


def remedy_file(device: torch.device) -> Path:
    """It exists if this card needs the remedy. The cache may outlive the machine, hence the card's own id."""
    card = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else device.type
    return cache_folder() / f"no-peer-to-peer-{card}"


def apply_remedy(device: torch.device) -> None:
    """Before NCCL starts. A variable that the user has set wins."""
    if os.path.exists(remedy_file(device)):
        for name, value in WITHOUT_PEER_TO_PEER.items():
            os.environ.setdefault(name, value)
