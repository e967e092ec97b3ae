"""Compares answers as JSON values, so that spacing and the order of keys do not count."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from fsdpqlora.metrics.base import Comparison, code_in

BRACKET = re.compile(r"[{}\[\]]")
OPENING = re.compile(r"\{|\[(?![A-Z][\w ]*\])")  # but not a word in brackets, such as [JSON]
NOT_JSON = object()


class Json(Comparison):
    name = "json"
    needs = "is JSON"

    def applies_to(self, expected: str) -> bool:
        return _value_in(expected) is not NOT_JSON

    def compare(self, answer: str, expected: str, prompt: str) -> float:
        return _value_in(answer) == _value_in(expected)


def are_json(expected: Sequence[str]) -> bool:
    """Returns whether every text is an object or an array, with nothing but a code fence around it."""
    texts = [code_in(text)[0] if text.startswith("```") else text for text in expected]
    return all(text[:1] + text[-1:] in ("{}", "[]") and _value_in(text) is not NOT_JSON for text in texts)


def _value_in(text: str) -> Any:
    """Returns the text's value: all of it, a code block, or the only object or array among its words."""
    decoder = json.JSONDecoder(parse_float=Decimal, parse_constant=lambda name: (name,), object_pairs_hook=_object)
    for part in (text, *code_in(text)):
        with suppress(ValueError, ArithmeticError, RecursionError):
            return tag_booleans(decoder.decode(part))
    if first := OPENING.search(text):
        with suppress(ValueError, ArithmeticError, RecursionError):
            value, stop = decoder.raw_decode(text, first.start())
            if not BRACKET.search(text, stop):
                return tag_booleans(value)
    return NOT_JSON


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def tag_booleans(value: Any) -> Any:
    """Wraps each boolean in a tuple, because True == 1 in Python."""
    if isinstance(value, dict):
        return {key: tag_booleans(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(tag_booleans, value))
    return (value,) if isinstance(value, bool) else value
