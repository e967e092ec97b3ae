"""Reads preference data that has two candidate answers, and a column that names the better one."""

import re
from collections import defaultdict
from typing import Any

from fsdpqlora.config.sections import DataConfig
from fsdpqlora.config.types import listed
from fsdpqlora.data.columns.names import GOOD, has_word, is_descriptive, is_inverted, stem_of, words_in
from fsdpqlora.data.columns.sample import Sample
from fsdpqlora.data.columns.values import as_number, as_verdict, most, shown
from fsdpqlora.data.readers.cells import is_empty
from fsdpqlora.data.readers.rows import BadColumn, Row
from fsdpqlora.errors import UserError

TIE = re.compile(r"tied?|draw|both(bad|good)?|neither|none|equal|same")
OPTION = re.compile(r"options?|choices?|opt?|endings?|sentence|hypothesis|question|prompt|input")  # never answers
ABOUT_POSITION = re.compile(r"is|first|second|position|order|shown")  # as in first_is_better and shown_first


def siblings_among(columns: list[str]) -> list[list[str]]:
    """Returns the groups of columns whose names differ only in their last word, as `response_a` and `response_b` do."""
    groups = defaultdict[str, list[str]](list)
    for column in sorted(columns, key=words_in):
        groups[stem_of(column)].append(column)
    return [group for stem, group in groups.items() if stem and len(group) > 1]


class Winners:
    def __init__(self, config: DataConfig) -> None:
        self._values = list(map(_spelling, listed(config.winner_values)))
        if config.candidate_columns and len(set(listed(config.candidate_columns))) != 2:
            raise UserError("--candidate_columns takes two different columns.")
        if config.winner_values and not len({tuple(each) for each in self._values}) == len(self._values) >= 2:
            raise UserError(
                "--winner_values takes two or more different values.",
                "Give the value for the first candidate, the value for the second, and then any values for a tie.",
            )

    def candidates_among(self, columns: list[str], sample: Sample) -> list[str]:
        """Returns the two candidate columns, if exactly one pair of sibling columns holds answers."""

        def holds_answers(column: str) -> bool:
            stem = stem_of(column)
            is_text = most(as_number(cell) is None and not isinstance(cell, bool) for cell in sample.values(column))
            return is_text and not (is_descriptive(stem) or is_descriptive(column) or has_word(stem, OPTION))

        groups = siblings_among(list(filter(holds_answers, columns)))
        return groups[0] if len(groups) == 1 and len(groups[0]) == 2 else []

    def winner_among(self, columns: list[str], candidates: list[str], sample: Sample) -> str | None:
        """Returns the column whose values name the candidates, if there is exactly one."""

        def names_them(column: str) -> bool:
            values = [value for value in sample.values(column) if not _is_a_tie(value)]
            named = {_named_by(value, candidates) for value in values}
            return None not in named and len(named) >= (1 if has_word(column, GOOD) else 2)

        stem = stem_of(candidates[0]) or "."  # safer_response_id names a winner, although it ends in "id"
        possible = [c for c in columns if has_word(c, GOOD) or stem in stem_of(c) or not is_descriptive(c)]
        found = [column for column in possible if names_them(column) and not is_inverted(column)]  # excludes `loser`
        if len(found) != 1 or has_word(found[0], ABOUT_POSITION):
            return None
        # Many columns hold 0 and 1, or 1 and 2, so a numeric column also needs a name that suggests a winner.
        are_numbers = most(as_number(value) is not None for value in sample.values(found[0]))
        return found[0] if has_word(found[0], GOOD) or not are_numbers else None

    def winner(self, row: Row, column: str, candidates: list[str]) -> str | None:
        """Returns the better answer's column, or None for a tie."""
        value = row[column]
        if any(words_in(name)[-1:] == ["tie"] and as_verdict(cell) for name, cell in row.items()):  # e.g. winner_tie
            return None
        if (spelling := _spelling(value)) in self._values:
            index = self._values.index(spelling)
            return candidates[index] if index < len(candidates) else None
        if not self._values and (named := _named_by(value, candidates)):
            return named
        if is_empty(value) or _is_a_tie(value):
            return None
        raise BadColumn(
            f"{column} is {shown([value])}, which names neither {' nor '.join(candidates)}. After --candidate_columns, "
            "--winner_values takes the value for the first candidate, the one for the second, and then any for a tie."
        )


def _spelling(value: Any) -> list[str]:
    number = as_number(value)
    if number is not None:
        return [f"{number:g}"]
    text = str(value).strip()
    return words_in(text) if re.fullmatch(r"[\w ()-]+", text) else [text.casefold()]


def _is_a_tie(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 40 and has_word(value, TIE)


def _named_by(value: Any, candidates: list[str]) -> str | None:
    """Returns the candidate whose name ends with the value. `model_b` names `response_b` too."""
    paths = [column.split(".") for column in candidates]
    while all(len(path) > 1 for path in paths) and paths[0][-1] == paths[1][-1]:  # as in a.text and b.text
        paths = [path[:-1] for path in paths]
    names = [words_in(".".join(path)) for path in paths]
    words = _spelling(value)
    has_noun_prefix = len(words) == 2 and len(words[0]) > 3 and not _is_a_tie(value)
    for end in (words, words[1:]) if has_noun_prefix else (words,):
        found = [column for column, name in zip(candidates, names, strict=True) if name[-len(end) :] == end]
        if len(found) == 1:
            return found[0]
    return None
