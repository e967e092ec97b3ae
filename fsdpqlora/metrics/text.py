"""Compares answers as text: exactly, by their words, or by their character n-grams."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import regex  # type: ignore[import-untyped]

from fsdpqlora.metrics.base import Comparison
from fsdpqlora.metrics.json_values import tag_booleans

CALL_MARKUP = re.compile(r"""tool.?call|to=functions\.|["']name["']:.*["'](arguments|parameters)["']:""", re.I | re.S)
XML_ARGUMENT = re.compile(r"<parameter=.*?</parameter>|<arg_key>.*?</arg_value>", re.S)
# These scripts put no spaces between words, so each of their letters is a token, with its combining marks.
UNSPACED = r"[\p{Han}\u3040-\u30ff\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# Unlike in `re`, \w in `regex` includes combining marks, such as Hindi's vowel signs.
TOKEN = regex.compile(
    rf"(?<!\w)-?\d+(?:[.,]\d+)*(?!\w)|[{UNSPACED}&&\p{{L}}]\p{{M}}*|[\w--\p{{M}}][\w--[{UNSPACED}&&\p{{L}}]]*", regex.V1
)


class ExactMatch(Comparison):
    name = "exact_match"

    def compare(self, answer: str, expected: str, prompt: str) -> float:
        return _are_equal(answer, expected)


class TokenF1(Comparison):
    name = "token_f1"

    def compare(self, answer: str, expected: str, prompt: str) -> float:
        if _are_equal(answer, expected):
            return 1.0
        given, wanted = (Counter(TOKEN.findall(text.casefold())) for text in (answer, expected))
        return 2 * (given & wanted).total() / max(1, given.total() + wanted.total())


class Chrf(Comparison):
    name = "chrf"

    @cached_property
    def _chrf(self) -> Any:
        from sacrebleu.metrics import CHRF

        return CHRF()

    def compare(self, answer: str, expected: str, prompt: str) -> float:
        return self._chrf.sentence_score(answer, [expected]).score / 100


def _are_equal(answer: str, expected: str) -> bool:
    is_a_call = bool(CALL_MARKUP.search(expected))
    return answer == expected or (is_a_call and list(_call_parts(answer)) == list(_call_parts(expected)))


def _call_parts(text: str) -> Iterator[Any]:
    """Yields a tool call's markup and JSON values in turn, so that whitespace and key order do not count."""
    text = re.sub(f"(?:(?:{XML_ARGUMENT.pattern})\\s*)+", _sorted_arguments, text, flags=re.S)
    start = 0
    for opening in re.finditer(r"[{\[]", text):
        if opening.start() >= start:
            with suppress(ValueError, RecursionError):
                value, stop = json.JSONDecoder().raw_decode(text, opening.start())
                yield text[start : opening.start()].split()
                yield tag_booleans(value)
                start = stop
    yield text[start:].split()


def _sorted_arguments(arguments: re.Match[str]) -> str:
    return "".join(sorted(XML_ARGUMENT.findall(arguments[0])))
