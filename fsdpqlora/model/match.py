"""Pairs each weight that the model needs with a tensor in its files, and refuses any that is left over."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ..errors import UserError, some
from .quantized import QuantizedLinear
from .weights import StoredTensor


@dataclass(frozen=True)
class Slot:
    """Where a stored tensor goes. FSDP replaces parameters, so this holds their module instead."""

    names: tuple[str, ...]  # several if weights are tied
    shape: tuple[int, ...]
    module: nn.Module
    attribute: str


def list_slots(model: Any) -> list[Slot]:
    """Under the names that transformers gives them, so call it before adapters and sharding wrap the modules."""
    slots: dict[int, Slot] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        module, shape = model.get_submodule(owner), tuple(tensor.shape)
        if isinstance(module, QuantizedLinear) and attribute != "bias":
            tensor, name, attribute = module, f"{owner}.weight", "weight"
            shape = (module.out_features, module.in_features)
        earlier = slots[id(tensor)].names if id(tensor) in slots else ()
        slots[id(tensor)] = Slot(tuple(dict.fromkeys((*earlier, name))), shape, module, attribute)
    return list(slots.values())


def match(slots: list[Slot], stored: dict[str, StoredTensor], source: str) -> list[tuple[Slot, StoredTensor]]:
    fix = "Check that config.json and the weights belong to the same model."
    found = {slot: next((stored[name] for name in slot.names if name in stored), None) for slot in slots}
    if missing := [slot.names[0] for slot, tensor in found.items() if tensor is None]:
        raise UserError(f"The weights of {source} lack {some(missing)}. {fix}")
    needed = {name for slot in slots for name in slot.names}
    # Older files, Llama 2's among them, hold the rotary frequencies that the model now computes.
    if unexpected := [name for name in stored if name not in needed and not name.endswith("rotary_emb.inv_freq")]:
        raise UserError(f"The weights of {source} hold {some(unexpected)}, for which the model has no place. {fix}")
    pairs = [(slot, tensor) for slot, tensor in found.items() if tensor is not None]
    for slot, tensor in pairs:
        if tensor.shape != slot.shape:
            raise UserError(f"{tensor.key} in {source} has the shape {tensor.shape}, not {slot.shape}. {fix}")
    return pairs
