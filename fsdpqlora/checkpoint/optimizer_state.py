"""Names the optimizer's state, so that a checkpoint can hold it."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdpqlora.distributed.dtensor import sharded_like


@dataclass(frozen=True)
class OptimizerState:
    """Keys the state by the weights' names, so it does not depend on the ranks or on the weights' grouping."""

    optimizer: torch.optim.Optimizer
    weights: dict[str, Tensor]
    shards: dict[str, Tensor]  # this rank's part of each weight, which is what the optimizer knows

    def tensors(self) -> dict[str, Tensor]:
        """Returns views of the optimizer's state tensors, sharded like the weights."""
        tensors = {}
        for name, shard in self.shards.items():
            for key, value in self.optimizer.state.get(shard, {}).items():
                if value is not None:
                    tensors[f"{name}/{key}"] = value if key == "step" else sharded_like(self.weights[name], value)
        return tensors

    def allocate(self, keys: Iterable[str]) -> None:
        """Allocates the state that the optimizer's first step would create."""
        for name, key in (each.rsplit("/", 1) for each in keys):
            shard = self.shards[name]
            step_device = shard.device if self.optimizer.defaults.get("fused") else "cpu"
            value = torch.zeros((), device=step_device) if key == "step" else torch.zeros_like(shard)
            self.optimizer.state[shard][key] = value
