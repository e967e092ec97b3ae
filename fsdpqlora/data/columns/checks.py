"""Checks the unused columns, and refuses data whose examples would change meaning if a column were left out."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from fsdpqlora.config.sections import DataConfig
from fsdpqlora.config.types import listed
from fsdpqlora.data.chat.messages import ends_with_an_answer, is_a_chat, read_chat
from fsdpqlora.data.columns import names
from fsdpqlora.data.columns.advice import NAMING_FLAGS, Way, listing, offered
from fsdpqlora.data.columns.options import count_options, listed_options, picks_one
from fsdpqlora.data.columns.paths import nested_fields
from fsdpqlora.data.columns.roles import Columns
from fsdpqlora.data.columns.row_filter import as_variable
from fsdpqlora.data.columns.row_shape import RowShape
from fsdpqlora.data.columns.sample import Sample
from fsdpqlora.data.columns.values import (
    are_categories,
    as_number,
    as_verdict,
    leading_number,
    most,
    restates,
    shown,
    words_of,
)
from fsdpqlora.data.columns.winners import siblings_among
from fsdpqlora.data.readers.cells import is_empty, parsed_if_structure
from fsdpqlora.data.readers.rows import BadRow, Row, or_bad_row, plain_name
from fsdpqlora.errors import UserError

# This share of a column's cells may differ from the answer without counting as a second answer, to allow for spelling.
MAX_OTHER_ANSWERS = 0.1
MAX_OTHER_VALUES = 3  # how many values, such as "pending", a column of verdicts may have besides true and false


class ReadExample(NamedTuple):
    place: str
    row: Row
    shape: RowShape
    roles: dict[str, str]  # the role of each column that the example used
    is_judged: bool  # whether a label, a winner or a filter already says how good the answer is
    prompt_key: int | None
    prompt: str
    answer: str


class _Finding(NamedTuple):
    columns: list[str]
    cause: str
    ways: list[Way]
    when_to_ignore: str = "If this does not affect the answers"


Cells = list[tuple[ReadExample, Any]]  # a column's cells that are not empty, each with its example


class ColumnChecks:
    """Checks each block of examples together with the first block, so that a sorted file hides nothing."""

    def __init__(self, config: DataConfig, columns: Columns, is_for_training: bool) -> None:
        self._config = config
        self._columns = columns
        self._is_for_training = is_for_training
        # Evaluation data and --text_column may have examples without an answer.
        self._needs_answers = is_for_training and not config.text_column
        self._may_lack_the_answer = self._needs_answers and not columns.names_the_answer
        self._first: list[tuple[str, ReadExample, Any]] | None = None  # the first block's unused cells

    def check(self, name: str, block: list[ReadExample], sample: Sample) -> None:
        block = [each for each in block if not each.shape.follows_trl and (each.answer or self._needs_answers)]
        trains_only_answers = self._config.train_on not in ("all", "all_but_prompts")
        if self._may_lack_the_answer and self._first is None and trains_only_answers:
            _check_chats_have_answers(block, sample)
        cells = [(column, example, cell) for example in block for column, cell in self._unused_cells(example)]
        unused = defaultdict[str, Cells](list)
        unjudged = defaultdict[str, Cells](list)
        for column, example, cell in (self._first or []) + cells:
            unused[column].append((example, cell))
            if not example.is_judged:
                unjudged[column].append((example, cell))
        self._first = cells if self._first is None and block else self._first
        finding = (
            _find_options(unused, bool(self._config.prompt_template))
            or (self._may_lack_the_answer and _find_other_answers(unused))
            or _find_verdicts(unjudged, sample, self._is_for_training)
            or _find_scores(unjudged)
            or _find_unread_images(unjudged)
        )
        if finding:
            # A suggested --filter would replace the user's own.
            ways = [way for way in finding.ways if not (self._config.filter and "filter" in way[0])]
            note = " The --filter reads none of its columns." if ways != finding.ways else ""
            ignoring = {"ignore_columns": [*listed(self._config.ignore_columns), *finding.columns]}
            raise UserError(f"{name}: {finding.cause}{note}{offered([*ways, (ignoring, finding.when_to_ignore)])}")

    def _unused_cells(self, example: ReadExample) -> Iterator[tuple[str, Any]]:
        for column, cell in example.row.items():
            if column in example.roles or example.shape.roles.get(column) == "reasoning":  # it may be an on/off flag
                continue
            for path, value in _fields_to_check(column, cell, example.roles):
                if not (is_empty(value) or self._columns.is_ignored(path) or self._columns.is_explicit(path)):
                    yield path, value


def _fields_to_check(column: str, cell: Any, used: Collection[str]) -> list[tuple[str, Any]]:
    def has_a_used_field(path: str) -> bool:
        return any(plain_name(each).startswith(f"{plain_name(path)}.") for each in used if "." in each)

    parsed = parsed_if_structure(cell) if isinstance(cell, str) and cell.startswith("{") else cell
    fields = nested_fields(column, parsed) if isinstance(parsed, dict) else ()
    if has_a_used_field(column):
        return [field for field in fields if not has_a_used_field(field[0])]
    # An object that no flag reaches into is metadata, so only fields with names such as "score" are checked.
    return [(column, cell), *(field for field in fields if names.is_judging(field[0].rpartition(".")[2]))]


def _find_verdicts(unused: dict[str, Cells], sample: Sample, is_for_training: bool) -> _Finding | None:
    columns = _best_first([column for column, cells in unused.items() if _holds_verdicts(column, cells, sample)])
    if not columns:
        return None
    column, cells = columns[0], unused[columns[0]]
    name = as_variable(column, cells[0][0].row)
    sides = ["false", "true"] if names.is_inverted(column) else ["true", "false"]
    more = {}
    if plain_name(column) in names.EXTRA_COLUMNS["verdict"]:  # after filtering, this column would still select KTO
        sides = ["true"]
        more = {"objective": "sft"} if is_for_training else {}
    ways: list[Way] = [({"filter": f"{name} == {side}"} | more, f"If {side} is good, to keep those") for side in sides]
    if sides[0] == "true" and all(as_verdict(cell) is not None and each.shape.name != "text" for each, cell in cells):
        ways.insert(0, ({"label_column": column}, "If true marks a good answer and false a bad one"))
    return _Finding(columns, f"{_with_values(unused, columns)} may say which answers are good.", ways)


def _holds_verdicts(column: str, cells: Cells, sample: Sample) -> bool:
    values = [cell for _, cell in cells]
    if isinstance(values[0], list | dict):
        return False
    spellings = {str(value).strip().lower() for value in values}
    verdicts = list(map(as_verdict, spellings))
    needed = {False} if plain_name(column) in names.EXTRA_COLUMNS["verdict"] else {True, False}
    if not needed <= set(verdicts) or verdicts.count(None) > MAX_OTHER_VALUES:
        return False
    if any(as_number(value) is not None and as_verdict(value) is None for value in sample.values(column)):
        return False  # the values are classes or scores
    has_class_names = any(as_number(each) is not None or each.startswith("pos") for each in spellings)
    may_be_classes = None in verdicts or has_class_names
    return not (may_be_classes and names.is_descriptive(column)) and not restates(
        values, [each.answer for each, _ in cells]
    )


def _find_unread_images(unused: dict[str, Cells]) -> _Finding | None:
    for column, cells in unused.items():
        if not names.has_word(column, names.PICTURE):
            continue
        prompts = len({example.prompt_key for example, _ in cells})
        variants = min(
            len({str(cell) for _, cell in cells}), len({(each.prompt_key, each.answer) for each, _ in cells})
        )
        if 2 * prompts <= variants:
            cause = f"equal prompts have different answers, and {_with_values(unused, [column])} may name their images."
            return _Finding([column], f"{cause} If it does, name the column image, and give it the files' paths.", [])
    return None


def _find_scores(unused: dict[str, Cells]) -> _Finding | None:
    columns = _best_first([column for column, cells in unused.items() if _holds_scores(column, cells)])
    if not columns:
        return None
    column, cells = columns[0], unused[columns[0]]
    numbers = {number for _, cell in cells if (number := leading_number(cell)) is not None}
    has_units = any(as_number(cell) != leading_number(cell) for _, cell in cells)
    name = as_variable(column, cells[0][0].row) + " | number" * has_units
    middle = f"{(min(numbers) + max(numbers)) / 2:.6g}"
    upper: Way = {"filter": f"{name} > {middle}"}, "If higher is better, to keep the upper half of the range"
    lower: Way = {"filter": f"{name} < {middle}"}, "If lower is better, to keep the lower half"
    cause = f"{_with_values(unused, columns)} may score the answers to one prompt, so some answers may be poor."
    return _Finding(columns, cause, [lower, upper] if names.is_inverted(column) else [upper, lower])


def _holds_scores(column: str, cells: Cells) -> bool:
    if names.is_descriptive(column):
        return False
    scored = [(example, number) for example, cell in cells if (number := leading_number(cell)) is not None]
    if 2 * len(scored) <= len(cells) or (_are_ids([number for _, number in scored]) and not names.is_judging(column)):
        return False
    first: dict[int | None, tuple[str, float]] = {}
    for example, number in scored:
        answer, other = first.setdefault(example.prompt_key, (example.answer, number))
        if example.prompt_key is not None and answer != example.answer and other != number:
            return True
    return False


def _are_ids(numbers: list[float]) -> bool:
    """Returns whether the numbers are distinct integers that count the rows, or are too many or large to be scores."""
    if len(set(numbers)) < len(numbers) or any(number % 1 for number in numbers):
        return False
    is_counting = len(numbers) > 2 and numbers == sorted(numbers) and numbers[-1] - numbers[0] < len(numbers)
    return is_counting or len(numbers) >= 20 or min(numbers) >= 1000


def _find_options(unused: dict[str, Cells], has_template: bool) -> _Finding | None:
    def are_picked(cells: Cells, count: int = 0) -> bool:
        cells = [(example, cell) for example, cell in cells if "options" not in example.roles.values()]
        is_a_choice = most(picks_one(each.answer) for each, _ in cells)
        return is_a_choice and most(
            picks_one(example.answer, count or count_options(cell)) and not _prompt_lists(example.prompt, cell)
            for example, cell in cells
        )

    lacking = [
        column for column, cells in unused.items() if not (names.is_descriptive(column) or is_a_chat(cells[0][1]))
    ]
    lacking = [
        each
        for each in lacking
        if not names.has_word(each, names.ABOUT_AN_ANSWER) and "solution" not in names.words_in(each)
    ]
    groups = [[column] for column in lacking if are_picked(unused[column])]
    labelled = [
        c
        for c in lacking
        if names.stem_of(c) and len(names.words_in(c)[-1]) == 1 and not names.is_descriptive(names.stem_of(c))
    ]
    series = siblings_among([column for column in labelled if not names.is_judging(column)])
    groups += [group for group in series if are_picked(unused[group[0]], len(group))]
    if not groups:
        return None
    columns = list(dict.fromkeys(column for group in groups for column in group))
    cause = f"the answers are letters or indices, and the prompts lack {_with_values(unused, columns)}."
    if has_template:
        return _Finding(columns, f"{cause} In a --prompt_template, the filter as_options lists them.", [])
    return _Finding(columns, cause, [({"options_column": each}, f"If the options are in {each[0]}") for each in groups])


def _prompt_lists(prompt: str, options: Any) -> bool:
    lines = listed_options(options, answer=0).splitlines()
    return words_of(" ".join(line.split(". ", 1)[-1] for line in lines)) <= words_of(prompt)


def _find_other_answers(unused: dict[str, Cells]) -> _Finding | None:
    columns = [column for column, cells in unused.items() if _holds_other_answers(column, cells)]
    if not columns:
        return None
    example = unused[columns[0]][0][0]
    is_a_pair = "answer" in example.roles.values()
    own = example.shape.parts.get("completion" if is_a_pair else "messages", "the answer")
    cause = (
        f"{_with_values(unused, columns)} may be a second answer beside {own}. For a good and a bad one, pass "
        "--chosen_column and --rejected_column, or --candidate_columns and --winner_column. To train on it instead "
        f"of {own}, pass it as {'--completion_column' if is_a_pair else '--text_column'}."
    )
    return _Finding(columns, cause, [], f"If {own} is always the right answer")


def _holds_other_answers(column: str, cells: Cells) -> bool:
    is_named = names.has_word(column, names.ANSWERING) or names.has_word(column, names.OTHER_ANSWER)
    is_named &= not (names.is_descriptive(column) or names.has_word(column, names.ABOUT_AN_ANSWER))
    single = [(each, cell) for each, cell in cells if each.answer and "rejected" not in each.shape.parts]
    found = [(example, text) for example, cell in single for text in _answers_in(cell, is_named, example.answer)]
    texts = [text for _, text in found]
    if not found or are_categories(texts) or len(set(texts)) == 1 < len(texts):
        return False
    return sum(not _says_the_same(text, example.answer) for example, text in found) > MAX_OTHER_ANSWERS * len(found)


def _answers_in(cell: Any, is_named: bool, answer: str) -> list[str]:
    """Returns a chat's last message, or the cell's texts if the column's name suggests an answer."""
    if ends_with_an_answer(cell):
        chat = or_bad_row(lambda: read_chat(cell[-1:], strict=False))
        return [] if isinstance(chat, BadRow) else [chat.messages[-1]["content"]]
    if as_number(cell) is not None:  # next to a text answer, a number is a score or a result
        return [str(cell)] if is_named and as_number(answer) is not None else []
    items = cell if isinstance(cell, list) else [cell]
    texts = [item for item in items if is_named and isinstance(item, str)]
    return [text for text in texts if as_verdict(text) is None and as_number(text) is None]


def _says_the_same(one: str, other: str) -> bool:
    """Returns whether two texts differ only in markup, or one is a short part of the other."""
    if as_number(one) is not None:
        return as_number(one) == as_number(other)
    fewer, more = sorted(map(words_of, (one, other)), key=len)
    return one in other or other in one or fewer == more or (fewer <= more and 2 * len(fewer) <= len(more))


def _check_chats_have_answers(block: list[ReadExample], sample: Sample) -> None:
    def chat_of(example: ReadExample) -> Any:
        parts = example.shape.parts
        return parsed_if_structure(example.row.get(parts.get("messages") or parts.get("prompt", "")))

    if not (chats := [example for example in block if is_a_chat(chat_of(example))]):
        return
    first = chats[0]
    if not any(example.answer for example in block) and len(first.row) > 1:
        raise UserError(f"{first.place}: the chats have no answer.{listing(first.row, sample)}{NAMING_FLAGS}")
    answered = [example for example in chats if "answer" in example.roles.values()]
    column = answered[0].shape.parts["completion"] if answered else ""
    are_numbers = most(as_number(example.answer) is not None for example in answered)
    if plain_name(column) in ("target", "targets") or (plain_name(column) in ("answer", "solution") and are_numbers):
        raise UserError(
            f"{first.place}: the chats have no answer, and {column} ({shown(sample.values(column))}) may be a "
            "grader's target, and not what the model should say.",
            "Add the answers to the chats, or name their column as --completion_column. --ignore_columns leaves a "
            "column out.",
        )


def _best_first(columns: list[str]) -> list[str]:
    return sorted(columns, key=lambda column: not names.has_word(column, names.GOOD))


def _with_values(unused: dict[str, Cells], columns: list[str]) -> str:
    named = [f"{column} ({shown(cell for _, cell in unused[column])})" for column in columns[:4]]
    return " and ".join(named) + (f" and {len(columns) - 4} more" if len(columns) > 4 else "")
