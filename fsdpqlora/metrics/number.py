"""Compares the last number of each answer, by its value."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

import regex  # type: ignore[import-untyped]

from fsdpqlora.metrics.base import Comparison

# The first alternative that fits decides what a comma or a point means.
SPELLINGS = {
    "grouped": r"[1-9]\d{0,2}(?:(?:,\d\d)*[,'\u00a0\u2009\u202f]\d{3})+(?!\d)(?:\.\d+)?",  # 1,234.5 and 1,00,000
    "continental": r"[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,}(?!\d))|(?<!\d,)\d+,\d+(?!\d|[,.]\d)",  # 1.234,5
    "plain": r"(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?",
}
MAGNITUDE = "|".join(f"(?P<{name}>{pattern})" for name, pattern in SPELLINGS.items())
# A dash after a word, a number or a bracket is a hyphen or a subtraction, and not a sign.
NUMBER = regex.compile(
    rf"(?P<minus>(?<![\p{{Latin}}\d)\]-])[-\u2212\u2013]\p{{Sc}}?)?(?<![\p{{Latin}}\d_])"
    rf"(?:(?:(?P<whole>\d+) )?(?<!/)(?P<above>\d+) ?/ ?(?P<below>0*[1-9]\d*)(?!\d|[./]\d)|{MAGNITUDE})"
)
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
WORDS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
WORDS += " seventeen eighteen nineteen twenty"


class Number(Comparison):
    name = "number"
    needs = "has a number"

    def applies_to(self, expected: str) -> bool:
        return last_number(expected) is not None

    def compare(self, answer: str, expected: str, prompt: str) -> float:
        return last_number(answer) == last_number(expected)


def are_numbers(expected: Sequence[str]) -> bool:
    """Returns whether every text is a number, or ends with one after `####`, as in GSM8K."""
    return all(NUMBER.fullmatch(text.rpartition("####")[2].strip(" $€£%").removesuffix(".")) for text in expected)


def last_number(text: str) -> Fraction | None:
    text = LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",").replace("\\$", "$")
    if not (matches := list(NUMBER.finditer(text))):
        word = text.strip(" .!*").lower()
        return Fraction(WORDS.split().index(word)) if word in WORDS.split() else None
    found = matches[-1]
    if found["above"]:
        value = _exactly(found["whole"] or "0") + _exactly(found["above"]) / _exactly(found["below"])
    elif found["continental"]:
        value = _exactly(found["continental"].replace(".", "").replace(",", "."))
    else:
        value = _exactly(found["plain"] or re.sub(r"[^\d.]", "", found["grouped"]))
    return -value if found["minus"] else value


def _exactly(digits: str) -> Fraction:
    return Fraction(Decimal(digits))  # `Fraction` alone refuses thousands of digits, which a looping model writes
