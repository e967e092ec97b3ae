"""Quotes the commands that are printed for a user to paste."""

import os
import shlex
from collections.abc import Iterable


def shell_word(text: str) -> str:
    """Quotes an argument. Unprintable characters are escaped in `$'...'`, so a terminal does not interpret them."""
    if text.isprintable():
        return shlex.quote(text)
    return f"$'{''.join(map(_escaped, text))}'"


def shell_command(words: Iterable[object]) -> str:
    return " ".join(shell_word(str(word)) for word in words)


def _escaped(character: str) -> str:
    if character.isprintable() and character not in "\\'":
        return character
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
