"""Defines the ranks that together hold one copy of the model. They all compute the same tokens."""

import math
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor, nn

from fsdpqlora.model.experts.exchange import TokenExchange


@dataclass(frozen=True)
class Peers(TokenExchange):
    def part_of(self, count: int, rank: int | None = None) -> range:
        """Returns a rank's part of `count` things, split as FSDP splits rows."""
        each = math.ceil(count / self.size)
        first = each * (self.rank if rank is None else rank)
        return range(count)[first : first + each]

    def gather_columns(self, own: Tensor, width: int) -> Tensor:
        """Pads each rank's [tokens, at most width], and returns them all as [size, tokens, width]."""
        if own.shape[1] < width:
            own = nn.functional.pad(own, (0, width - own.shape[1]))
        return self.all_gather(own, len(own)).view(self.size, len(own), width)

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self.group)


ALONE = Peers(None, 0, 1)
