"""Finds which of a row's columns hold what."""

import re

from fsdpqlora.config.flags import Config
from fsdpqlora.config.types import listed
from fsdpqlora.data.formats.row_shape import RowShape
from fsdpqlora.data.formats.row_templates import RowTemplate
from fsdpqlora.data.readers.rows import BOOKKEEPING, BadRow, Row, plain_name
from fsdpqlora.errors import short_list, suggestion

CHATS = ("messages", "conversations", "conversation", "chat", "contents")
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "user", "human", "request")
INPUTS = ("input", "inputs")  # the prompt if there is no other
COMPLETIONS = ("completion", "answer", "response", "output", "solution", "assistant", "target", "targets", "reply")
MASKS = ("labels", "attention_mask", "completion_mask", "assistant_masks")
CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen", "chosen_answer")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "rejected_messages")
TOKENIZED_PAIR = ("prompt_ids", "chosen_ids", "rejected_ids")
CONTEXTS = (
    "context",
    "contexts",
    "passage",
    "passages",
    "paragraph",
    "article",
    "document",
    "documents",
    "story",
    "background",
    "evidence",
    "knowledge",
    "support",
    "schema",
    "sql_context",
    "ctxs",
    "retrieved_contexts",
)
# The parts that a row has one column for, each with its names in order of preference.
EXTRA_COLUMNS = {
    "system": ("system", "system_prompt", "system_instruction", "system_message"),
    "tools": ("tools", "functions", "tool_config"),
    "kwargs": ("chat_template_kwargs",),
    "history": ("history", "chat_history", "conversation_history"),
    "input": INPUTS,
    "options": ("options", "choices", "endings", "answer_choices", "answer_options"),
    "reasoning": ("reasoning", "reasoning_content", "thinking", "thought", "chain_of_thought", "cot", "complex_cot"),
    "verdict": ("label", "kto_tag", "is_correct", "desirable", "thumbs_up"),
    "weight": ("weight", "loss_weight", "train"),
    "media": ("images", "image", "videos", "video", "audios", "audio"),
}
EXTRA_COLUMNS["reasoning"] += ("cot_content", "think", "thoughts", "reasoning_trace", "rationale", "explanation")
BEAR_ON_A_TEXT = ("system", "history", "input", "options", "reasoning")
READ_BY_TRL = ("system", "tools", "kwargs")
ONE_OPTION = re.compile(r"(?:(?:option|choice|op|ending|answer|sol)_?([a-j]|\d)|([a-j]))")
LABEL = re.compile(
    r"(.*_)?(labels?|category|class|sentiment|polarity|intent|emotion|topic|rating|stars|spam|toxic(ity)?|summary"
    r"|translation)(_(text|name|id))?"
)
# A header with these is a header all the same.
KNOWN_BUT_UNCLEAR = ("ambiguous columns", "repeated columns", "labelled columns", "preference columns")


class Columns:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._ignored = set(map(plain_name, listed(config.ignore_columns)))
        # A chosen answer is a completion that has a rejected one beside it.
        self._named: dict[str, str] = {}
        self._flags: dict[str, str] = {}
        self.templates: dict[str, RowTemplate] = {}
        for flag in ("prompt", "completion", "chosen", "rejected"):
            part = "completion" if flag == "chosen" else flag
            if column := getattr(config, f"{flag}_column"):
                self._named[part] = column
                self._flags[part] = flag
            if source := getattr(config, f"{flag}_template"):
                self.templates[part] = RowTemplate(f"{flag}_template", source)
                self._flags[part] = flag
        self.names_a_pair = bool(self._flags)

    def is_header(self, cells: list[str]) -> bool:
        try:
            return bool(self.shape_of(dict.fromkeys(cells)))
        except BadRow as problem:
            return problem.reason in KNOWN_BUT_UNCLEAR

    def shape_of(self, row: Row) -> RowShape:
        names = [name for name in dict.fromkeys(map(plain_name, row)) if name not in self._ignored]
        as_trl = self._config.column_order == "trl" and not self.names_a_pair and self._as_trl(row, names)
        preference = None if as_trl else self._preference_parts(row, names)
        shape, parts = as_trl or preference or self._main_parts(row, names)
        templated = [column for template in self.templates.values() for column in template.columns_in(row)]
        taken = {plain_name(name) for name in (*parts.values(), *templated)}
        free = [] if shape == "tokenized" else [name for name in names if name not in taken]
        extra = [part for part in EXTRA_COLUMNS if not as_trl or part in READ_BY_TRL]
        if preference:  # its label and its rationale are a judge's, and are about both answers
            extra = [part for part in extra if part not in ("verdict", "reasoning")]
        if "prompt" in self.templates:  # which says all that the user's turn holds
            extra = [part for part in extra if part not in ("input", "options")]
        parts |= {part: name for part in extra for name in reversed(EXTRA_COLUMNS[part]) if name in free}
        contexts = _among(free, *CONTEXTS) if "input" in extra else []
        options = options_among(free) if "input" in extra else {}
        asking = ("instruction",) if shape == "chat" else (*PROMPTS, "text")
        questions = [] if as_trl or self.names_a_pair or shape in ("text", "whole") else _among(free, *asking)
        return RowShape(
            shape,
            {part: _column(name, row) for part, name in parts.items()},
            [_column(name, row) for name in contexts],
            {label: _column(name, row) for label, name in options.items()},
            templated,
            {part: [_column(name, row) for name in _among(free, *EXTRA_COLUMNS[part])[1:]] for part in extra},
            [_column(name, row) for name in questions],
        )

    def _as_trl(self, row: Row, names: list[str]) -> tuple[str, dict[str, str]] | None:
        if "input_ids" in names:
            return _tokenized(names)
        if len(_among(names, "prompt", "completion")) == 2:
            return "pair", {"prompt": "prompt", "completion": "completion"}
        if chats := _among(names, "messages", "conversations"):
            return "chat", {"messages": chats[0]}
        if self._config.text_column or "text" in names:
            return "text", {"text": _named("text", self._config.text_column or "text", row)}
        return None

    def _preference_parts(self, row: Row, names: list[str]) -> tuple[str, dict[str, str]] | None:
        """Returns the shape of a row that has a good answer and a bad one."""
        if len(_among(names, *TOKENIZED_PAIR)) == len(TOKENIZED_PAIR) and not self.names_a_pair:
            return "tokenized", {name: name for name in TOKENIZED_PAIR}
        chats, prompts, completions = _candidates(names)
        chosen = _among(names, *CHOSEN)[:1]
        rejected = _among(names, *REJECTED)[:1]
        is_named = not {"chosen", "rejected"}.isdisjoint(self._flags.values())
        is_found = rejected and (chosen or chats or completions) and "completion" not in self._flags
        if self._config.text_column or not (is_named or (is_found and "input_ids" not in names)):
            return None
        if self._config.column_order == "trl" and self._config.objective == "auto" and not is_named:
            raise _unclear("preference columns", row, "which is preference data: it has a good and a bad answer")
        if "rejected" in self._named:
            rejected = [_named("rejected", self._named["rejected"], row)]
        if not rejected and "rejected" not in self.templates and self._config.objective != "sft":
            raise BadRow("missing column", "it has no rejected answer. Pass --rejected_column or --rejected_template.")
        parts = {"rejected": rejected[0]} if rejected and "rejected" not in self.templates else {}
        taken = set(map(plain_name, [*self._named.values(), *rejected]))
        chats, prompts, completions = _candidates([name for name in names if name not in taken])
        has_answer = chosen or "completion" in self._flags
        if chats and not has_answer and not completions:  # which end with the good answer
            return "chat", {"messages": chats[0]} | parts
        prompts = _among(prompts, "prompt") or prompts or chats[:1] or _among(names, "text")
        if has_answer and not prompts and "prompt" not in self._flags:  # each answer begins with the prompt
            whole = self._pair(row, ["prompt"], chosen)[1]
            del whole["prompt"]
            return "whole", whole | parts
        return "pair", self._pair(row, prompts, chosen or completions)[1] | parts

    def _main_parts(self, row: Row, names: list[str]) -> tuple[str, dict[str, str]]:
        if self._config.text_column:
            return "text", {"text": _named("text", self._config.text_column, row)}
        chats, prompts, completions = _candidates(names)
        if "input_ids" in names and not self.names_a_pair:
            shape, parts = _tokenized(names)
            return shape, parts | ({"verdict": "label"} if "label" in names else {})
        if self.names_a_pair:
            return self._pair(row, prompts or chats[:1], completions)
        if "prompt" in prompts and "completion" in completions:
            return "pair", {"prompt": "prompt", "completion": "completion"}
        if "instruction" in prompts and "output" in completions:
            return "alpaca", {"prompt": "instruction", "completion": "output"}
        if chats:
            return "chat", {"messages": chats[0]} | ({"completion": completions[0]} if len(completions) == 1 else {})
        if "text" not in names:
            return self._pair(row, prompts, completions)
        if completions:
            raise _unclear("ambiguous columns", row, "which can be read in several ways")
        _check_text_is_alone(row, names)
        return "text", {"text": "text"}

    def _pair(self, row: Row, prompts: list[str], completions: list[str]) -> tuple[str, dict[str, str]]:
        found = {"prompt": prompts, "completion": completions}
        found |= {part: [_named(self._flags[part], self._named[part], row)] for part in found if part in self._named}
        found = {part: names for part, names in found.items() if part not in self.templates}
        if not all(found.values()):
            raise _unclear("unknown columns", row, "which make no known shape")
        if any(len(names) > 1 for names in found.values()):
            raise _unclear("ambiguous columns", row, "which can be read in several ways")
        return "pair", {part: names[0] for part, names in found.items()}


def _candidates(names: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Returns the columns that may hold a chat, a prompt and a completion."""
    chats = [name for name in _among(names, *CHATS) if name != "contents" or "text" not in names]
    prompts = _among(names, *PROMPTS) or _among(names, *INPUTS, *(["source"] if "target" in names else []))
    return chats, prompts, _among(names, *COMPLETIONS)


def labels_beside_text(names: list[str]) -> list[str]:
    """Returns the columns that are labels by their names, or the only column that is plainly no bookkeeping."""
    others = [name for name in names if name != "text" and not BOOKKEEPING.fullmatch(name)]
    return [name for name in names if LABEL.fullmatch(name)] or (others if len(others) == 1 else [])


def _check_text_is_alone(row: Row, names: list[str]) -> None:
    if _among(names, "role", "speaker") or _among(names, "replies"):
        raise _unclear("columns of one message", row, "so a row is one message, or a tree of replies, and not a chat")
    bearing = (*PROMPTS, *CONTEXTS, *(name for part in BEAR_ON_A_TEXT for name in EXTRA_COLUMNS[part]))
    if _among(names, *bearing):
        raise _unclear("ambiguous columns", row, "which can be read in several ways")
    if labels_beside_text(names):
        raise _unclear("labelled columns", row, "so each text has a label")


def _tokenized(names: list[str]) -> tuple[str, dict[str, str]]:
    return "tokenized", {name: name for name in _among(names, "input_ids", *MASKS)}


def _among(names: list[str], *wanted: str) -> list[str]:
    return [name for name in wanted if name in names]


def options_among(names: list[str]) -> dict[str, str]:
    found = {(match[1] or match[2]).upper(): name for name in names if (match := ONE_OPTION.fullmatch(name))}
    is_a_series = any(first in found and second in found for first, second in ("AB", "12", "01"))
    return dict(sorted(found.items())) if is_a_series else {}


def _unclear(reason: str, row: Row, cause: str) -> BadRow:
    return BadRow(reason, f"the columns are {short_list(map(str, row), 30)}, {cause}.")


def _column(name: str, row: Row) -> str:
    if name in row and name + " " not in row:  # which is how a table's second column of that name comes
        return name
    alike = [column for column in row if plain_name(column) == plain_name(name)]
    if len(alike) > 1:
        raise BadRow("repeated columns", f"{len(alike)} columns are named {name}. Rename all but one.")
    return alike[0]


def _named(part: str, name: str, row: Row) -> str:
    if name in row or plain_name(name) in map(plain_name, row):
        return name
    hint = suggestion(name, map(str, row))
    raise BadRow(
        "missing column", f"--{part}_column {name} is not among the columns: {short_list(map(str, row), 30)}.{hint}"
    )
