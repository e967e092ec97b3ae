"""Converts a value from the command line, YAML or Python to the type that its flag declares."""

import codecs
import json
import math
import os
import sys
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from fastcore.script import bool_arg

from fsdpqlora.errors import UserError


@dataclass(frozen=True)
class Range:
    description: str
    low: float
    high: float = math.inf  # excluded


Count = Annotated[int, Range("a whole number from 1", 1)]
GroupSize = Annotated[int, Range("a whole number from 2", 2)]
Natural = Annotated[int, Range("a whole number from 0", 0, 2**63)]
Port = Annotated[int, Range("a port from 1 to 65535", 1, 65536)]
Finite = Annotated[float, Range("a number", -sys.float_info.max)]
NonNegative = Annotated[float, Range("a number from 0", 0)]
Positive = Annotated[float, Range("a number above 0", math.ulp(0))]
BelowHalf = Annotated[float, Range("a number from 0 to below 0.5", 0, 0.5)]
BelowOne = Annotated[float, Range("a number from 0 to below 1", 0, 1)]
Fraction = Annotated[float, Range("a number from 0 to 1", 0, math.nextafter(1, 2))]
Part = Annotated[float, Range("a number between 0 and 1", math.ulp(0), 1)]
Share = Annotated[float, Range("a number above 0, up to 1", math.ulp(0), math.nextafter(1, 2))]
Names = Annotated[str | list[str], "one or more names"]  # stored as one comma-separated string
TokenNames = Annotated[str | list[str], "one or more tokens"]  # stored like `Names`, or as a list if any has a space
Several = Annotated[str | list[str], "one or more values"]  # stored as a string for one value, otherwise as a list
Datasets = Annotated[Any, "one or more names"]  # stored like `Several`; Python callers may pass the examples instead
Weights = Annotated[list[float], "numbers above 0"]
Numbers = Annotated[list[float], "numbers"]
JsonObject = Annotated[Any, "a JSON object"]  # stored as JSON text
Encoding = Annotated[str, "the name of an encoding"]
REPEATABLE = (Several, Datasets, Weights, Numbers, TokenNames)


def listed(value: str | list[str] | None) -> list[str]:
    if value is None:
        return []
    return [value] if isinstance(value, str) else list(value)


def token_names(value: str | list[str] | None) -> list[str]:
    return value.split(",") if isinstance(value, str) else listed(value)


def is_in_memory(value: Any) -> bool:
    """Returns whether `value` is a list of examples or a `datasets.Dataset`."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], dict | list)
    return hasattr(value, "with_format") and isinstance(getattr(value, "num_rows", None), int)


def alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def describe(hint: Any) -> str:
    """Returns what the type accepts, in words."""
    if len(alternatives(hint)) > 1:
        return " or ".join(describe(option) for option in alternatives(hint) if option is not NoneType)
    if get_origin(hint) is Literal:
        return ", ".join(map(str, get_args(hint)))
    if get_origin(hint) is Annotated:
        return getattr(get_args(hint)[1], "description", get_args(hint)[1])
    return {bool: "true or false", str: "text"}[hint]


def convert_flag(name: str, value: Any, hint: Any) -> Any:
    """Returns `value` converted to the first of the type's alternatives that accepts it."""
    for option in alternatives(hint):
        try:
            return _convert_to(value, option)
        except (ValueError, TypeError, LookupError):
            continue
    shown = repr(value) if len(repr(value)) < 200 else f"that {type(value).__name__}"
    raise UserError(f"--{name} cannot be {shown}.", f"It takes {describe(hint)}.")


def _convert_to(value: Any, hint: Any) -> Any:
    if hint is NoneType and value is None:
        return None
    if hint is NoneType or value is None:
        raise ValueError(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if hint == TokenNames and isinstance(value, list | tuple):
        tokens = [token.strip() for token in ",".join(value).split(",") if token.strip()]
        if any(len(token.split()) > 1 for token in tokens):
            return tokens
    if hint in (Names, TokenNames):
        names = (value if isinstance(value, str) else " ".join(value)).replace(",", " ").split()
        return _convert_to(",".join(names), str)
    if hint == Datasets and is_in_memory(value):
        return value
    if hint in (Several, Datasets):
        items = value if isinstance(value, list | tuple) else [value]
        if not items or not all(isinstance(item, str | int | os.PathLike) for item in items):
            raise ValueError(value)
        texts = [_convert_to(item, str) for item in items]
        return texts if len(texts) > 1 else texts[0]
    if hint in (Weights, Numbers):
        each = Positive if hint == Weights else Finite
        text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return [_convert_to(number, each) for number in text.replace(",", " ").split() or [""]]
    if hint == JsonObject:
        parsed = json.loads(value) if isinstance(value, str) else value
        if not isinstance(parsed, dict):
            raise ValueError(value)
        return json.dumps(parsed, sort_keys=True)
    if hint == Encoding:
        "".encode(value)  # raises for a codec that is not a text encoding
        return codecs.lookup(value).name
    # Converting through a string rejects True as a number and 1.5 as a count, and accepts YAML's "1e-4" as a float.
    text = str(value)
    if not text or isinstance(value, list | tuple | dict):
        raise ValueError(value)
    if get_origin(hint) is Literal:
        choices = get_args(hint)
        return choices[[str(choice) for choice in choices].index(text.lower())]
    if get_origin(hint) is Annotated:
        kind, limits = get_args(hint)
        if not limits.low <= kind(text) < limits.high:
            raise ValueError(value)
        return kind(text)
    return bool_arg(text) if hint is bool else text
