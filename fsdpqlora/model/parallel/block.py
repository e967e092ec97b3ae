"""Puts each decoder layer in a block beside its adapters."""

from typing import Any

from torch import nn

from fsdpqlora.model.adapters.linear import AdaptedLinear
from fsdpqlora.model.experts.layer import Experts
from fsdpqlora.model.hf.modules import find_layers


class Block(nn.Module):
    """Holds two nested FSDP groups: the layer, which may live on the host, and its adapters, which never do."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.adapters = nn.ModuleList(module.adapter for module in layer.modules() if isinstance(module, AdaptedLinear))
        self.adapters.extend(
            each for module in layer.modules() if isinstance(module, Experts) for each in module.adapters.values()
        )
        self.layer: Any = layer
        self.trains = any(weight.requires_grad for weight in layer.parameters())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Forwards attributes to the layer, because some decoders ask their layers what kind they are."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "layer" not in self._modules:
                raise
            return getattr(self.layer, name)


def movable_layers(trains: list[bool]) -> list[int]:
    """Returns the layers that may be offloaded: the frozen layers or, if all train, all with their optimizer state."""
    return [index for index, layer_trains in enumerate(trains) if all(trains) or not layer_trains]


def make_blocks(model: Any) -> list[Block]:
    layers = find_layers(model)[1]
    blocks = [Block(layer) for layer in layers]
    for index, block in enumerate(blocks):
        layers[index] = block
    return blocks
