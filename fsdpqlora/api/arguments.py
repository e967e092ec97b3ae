"""Checks a function's keyword arguments as the command line checks its options."""

from typing import Any

from fsdpqlora.commands.parser import Option
from fsdpqlora.config.types import convert_flag
from fsdpqlora.errors import UserError, suggestion


def with_defaults(function: str, given: dict[str, Any], options: dict[str, Option]) -> dict[str, Any]:
    for name in given:
        if name not in options:
            raise UserError(f"{function}() has no argument {name}.{suggestion(name, options)}")
    return {name: convert_flag(name, given.get(name, option.default), option.type) for name, option in options.items()}
