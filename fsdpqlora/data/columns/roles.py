"""Gives each of a row's columns its role. The column's name suggests a role, and its values confirm it."""

from collections.abc import Sequence
from typing import Any

from fsdpqlora.config.sections import DataConfig
from fsdpqlora.config.types import listed
from fsdpqlora.data.chat.messages import ends_with_an_answer, holds_messages
from fsdpqlora.data.columns.image_columns import check_has_no_question, check_is_a_caption, image_columns
from fsdpqlora.data.columns.inferred import holds_prose, inferred_chat, inferred_pair
from fsdpqlora.data.columns.names import (
    ASKING,
    CAPTIONS,
    CHATS,
    CHOSEN,
    COMPLETIONS,
    CONTEXTS,
    EXPLANATIONS,
    EXTRA_COLUMNS,
    IMAGES,
    INPUTS,
    LABEL,
    MASKS,
    PROMPTS,
    REJECTED,
    TOKENIZED_PAIR,
    WORSE,
    has_word,
)
from fsdpqlora.data.columns.options import count_options, labelled, options_among
from fsdpqlora.data.columns.paths import ABSENT, cell_at, nested_fields, without_field
from fsdpqlora.data.columns.row_shape import RowShape
from fsdpqlora.data.columns.row_templates import RowTemplate
from fsdpqlora.data.columns.sample import Sample
from fsdpqlora.data.columns.values import are_categories, most, restates
from fsdpqlora.data.columns.winners import Winners
from fsdpqlora.data.readers.cells import as_truth
from fsdpqlora.data.readers.rows import BOOKKEEPING, BadColumn, BadRow, Row, plain_name
from fsdpqlora.errors import short_list, suggestion

ANY_REASONING = "any"
EXTRA_FLAGS = {"verdict": "label_column", "reasoning": "reasoning_column", "options": "options_column"}
PARTS_THAT_AFFECT_A_TEXT = ("system", "history", "input", "options", "reasoning")
READ_BY_TRL = ("system", "tools", "kwargs")
# A row of names that is refused for one of these reasons has known names, so it still counts as a header.
HEADER_REASONS = (
    "ambiguous columns",
    "several answer columns",
    "repeated columns",
    "labelled columns",
    "preference columns",
)

Parts = tuple[str, dict[str, str]]  # a shape's name, and the column for each of its parts


class Columns:
    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self.ignored = set(map(plain_name, listed(config.ignore_columns)))
        self.winners = Winners(config)
        # The chosen answer is stored as the "completion" part. `_flag_of` remembers which flag named each part.
        self._named: dict[str, str] = {}
        self._flag_of: dict[str, str] = {}
        self.templates: dict[str, RowTemplate] = {}
        for flag in ("prompt", "completion", "chosen", "rejected"):
            part = "completion" if flag == "chosen" else flag
            if column := getattr(config, f"{flag}_column"):
                self._named[part] = column
                self._flag_of[part] = flag
            if source := getattr(config, f"{flag}_template"):
                self.templates[part] = RowTemplate(f"{flag}_template", source)
                self._flag_of[part] = flag
        self._names_candidates = bool(config.candidate_columns or config.winner_column)
        self.names_a_pair = bool(self._flag_of) or self._names_candidates
        self.names_the_answer = "completion" in self._flag_of
        self._extra = {part: listed(getattr(config, flag)) for part, flag in EXTRA_FLAGS.items()}
        self._extra_names = dict(EXTRA_COLUMNS)
        if config.reasoning_column == ANY_REASONING:
            del self._extra["reasoning"]
            self._extra_names["reasoning"] += EXPLANATIONS
        self._explicit = [*self._named.values(), *(name for names in self._extra.values() for name in names)]
        for value in (config.candidate_columns, config.winner_column, config.text_column):
            self._explicit += listed(value)
        self._paths = [name for name in self._explicit if "." in name]
        self._ignored_paths = [name for name in listed(config.ignore_columns) if "." in name]

    def is_explicit(self, column: str) -> bool:
        """Returns whether a flag names the column."""
        return plain_name(column) in map(plain_name, self._explicit)

    def is_ignored(self, path: str) -> bool:
        return any(f"{plain_name(path)}.".startswith(f"{name}.") for name in self.ignored)

    def with_paths(self, row: Row) -> Row:
        """Makes a column of each nested field that a flag names, and removes the ignored fields."""
        for path in self._ignored_paths:
            row = without_field(row, path)
        cells = {path: cell_at(row, path) for path in self._paths if plain_name(path) not in map(plain_name, row)}
        return row | {path: cell for path, cell in cells.items() if cell is not ABSENT} if cells else row

    def is_header(self, cells: list[str]) -> bool:
        try:
            return bool(self.shape_of(dict.fromkeys(cells), Sample()))
        except BadRow as problem:
            return problem.reason in HEADER_REASONS

    def shape_of(self, row: Row, sample: Sample) -> RowShape:
        # A column that a flag names or reaches into gets no role from its name, because it may hold the answer.
        reserved = {plain_name(path.partition(".")[0]) for path in self._paths}
        reserved |= {plain_name(name) for names in self._extra.values() for name in names}
        names = [name for name in dict.fromkeys(map(plain_name, row)) if name not in self.ignored | reserved]
        templated = [column for template in self.templates.values() for column in template.columns_in(row)]
        as_trl = self._config.column_order == "trl" and not self.names_a_pair and self._as_trl(row, names)
        images = image_columns(
            row,
            Sample() if as_trl else sample,
            lambda path: self.is_explicit(path) or self.is_ignored(path) or path in templated,
        )
        if written := [column for column in templated if plain_name(column) in IMAGES and column in sample.images]:
            raise BadColumn(f"a template would write {written[0]} as text. Write <image> where the picture belongs.")
        names = [name for name in names if name not in map(plain_name, images)]
        preference = None if as_trl else self._preference_parts(row, names, sample, bool(images))
        captioned = None if as_trl or preference or not images else self._captioned(row, names, sample)
        shape, parts = as_trl or preference or captioned or self._main_parts(row, names, sample)
        taken = {plain_name(name) for name in (*parts.values(), *templated)}
        free = [] if shape == "tokenized" else [name for name in names if name not in taken]
        extra = [part for part in EXTRA_COLUMNS if not as_trl or part in READ_BY_TRL]
        if shape != "chat":
            extra = [part for part in extra if part != "weight"]
        if preference:  # here a label or a rationale comes from a judge, and is about both answers
            extra = [part for part in extra if part not in ("verdict", "reasoning")]
        if "prompt" in self.templates:  # the template defines the whole user turn
            extra = [part for part in extra if part not in ("input", "options")]
        answers = sample.values(parts["completion"]) if "completion" in parts else []

        def confirmed(part: str, *wanted: str) -> list[str]:
            return [name for name in _among(free, *wanted) if _confirms(part, name, sample.values(name), answers)]

        found = {part: confirmed(part, *self._extra_names[part]) for part in extra}
        options = options_among(free) if "input" in extra else {}
        for part, explicit in self._extra.items():
            explicit = [name for name in explicit if plain_name(name) in map(plain_name, row)]
            if explicit and part == "options":
                found[part], options = (explicit, {}) if len(explicit) == 1 else ([], labelled(explicit))
            elif explicit and not preference:
                found[part] = explicit
        contexts = _among(free, *CONTEXTS) if "input" in extra else []
        asking = ("instruction",) if shape == "chat" else (*PROMPTS, "text")
        has_no_other = as_trl or self.names_a_pair or shape in ("text", "whole")
        parts |= {part: columns[0] for part, columns in found.items() if columns}
        return RowShape(
            shape,
            {part: _column(name, row) for part, name in parts.items()},
            [_column(name, row) for name in contexts],
            {label: _column(name, row) for label, name in options.items()},
            templated,
            {part: [_column(name, row) for name in columns[1:]] for part, columns in found.items()},
            [] if has_no_other else [_column(name, row) for name in _among(free, *asking)],
            [] if shape == "tokenized" else images,
            follows_trl=bool(as_trl),
        )

    def _as_trl(self, row: Row, names: list[str]) -> Parts | None:
        if "input_ids" in names:
            return _tokenized(names)
        if len(_among(names, "prompt", "completion")) == 2:
            return "pair", {"prompt": "prompt", "completion": "completion"}
        if chats := _among(names, "messages", "conversations"):
            return "chat", {"messages": chats[0]}
        if self._config.text_column or "text" in names:
            return "text", {"text": _named("text_column", self._config.text_column or "text", row)}
        return None

    def _captioned(self, row: Row, names: list[str], sample: Sample) -> Parts | None:
        """Returns the shape of a row whose prompt is only its images, or a --prompt_template."""
        chats, prompts, completions = _candidates(names)
        if chats or self._config.text_column or "prompt" in self._named or "input_ids" in names:
            return None
        answers = completions or _among(names, *CAPTIONS)
        if "prompt" not in self.templates:
            asked = [name for name in names if name not in answers and not self.is_explicit(name)]
            if prompts or any(holds_prose(name, sample) or has_word(name, ASKING) for name in asked):
                return None
            if "text" in names and (completions or self.names_the_answer) and not self.is_explicit("text"):
                return None
            if completions or self.names_the_answer:
                check_has_no_question(row, asked, sample)
        _, parts = self._pair(row, ["prompt"], answers, sample)
        if not (completions or self.names_the_answer):
            check_is_a_caption(parts["completion"], sample)
        return "pair", {part: name for part, name in parts.items() if part != "prompt"}

    def _preference_parts(self, row: Row, names: list[str], sample: Sample, has_images: bool) -> Parts | None:
        """Returns the shape of a row that has a good answer and a bad one."""
        if len(_among(names, *TOKENIZED_PAIR)) == len(TOKENIZED_PAIR) and not self.names_a_pair:
            return "tokenized", {name: name for name in TOKENIZED_PAIR}
        chats, prompts, completions = _candidates(names)
        chosen = sorted(filter(CHOSEN.fullmatch, names), key=lambda name: ("chosen" not in name, len(name)))
        rejected = sorted(filter(REJECTED.fullmatch, names), key=len)
        if completions or chats:  # next to an answer, a column such as "accepted" may be a mere boolean
            chosen, rejected = ([n for n in each if not _are_booleans(sample.values(n))] for each in (chosen, rejected))
        chosen, rejected = chosen[:1], (rejected or [name for name in names if chosen and WORSE.fullmatch(name)])[:1]
        is_named = self._names_candidates or not {"chosen", "rejected"}.isdisjoint(self._flag_of.values())
        is_found = rejected and (chosen or chats or completions) and "completion" not in self._flag_of
        is_answered = completions or self.names_the_answer or any(ends_with_an_answer(cell_at(row, c)) for c in chats)
        may_have_a_winner = self._names_candidates or not (is_named or is_answered)
        if parts := self._candidates_and_winner(row, names, sample) if may_have_a_winner else {}:
            chosen, rejected = [parts.pop("completion")], [parts["rejected"]]
        if self._config.text_column or not (is_named or ((is_found or parts) and "input_ids" not in names)):
            return None
        if self._config.column_order == "trl" and self._config.objective == "auto" and not is_named:
            raise BadRow("preference columns", "it is preference data, with a good and a bad answer.")
        if "rejected" in self._named:
            rejected = [_named("rejected_column", self._named["rejected"], row)]
        if not rejected and "rejected" not in self.templates and self._config.objective != "sft":
            raise BadRow("missing column", "it has no rejected answer. Pass --rejected_column or --rejected_template.")
        parts |= {"rejected": rejected[0]} if rejected and "rejected" not in self.templates else {}
        taken = set(map(plain_name, [*self._named.values(), *parts.values(), *chosen]))
        chats, prompts, completions = _candidates([name for name in names if name not in taken])
        has_answer = chosen or "completion" in self._flag_of
        if chats and not has_answer and not completions:  # the chat ends with the good answer
            return "chat", {"messages": chats[0]} | parts
        prompts = _among(prompts, "prompt") or prompts or chats[:1] or _among(names, "text")
        if has_answer and not prompts and "prompt" not in self._flag_of:  # each answer begins with the prompt
            whole = self._pair(row, ["prompt"], chosen, sample)[1]
            del whole["prompt"]
            is_asked_by_images = has_images and not holds_messages(cell_at(row, whole.get("completion", "")))
            return "pair" if is_asked_by_images else "whole", whole | parts
        return "pair", self._pair(row, prompts, chosen or completions, sample)[1] | parts

    def _candidates_and_winner(self, row: Row, names: list[str], sample: Sample) -> dict[str, str]:
        columns = [column for column in row if plain_name(column) in names and not self.is_explicit(column)]
        candidates = [_named("candidate_columns", name, row) for name in listed(self._config.candidate_columns)]
        candidates = candidates or self.winners.candidates_among(columns, sample)
        if winner := self._config.winner_column:
            _named("winner_column", winner, row)
        elif candidates:
            winner = self.winners.winner_among(columns, candidates, sample)
        if candidates and winner:
            return {"completion": candidates[0], "rejected": candidates[1], "winner": winner}
        if self._names_candidates:
            lacking = "winner_column" if candidates else "candidate_columns"
            raise BadRow("unnamed columns", f"the values do not show which to take for --{lacking}.")
        return {}

    def _main_parts(self, row: Row, names: list[str], sample: Sample) -> Parts:
        if self._config.text_column:
            return "text", {"text": _named("text_column", self._config.text_column, row)}
        chats, prompts, completions = _candidates(names)
        if "input_ids" in names and not self.names_a_pair:
            shape, parts = _tokenized(names)
            return shape, parts | ({"verdict": "label"} if "label" in names else {})
        if self.names_a_pair:
            return self._pair(row, prompts or chats[:1], completions, sample, names)
        if "prompt" in prompts and "completion" in completions:
            return "pair", {"prompt": "prompt", "completion": "completion"}
        if "instruction" in prompts and "output" in completions:
            return "alpaca", {"prompt": "instruction", "completion": "output"}
        if chats := chats or ([] if prompts or completions or "text" in names else inferred_chat(names, sample)):
            return "chat", {"messages": chats[0]} | ({"completion": completions[0]} if len(completions) == 1 else {})
        if "text" in names and prompts and completions and sample.repeats("text", prompts[0]):
            names.remove("text")  # the text column only repeats the example
        if "text" not in names:
            return self._pair(row, prompts, completions, sample, names)
        if not prompts and inferred_pair(names, ([], completions), sample)[0] == ["text"]:
            return self._pair(row, [], completions, sample, names)
        if completions:
            raise _ambiguous()
        _check_text_is_alone(names)
        return "text", {"text": "text"}

    def _pair(
        self, row: Row, prompts: list[str], completions: list[str], sample: Sample, names: Sequence[str] = ()
    ) -> Parts:
        """Returns the prompt and completion columns. If either is missing, it is inferred from among `names`."""
        found = {"prompt": _distinct(prompts, sample), "completion": _distinct(completions, sample)}
        for part in found.keys() & self._named.keys():
            found[part] = [_named(f"{self._flag_of[part]}_column", self._named[part], row)]
        found = {part: columns for part, columns in found.items() if part not in self.templates}
        is_a_chat = any(holds_messages(cell_at(row, column)) for column in found.get("prompt", ()))
        if names and not (all(found.values()) or self.templates or is_a_chat):  # a chat's "answer" may be for grading
            free = [name for name in names if not self.is_explicit(name)]
            found = dict(zip(found, inferred_pair(free, (found["prompt"], found["completion"]), sample), strict=True))
        if not all(found.values()):
            raise BadRow("unknown columns", "its columns make no known shape.")
        if len(found.get("prompt", ())) > 1:
            raise _ambiguous()
        if len(found.get("completion", ())) > 1:
            raise _ambiguous("several answer columns")
        return "pair", {part: names[0] for part, names in found.items()}


def _confirms(part: str, name: str, values: list[Any], answers: list[Any]) -> bool:
    """Returns whether the values suit the role that the name suggests. Without any values, the name decides."""
    if part == "verdict":
        return all(as_truth(value) is not None for value in values) and not restates(values, answers)
    if part == "options" and name in ("option", "choice"):  # a singular name may hold only the picked option
        return most(count_options(value) > 1 for value in values)
    if part == "options":
        return not most(isinstance(value, dict) and not count_options(value) for value in values)
    if part == "reasoning":
        return not are_categories(values)
    return True


def _are_booleans(values: list[Any]) -> bool:
    return most(str(value).lower() not in ("yes", "no") and as_truth(value) is not None for value in values)


def _distinct(names: list[str], sample: Sample) -> list[str]:
    """Drops each column that only repeats an earlier one."""
    values = [sample.values(name) for name in names]
    return [name for index, name in enumerate(names) if not values[index] or values[index] not in values[:index]]


def _candidates(names: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Returns the columns that may hold a chat, a prompt and a completion."""
    chats = [name for name in _among(names, *CHATS) if name != "contents" or "text" not in names]
    prompts = _among(names, *PROMPTS) or _among(names, *INPUTS, *(["source"] if "target" in names else []))
    return chats, prompts, _among(names, *COMPLETIONS)


def _check_text_is_alone(names: list[str]) -> None:
    if _among(names, "role", "speaker") or _among(names, "replies"):
        raise BadRow("columns of one message", "a row is one message, or a tree of replies, and not a chat.")
    bearing = (*PROMPTS, *CONTEXTS, *(name for part in PARTS_THAT_AFFECT_A_TEXT for name in EXTRA_COLUMNS[part]))
    if _among(names, *bearing):
        raise _ambiguous()
    others = [name for name in names if name != "text" and not BOOKKEEPING.fullmatch(name)]
    if len(others) == 1 or any(map(LABEL.fullmatch, names)):
        raise BadRow("labelled columns", "each text has a label.")


def _tokenized(names: list[str]) -> Parts:
    return "tokenized", {name: name for name in _among(names, "input_ids", *MASKS)}


def _among(names: list[str], *wanted: str) -> list[str]:
    return [name for name in wanted if name in names]


def _ambiguous(reason: str = "ambiguous columns") -> BadRow:
    return BadRow(reason, "its columns can be read in several ways.")


def _column(name: str, row: Row) -> str:
    if name in row and name + " " not in row:  # a table's repeated column name has a trailing space
        return name
    alike = [column for column in row if plain_name(column) == plain_name(name)]
    if len(alike) > 1:
        raise BadRow("repeated columns", f"{len(alike)} columns are named {name}. Rename all but one.")
    return alike[0]


def _named(flag: str, name: str, row: Row) -> str:
    if name in row or plain_name(name) in map(plain_name, row):
        return name
    paths = [path for column, cell in row.items() for path, _ in nested_fields(column, cell)] if "." in name else row
    known = list(map(str, paths))
    raise BadRow(
        "missing column", f"--{flag} {name} is not among the columns: {short_list(known, 30)}.{suggestion(name, known)}"
    )
