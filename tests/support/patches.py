"""Patches that watch a real function, or stand in for GPUs."""

from types import SimpleNamespace
from unittest.mock import patch

import torch


def spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def pretend_gpus(monkeypatch, has_bf16=True, **counts):
    def module(device):
        count = counts.get(torch.device(device).type, 0)
        return SimpleNamespace(
            is_available=lambda: count > 0, device_count=lambda: count, is_bf16_supported=lambda **_: has_bf16
        )

    monkeypatch.setattr(torch, "get_device_module", module)
