"""Says how many layers are recomputed, offloaded or streamed from the disk, and which."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryPolicy:
    recomputed: int = 0  # the first layers, because the backward pass needs the last layer's activations immediately
    offloaded: int = 0  # to RAM
    activations_offloaded: int = 0
    max_tokens: int = 0  # the largest micro-batch, which sizes the host's activation buffers
    slice_tokens: int = 0  # how many tokens a layer processes at a time. 0 turns slicing off
    embedding_on_host: bool = False
    experts_in_place: bool = False
    on_disk: int = 0  # beside the offloaded layers
    prefetches: bool = True  # without room for two layers, a layer from the disk is fetched only when it is needed

    def disk_layers(self, streamable: Sequence[int]) -> list[int]:
        return evenly_spaced(self.on_disk, streamable)

    def offloaded_layers(self, movable: Sequence[int], on_disk: Sequence[int]) -> list[int]:
        return evenly_spaced(self.offloaded, [index for index in movable if index not in on_disk])

    def layers_away(self, movable: Sequence[int], streamable: Sequence[int]) -> dict[int, bool]:
        """Returns the layers that leave the device, and for each whether it is on the disk."""
        on_disk = self.disk_layers(streamable)
        return dict.fromkeys(self.offloaded_layers(movable, on_disk), False) | dict.fromkeys(on_disk, True)

    def activation_layers(self, layers: int) -> list[int]:
        """Returns the layers to offload activations from. It avoids the last two, which are needed again first."""
        return evenly_spaced(self.activations_offloaded, range(max(self.activations_offloaded, layers - 2)))


def evenly_spaced(count: int, among: Sequence[int]) -> list[int]:
    """Picks layers at even distances, so that their copies do not queue up."""
    return [among[number * len(among) // count] for number in range(count)]
