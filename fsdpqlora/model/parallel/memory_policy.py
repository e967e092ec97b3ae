"""Says how many layers are recomputed or offloaded, and which."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryPolicy:
    recomputed: int = 0
    offloaded: int = 0
    activations_offloaded: int = 0
    max_tokens: int = 0  # of a micro-batch, for which the host keeps room
    slice_tokens: int = 0  # that a layer works through at a time. 0: all
    embedding_on_host: bool = False

    def recomputed_layers(self) -> range:
        """Returns the first ones, as the last layer's activations are needed at once."""
        return range(self.recomputed)

    def offloaded_layers(self, movable: Sequence[int]) -> list[int]:
        return evenly_spaced(self.offloaded, movable)

    def activation_layers(self, layers: int) -> list[int]:
        """Leaves out the last two if it can, as the backward pass needs theirs at once."""
        return evenly_spaced(self.activations_offloaded, range(max(self.activations_offloaded, layers - 2)))


def evenly_spaced(count: int, among: Sequence[int]) -> list[int]:
    """Picks layers at even distances, so that their copies do not queue up."""
    return [among[number * len(among) // count] for number in range(count)]
