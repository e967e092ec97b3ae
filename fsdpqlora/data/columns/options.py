"""Recognizes the options of a multiple-choice question, and lists them for the prompt."""

import re
from collections.abc import Iterable
from string import ascii_uppercase, digits
from typing import Any

from fsdpqlora.data.columns.names import words_in
from fsdpqlora.data.readers.cells import as_prose, is_empty, parsed_if_structure

ONE_OPTION = re.compile(r"(?:(?:option|choice|op|ending|answer|sol)_?([a-j]|\d)|([a-j]))")
LABEL = re.compile(r"\s*\(?([A-Za-z0-9])\s?[).:](?!\d)")
LETTERED_TEXT = re.compile(
    r"(?<![\w.])(?:[Aa]\s?[).:\u3001\uff0e].*\W[Bb]\s?[).:\u3001\uff0e]|1[).:]\s.*\W2[).:]\s)", re.S
)
# An answer such as B, (b), 2, "A, C", AC or "B. Oban".
CHOICE = re.compile(r"\(?(?:([A-Ja-j])(?:[ ,;]+[A-Ja-j])*|([A-J])[A-J]{1,3}|(\d\d?))[).]?|\(?([A-J])[).:]\s.*", re.S)


def options_among(names: Iterable[str]) -> dict[str, str]:
    """Returns the columns that each hold one option, by their labels."""
    found = {(match[1] or match[2]).upper(): name for name in names if (match := ONE_OPTION.fullmatch(name))}
    is_a_series = any(first in found and second in found for first, second in ("AB", "12", "01"))
    return dict(sorted(found.items())) if is_a_series else {}


def labelled(columns: list[str]) -> dict[str, str]:
    """Labels option columns by the ends of their names, as in `alt_1` and `alt_2`, or else with letters."""
    ends = ["".join(words_in(column)[-1:]).upper() for column in columns]
    are_labels = len(set(ends)) == len(ends) and all(len(end) == 1 for end in ends)
    return dict(zip(ends if are_labels else ascii_uppercase, columns, strict=False))


def count_options(cell: Any) -> int:
    """Returns how many options a list, an object with labels as its keys, or a lettered text has room for."""
    cell = _by_labels(parsed_if_structure(cell))
    if isinstance(cell, str):
        return len(ascii_uppercase) if LETTERED_TEXT.search(cell[:2000]) else 0
    if isinstance(cell, dict):
        return len(cell) if all(len(str(key)) <= 3 or ONE_OPTION.fullmatch(str(key).lower()) for key in cell) else 0
    return len(cell) if isinstance(cell, list) else 0


def picks_one(answer: str, options: int = len(ascii_uppercase)) -> bool:
    """Returns whether the answer is a letter or an index that is valid for this number of options."""
    if options < 2 or not (found := CHOICE.fullmatch(answer.strip())):
        return False
    return int(found[3]) <= options if found[3] else ascii_uppercase.index(answer.strip(" \n(")[0].upper()) < options


def listed_options(options: Any, answer: Any = None) -> str:
    """Lists one option per line. Options get letters unless the answer is a number, which may count from 0 or 1."""
    options = _by_labels(parsed_if_structure(options))
    if isinstance(options, dict):
        return "\n".join(f"{label}. {as_prose(option)}" for label, option in options.items() if not is_empty(option))
    if not isinstance(options, list):
        return as_prose(options)
    texts = list(map(as_prose, options))
    own = "".join(found[1].upper() if found else "?" for found in map(LABEL.match, texts))
    has_labels = any(series.startswith(own) for series in (ascii_uppercase, digits, digits[1:]))
    if has_labels or str(answer).strip().isdigit() or len(texts) > len(ascii_uppercase):
        return "\n".join(texts)
    return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False))


def _by_labels(options: Any) -> Any:
    """Reads ARC's two forms, which keep each option's label beside its text."""
    if isinstance(options, dict) and isinstance(options.get("text"), list):
        labels = options.get("label")
        return dict(zip(labels, options["text"], strict=False)) if isinstance(labels, list) else options["text"]
    if isinstance(options, list) and all(
        isinstance(each, dict) and each.keys() == {"label", "text"} for each in options
    ):
        by_labels = {str(each["label"]): each["text"] for each in options}
        return by_labels if count_options(by_labels) == len(options) and "0" not in by_labels else options
    return options
