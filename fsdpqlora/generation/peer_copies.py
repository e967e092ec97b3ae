"""Detects broken peer-to-peer copies between GPUs, and sends such copies through the host.

If peer-to-peer is broken, for example by an IOMMU setting, `Tensor.to` returns zeros and raises nothing.
"""

from itertools import permutations
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
TESTED_VALUES = 2**20


def peer_copies_work(gpus: list[torch.device]) -> bool:
    """Returns whether a test copy arrives intact in each direction between every pair of GPUs."""
    for number, (source, target) in enumerate(permutations(gpus, 2)):
        # Each copy has distinct values, so that stale data in reused memory cannot pass the test.
        sent = torch.arange(TESTED_VALUES) + 1 + number * TESTED_VALUES
        if not torch.equal(sent.to(source).to(target).cpu(), sent):
            return False
    return True


class CopiesThroughHost(TorchDispatchMode):
    """Reroutes every copy between two GPUs, including copies made by the loader and by a model's own code.

    It needs `no_grad` and not `inference_mode`, under which `Tensor.to` arrives as another operator.
    """

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is aten._to_copy.default and _are_two_gpus(args[0].device, kwargs.get("device")):
            args = (args[0].cpu(),)
        elif operator is aten.copy_.default and _are_two_gpus(args[1].device, args[0].device):
            args = (args[0], args[1].cpu(), *args[2:])
        return operator(*args, **kwargs)


def _are_two_gpus(source: torch.device, target: torch.device | None) -> bool:
    return target is not None and source != target and source.type == target.type != "cpu"
