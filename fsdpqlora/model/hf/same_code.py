"""Compares the code of transformers' models, which are often copies of each other, and swaps what it calls."""

import dis
import inspect
from functools import cache
from types import CellType, FunctionType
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
    ours = outer_values(one)
    theirs = outer_values(other)
    return ours.keys() == theirs.keys() and all(same_code(ours[name], theirs[name]) for name in ours)


def same_code(one: Any, other: Any) -> bool:
    """Compares two functions' bytecode, and that of the functions they name. A module stands for its `forward`."""
    one, other = (type(each).forward if isinstance(each, nn.Module) else each for each in (one, other))
    if one is other:
        return True
    return isinstance(one, FunctionType) and isinstance(other, FunctionType) and _same_function(one, other)


def global_of(forward: Any, name: str) -> nn.Module | FunctionType | None:
    inner = inspect.unwrap(forward)
    return inner.__globals__.get(name) if isinstance(inner, FunctionType) and name in inner.__code__.co_names else None


def with_globals(function: Any, values: dict[str, Any]) -> FunctionType:
    """Returns a copy of a function and its decorators with some globals replaced. Other models keep the original."""
    namespace = function.__globals__
    cells = function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        changed = CellType(with_globals(inner, values))
        cells = cells and tuple(changed if cell.cell_contents is inner else cell for cell in cells)
    else:
        namespace = namespace | values
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
