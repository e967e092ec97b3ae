"""Says which FSDP groups a model gets and when they are gathered. `apply_fsdp` and the planner both read it."""

from typing import NamedTuple


class ShardingLayout(NamedTuple):
    strategy: str
    ranks: int
    shards: int  # of each weight

    @property
    def has_adapter_groups(self) -> bool:
        return self.ranks > 1

    def has_layer_group(self, trains: bool) -> bool:
        """An unsharded frozen layer stays out of FSDP, which would copy it for every use."""
        return self.shards > 1 or trains

    def reshards_after_forward(self, index: int, layers: int) -> bool:
        """The last layer always stays gathered, because the backward pass begins with it."""
        return not self.strategy.endswith("shard_grad_op") and index < layers - 1

    def fits_a_slab(self, rows: int) -> bool:
        """Returns whether an offloaded frozen weight is pinned in a slab. FSDP would copy a shard that it must pad."""
        return rows % self.shards == 0
