"""Moves tokens between the ranks that each hold a part of an MoE's experts."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

# torch 2.14 renames these two collectives, and warns of the names that torch 2.11 has.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class TokenExchange:
    group: Any  # the ranks that together hold one copy of the experts
    rank: int
    size: int
    # A pass without real values cannot count its rows. It takes this multiple of an even share instead.
    assumed_load: float | None = None

    def all_gather(self, own: Tensor, tokens: int, fill: float = 0) -> Tensor:
        """Pads each rank's [at most tokens, width], and returns them all as [size * tokens, width]."""
        if len(own) < tokens:
            own = nn.functional.pad(own, (0, 0, 0, tokens - len(own)), value=fill)
        gathered = own.new_empty(self.size * tokens, own.shape[1])
        self.all_gather_into(gathered, own.contiguous())
        return gathered

    def reduce_scatter(self, gathered: Tensor) -> Tensor:
        """Sums [size * tokens, width] over the ranks, and returns this rank's [tokens, width]."""
        own = gathered.new_empty(len(gathered) // self.size, gathered.shape[1])
        self.reduce_scatter_into(own, gathered)
        return own

    def all_gather_into(self, gathered: Tensor, own: Tensor) -> None:
        _all_gather(gathered, own, group=self.group)

    def reduce_scatter_into(self, own: Tensor, gathered: Tensor) -> None:
        _reduce_scatter(own, gathered, group=self.group)
