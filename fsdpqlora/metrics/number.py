"""Compares the last number of each answer, by its value."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

import regex  # type: ignore[import-untyped]

from fsdpqlora.metrics.base import Comparison

# The first alternative that fits decides what a comma or a point means.
SPELLINGS = {
    "grouped": r"[1-9]\d{0,2}(?:(?:,\d\d)*[,' \u00a0\u2009\u202f]\d{3})+(?!\d)(?:\.\d+)?",  # 1,234.5 and 1,00,000
    "continental": r"[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,}(?!\d))|(?<!\d,)\d+,\d+(?!\d|[,.]\d)",  # 1.234,5
    "plain": r"(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?",
}
MAGNITUDE = "|".join(f"(?P<{name}>{pattern})" for name, pattern in SPELLINGS.items())
# A dash after a word, a number or a bracket is a hyphen or a subtraction, and not a sign.
NUMBER = regex.compile(
    rf"(?P<minus>(?<![\p{{Latin}}\d)\]-])[-\u2212\u2013]\p{{Sc}}?)?(?<![\p{{Latin}}\d_])"
    rf"(?:(?:(?P<whole>\d+) )?(?<!/)(?P<above>\d+) ?/ ?(?P<below>0*[1-9]\d*)(?!\d|[./]\d)|{MAGNITUDE})"
)
# Each of these is rewritten first, in this order.
REWRITES = {
    r"\\!|\\boxed|\\(?=\$)|\\left|\\right": "",
    r"\{,\}|(?<=\d)\\,(?=\d{3})": ",",
    r"\\[dt]frac": r"\\frac",
    r"(?<=\d) ?(?=\\frac\{\d+\}\{\d+\})": " ",
    r"\\frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
    r"(?<=\d) ?(?:[x*\u00d7]|\\times|\\cdot) ?10\^\{?([-+]?\d{1,3})\}?(?!\d)": r"e\1",
    r"\^\{?\\circ\}?|(?:(?<=[ \d{/](?:[cmkd]m|ft|in|yd))|(?<=[ \d{/][ms]))\}?\^\{?[23]\}?": "",  # a unit's exponent
}
FORMULA = re.compile(r"[\w\\{}^:.,/+*\u221a-]+")
# A number that is a part of one of these is not the answer by itself.
EXPRESSION = re.compile(r"\^|\\(?:sqrt|frac|pi)|[\u221a\u03c0]|\d:\d|\d{4}-\d\d-\d|\d/\d+/\d|\d\.\d+\.\d\d?(?!\d)")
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
    found = (NUMBER.fullmatch(text.rpartition("####")[2].strip(" $€£%").removesuffix(".")) for text in expected)
    return all(each and not each["continental"] for each in found)  # `1,10` may as well be a list


def last_number(text: str) -> Fraction | str | None:
    """Returns the last number's value or, if it is a part of an expression or a time such as 3:30, all of that."""
    for pattern, replacement in REWRITES.items():
        text = re.sub(pattern, replacement, text)
    if not (matches := list(NUMBER.finditer(text))):
        word = text.strip(" .!*").lower()
        return Fraction(WORDS.split().index(word)) if word in WORDS.split() else None
    found = matches[-1]
    formula = next(each[0] for each in FORMULA.finditer(text) if each.end() >= found.end())
    if EXPRESSION.search(formula):
        return re.sub(r"[{}]|^\W*?(?=[\w\\\u221a-])|[.,*]+$", "", formula)
    if found["above"]:
        value = _exactly(found["whole"] or "0") + _exactly(found["above"]) / _exactly(found["below"])
    elif found["continental"]:
        value = _exactly(found["continental"].replace(".", "").replace(",", "."))
    else:
        value = _exactly(found["plain"] or re.sub(r"[^\d.]", "", found["grouped"]))
    return -value if found["minus"] else value


def _exactly(digits: str) -> Fraction:
    return Fraction(Decimal(digits))  # `Fraction` alone refuses thousands of digits, which a looping model writes
