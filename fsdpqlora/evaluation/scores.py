"""Compares an answer with the expected one."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import regex  # type: ignore[import-untyped]

CALL_MARKUP = re.compile(r"""tool.?call|to=functions\.|["']name["']:.*["'](arguments|parameters)["']:""", re.I | re.S)
XML_ARGUMENT = re.compile(r"<parameter=.*?</parameter>|<arg_key>.*?</arg_value>", re.S)
# These scripts put no spaces between words, so each of their letters is a token, with its combining marks.
UNSPACED = r"[\p{Han}\u3040-\u30ff\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# Unlike in `re`, \w in `regex` includes combining marks, such as Hindi's vowel signs.
TOKEN = regex.compile(
    rf"(?<!\w)-?\d+(?:[.,]\d+)*(?!\w)|[{UNSPACED}&&\p{{L}}]\p{{M}}*|[\w--\p{{M}}][\w--[{UNSPACED}&&\p{{L}}]]*", regex.V1
)


@dataclass(frozen=True)
class Scorer:
    pattern: regex.Pattern[str] | None = None

    def part_of(self, text: str) -> str | None:
        """Returns the text to compare: all of it, or the pattern's last match (its first group, if it has one)."""
        text = unicodedata.normalize("NFC", text)  # an accent is the same whether it is composed or combining
        if not self.pattern:
            return text.strip()
        if not (matches := list(self.pattern.finditer(text))):
            return None
        return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()

    def score(self, answer: str, expected: str) -> tuple[bool, float] | None:
        """Returns the exact match and the token F1, or None if the pattern is not in the expected answer."""
        given = self.part_of(answer)
        if (wanted := self.part_of(expected)) is None:
            return None
        if given is None:
            return False, 0.0
        if given == wanted or (CALL_MARKUP.search(wanted) and list(_call_parts(given)) == list(_call_parts(wanted))):
            return True, 1.0
        return False, token_f1(given, wanted)


def token_f1(answer: str, expected: str) -> float:
    given, wanted = (Counter(TOKEN.findall(text.casefold())) for text in (answer, expected))
    return 2 * (given & wanted).total() / max(1, given.total() + wanted.total())


def _call_parts(text: str) -> Iterator[Any]:
    """Yields a tool call's markup and JSON values in turn, so that whitespace and key order do not count."""
    text = re.sub(f"(?:(?:{XML_ARGUMENT.pattern})\\s*)+", _sorted_arguments, text, flags=re.S)
    start = 0
    for opening in re.finditer(r"[{\[]", text):
        if opening.start() >= start:
            with suppress(ValueError, RecursionError):
                value, stop = json.JSONDecoder().raw_decode(text, opening.start())
                yield text[start : opening.start()].split()
                yield _tag_booleans(value)
                start = stop
    yield text[start:].split()


def _sorted_arguments(arguments: re.Match[str]) -> str:
    return "".join(sorted(XML_ARGUMENT.findall(arguments[0])))


def _tag_booleans(value: Any) -> Any:
    """Wraps each boolean in a tuple, because True == 1 in Python."""
    if isinstance(value, dict):
        return {key: _tag_booleans(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_tag_booleans, value))
    return (value,) if isinstance(value, bool) else value
