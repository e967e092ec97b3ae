"""Tells whether two functions are the same program. transformers' families are generated as copies of each other."""

import dis
import inspect
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn


@cache
def _same_function(one: FunctionType, other: FunctionType) -> bool:
    def instructions(function: FunctionType) -> list[tuple[str, Any]]:
        return [(each.opname, each.argval) for each in dis.get_instructions(function)]

    def parameters(function: FunctionType) -> list[tuple[Any, ...]]:
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    def outer_values(function: FunctionType) -> dict[str, Any]:
        found = inspect.getclosurevars(function)
        return {**found.globals, **found.nonlocals}

    if instructions(one) != instructions(other) or parameters(one) != parameters(other):
        return False
    ours, theirs = outer_values(one), outer_values(other)
    return ours.keys() == theirs.keys() and all(same_code(ours[name], theirs[name]) for name in ours)


def same_code(one: Any, other: Any) -> bool:
    """Instruction by instruction, and likewise for the functions that they name. A module stands for its `forward`."""
    one, other = (type(each).forward if isinstance(each, nn.Module) else each for each in (one, other))
    if one is other:
        return True
    return isinstance(one, FunctionType) and isinstance(other, FunctionType) and _same_function(one, other)
