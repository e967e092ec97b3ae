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
        """Returns the state's own memory, sharded as the weights are."""
        tensors = {}
        for name, shard in self.shards.items():
            for key, value in self.optimizer.state.get(shard, {}).items():
                if value is not None:
                    tensors[f"{name}/{key}"] = value if key == "step" else sharded_like(self.weights[name], value)
        return tensors

    def allocate(self, keys: Iterable[str]) -> None:
        """Allocates what the optimizer would make on its first step, without taking one."""
        for name, key in (each.rsplit("/", 1) for each in keys):
            shard = self.shards[name]
            count_on = shard.device if self.optimizer.defaults.get("fused") else "cpu"
            self.optimizer.state[shard][key] = (
                torch.zeros((), device=count_on) if key == "step" else torch.zeros_like(shard)
            )
