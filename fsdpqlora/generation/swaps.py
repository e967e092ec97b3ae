"""Changes a model's modules for the time that it generates, and then puts everything back for training."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from fsdpqlora.model.parallel.placement import Slot


class Swaps(ExitStack):
    def attribute(self, owner: Any, name: str, value: Any) -> None:
        self._replace(vars(owner), name, value)

    def weight(self, slot: Slot, tensor: Tensor) -> None:
        self._replace(slot.module._parameters, slot.name, tensor)

    def _replace(self, entries: dict[str, Any], name: str, value: Any) -> None:
        if name in entries:
            self.callback(entries.__setitem__, name, entries[name])
        else:
            self.callback(entries.pop, name)
        entries[name] = value
