"""How many layers are recomputed or offloaded, and which."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    recomputed: int = 0
    offloaded: int = 0
    activations_offloaded: int = 0
    most_tokens: int = 0  # of a micro-batch, for which the host keeps room

    def recomputed_layers(self) -> range:
        """The first ones: the last layer's activations are needed at once."""
        return range(self.recomputed)

    def offloaded_layers(self, movable: Sequence[int]) -> list[int]:
        return spread(self.offloaded, movable)

    def activation_layers(self, layers: int) -> list[int]:
        return spread(self.activations_offloaded, range(layers))


def spread(count: int, among: Sequence[int]) -> list[int]:
    """Evenly, so that their copies do not queue up."""
    return [among[number * len(among) // count] for number in range(count)]
