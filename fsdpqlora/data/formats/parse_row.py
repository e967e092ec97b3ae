"""Parses a row into an example, and decides which of its text is prompt and which is target."""

import json
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

from fsdpqlora.config.sections import DataConfig
from fsdpqlora.data.chat.chat_template import THINK_TAGS
from fsdpqlora.data.chat.messages import CALL_KEYS, CONTENT_KEYS, Chat, holds_messages, is_a_chat, read_chat, role_of
from fsdpqlora.data.chat.prompt_formats import FORMATS_WITH_INPUT, GUANACO_MARKER, USER_TURNS, format_prompt
from fsdpqlora.data.columns.advice import Flags, advise
from fsdpqlora.data.columns.names import MASKS, REJECTED_IMAGES, TOKENIZED_PAIR
from fsdpqlora.data.columns.paths import cell_at
from fsdpqlora.data.columns.roles import Columns
from fsdpqlora.data.columns.row_shape import RowShape
from fsdpqlora.data.columns.sample import Sample
from fsdpqlora.data.columns.values import INLINE_IMAGE, as_verdict, shown
from fsdpqlora.data.document import IGNORED, Side
from fsdpqlora.data.formats import preferences
from fsdpqlora.data.formats.examples import Example, Pair, PlainText, Preference, SkippedRow, Supervised, Tokens
from fsdpqlora.data.formats.extra_columns import ExtraColumns
from fsdpqlora.data.formats.prompt_style import PromptStyle
from fsdpqlora.data.readers.cells import (
    as_json,
    as_list,
    as_structure,
    as_text,
    as_truth,
    is_empty,
    parsed_if_structure,
)
from fsdpqlora.data.readers.rows import MAX_CHARACTERS, BadColumn, BadRow, Row, or_bad_row, plain_name, too_long
from fsdpqlora.data.stats import UNUSED
from fsdpqlora.errors import UserError
from fsdpqlora.system.shell import shell_word

SHAPE_CACHE_SIZE = 1024
CHAT_AS_TEXT = re.compile(
    r"""\[\s*\{(?=.*["'](role|from)["']:\s*["'](user|human|system|assistant|gpt)["']).*\}\s*\]\Z""", re.S
)
RAW_PAIR = ("prompt", "completion")
ONE_MESSAGE_AS_TEXT = re.compile(r"""\{\s*["'](role|from|content|value|messages)["']:.*\}\Z""", re.S)


@dataclass
class ParserState:
    sample: Sample = field(default_factory=Sample)  # the rows near the one being parsed
    shape: RowShape = field(default_factory=lambda: RowShape("", {}))  # of the last row
    unused: set[str] = field(default_factory=set)  # columns with a role in `shape` that the last row did not use
    has_images: bool = False  # whether the last row has any in a column


class ExampleParser:
    is_for_training = True
    uses_answers = True
    role_of_the_rest = UNUSED  # of the columns that are no part of an example

    def __init__(self, config: DataConfig, tokenizer: Any, preset: str | None, note: Callable[[str], None]) -> None:
        self.columns = Columns(config)
        self.state = ParserState()
        self._config = config
        self._tokenizer = tokenizer
        self._note = note
        self._advises = True
        self._shapes: dict[tuple[str, ...], RowShape | BadRow] = {}
        self._advice: dict[tuple[str, ...], str] = {}
        self._preset = None if config.text_column or self.columns.names_a_pair else preset
        self._marker = config.response_template or (GUANACO_MARKER if self._preset == "guanaco" else None)
        self._kwargs = json.loads(config.chat_template_kwargs or "{}")
        self._style = PromptStyle(config, tokenizer, self._preset, self.uses_answers)

    def example(self, row: Any) -> Example:
        """Parses one row by itself, so the files of a folder may differ in shape."""
        if isinstance(row, list) and isinstance(row[0], dict):
            row = {"messages": row}
        if not isinstance(row, dict):
            hint = " --column_names names the items of a list." if isinstance(row, list) else ""
            raise BadRow("not an object", f"the row is not a JSON object.{hint}")
        try:
            example = self._example(row)
            if isinstance(example, Preference):
                return Preference({side: self._as_inherited(answer) for side, answer in example.answers.items()})
            return self._as_inherited(example)
        except BadRow as problem:
            if problem.reason == "blank answer" and self._preset:  # the user cannot fix a preset dataset
                return SkippedRow(problem.reason)
            if "columns" not in problem.reason or not self._advises:
                raise
            if tuple(row) not in self._advice and len(self._advice) < SHAPE_CACHE_SIZE:
                self._advice[tuple(row)] = advise(problem.reason, row, self.state.sample, self.columns, self._parses)
            raise BadRow(problem.reason, f"{problem}{self._advice.get(tuple(row), '')}") from None

    def is_header(self, cells: list[str]) -> bool:
        return self.columns.is_header(cells)

    def prompt_and_answer(self, example: Example) -> tuple[str, str]:
        """Returns the text before the last trained answer, and that answer without its reasoning."""
        example = next(iter(example.answers.values())) if isinstance(example, Preference) else example
        if isinstance(example, Pair):
            return example.prompt, example.completion.rpartition(THINK_TAGS[1])[2]
        if not isinstance(example, Chat):
            return "", ""
        at = max(example.trained, default=len(example.messages))
        answers = [each["content"] or as_json(each.get("tool_calls")) for each in example.messages[at : at + 1]]
        return "\n".join(message["content"] for message in example.messages[:at]), "".join(answers)

    def _as_inherited(self, example: Supervised) -> Supervised:
        if self._style.inherited and isinstance(example, Chat) and example.trained:
            return self._style.as_inherited_pair(example)
        return example

    def _parses(self, row: Row, flags: Flags) -> bool:
        try:
            changes: dict[str, Any] = flags
            other = ExampleParser(replace(self._config, **changes), self._tokenizer, None, lambda note: None)
            other._advises = False
            other.state.sample = self.state.sample
            other.example(row)
        except (BadRow, UserError):
            return False
        return True

    def _example(self, row: Row) -> Example:
        row = self.columns.with_paths(row)
        shape = self.state.shape = self._shape_of(row)
        self.state.unused = set()
        if "winner" in shape.parts:
            candidates = [shape.parts["completion"], shape.parts["rejected"]]
            if not (winner := self.columns.winners.winner(row, shape.parts["winner"], candidates)):
                return SkippedRow("no winner" if is_empty(row[shape.parts["winner"]]) else "tie")
            if winner != candidates[0]:
                shape = replace(shape, parts=shape.parts | {"completion": winner, "rejected": candidates[0]})
        cells = {part: row[column] for part, column in shape.parts.items()}
        main = [cells.get(part) for part in ("input_ids", "prompt_ids", "text", "messages", "rejected", *RAW_PAIR)]
        self.state.has_images = any(not is_empty(parsed_if_structure(cell_at(row, path))) for path in shape.images)
        if (
            all(map(is_empty, main))
            and all(is_empty(row[name]) for name in shape.templated)
            and not self.state.has_images
        ):
            return self._without_empty_columns(row)
        if shape.name == "tokenized":
            return self._tokenized(shape, cells)
        may_be_chats = cells.keys() & {"text", "rejected", *RAW_PAIR}
        cells |= {part: _parse_chat(cells[part], shape.parts[part]) for part in may_be_chats}
        cells |= {part: template.render(row) for part, template in self.columns.templates.items()}
        if "rejected" in cells:
            cells = self._parse_preference_cells(row, shape, cells)
        for part in cells.keys() & {"completion", "rejected"}:
            cells[part] = self._json_as_text(cells[part], shape.parts.get(part, ""))
        if shape.name == "text" and not isinstance(cells["text"], list):
            text = cells["text"]
            self.state.unused |= shape.roles.keys() - {shape.parts["text"]}
            return self._text(text if isinstance(text, Iterator) else as_text(text, shape.parts["text"]))
        if shape.name == "chat" and as_truth(cells.get("weight")) is False:
            return SkippedRow("marked not to train")
        self.state.unused.update(filter(None, [shape.parts.get("weight")]))
        is_supervised = self._config.objective == "sft"
        if "rejected" in cells and not is_supervised:
            return self._preference_pair(row, shape, cells)
        if "rejected" in cells:
            self._note("The objective is sft, so the rejected answers are not used")
        if self._config.label_column and "verdict" in cells and is_empty(cells["verdict"]):
            return SkippedRow("no label")
        if (is_good := self._verdict(shape, cells)) is None:
            self.state.unused.update(filter(None, [shape.parts.get("verdict")]))
        elif self._config.column_order == "trl" and self._config.objective == "auto" and not self._config.label_column:
            cause = f"its {shape.parts['verdict']} marks the answer as good or bad, which makes it preference data."
            raise BadRow("labelled answer columns", cause)
        elif not is_supervised:
            answer = self._answer(row, shape, cells)
            answer = preferences.last_turn_only(answer) if isinstance(answer, Chat) else answer
            return Preference({Side.CHOSEN if is_good else Side.REJECTED: answer})
        elif not is_good:
            return SkippedRow("marked bad")
        if shape.name == "whole" and not holds_messages(cells["completion"]):
            return self._text(as_text(cells["completion"], self._name_of("completion", shape)))
        return self._answer(row, shape, cells)

    def _json_as_text(self, answer: Any, column: str) -> Any:
        """Serializes an object or a list as JSON. An empty value stays blank if its column holds texts or chats."""
        if not isinstance(answer, list | dict) or is_a_chat(answer):
            return answer
        others = [] if answer else self.state.sample.values(column)[:1]
        is_blank = any(is_a_chat(other) or not isinstance(other, list | dict) for other in others)
        return answer if is_blank else as_json(answer)

    def _verdict(self, shape: RowShape, cells: Row) -> bool | None:
        cell = cells.get("verdict")
        is_explicit = bool(self._config.label_column)
        is_good = as_verdict(cell) if is_explicit else as_truth(cell)
        if is_good is None and (is_explicit or self._config.check_columns) and not is_empty(cell):
            column = shape.parts["verdict"]
            ignore = f"If it is a class, pass --ignore_columns {shell_word(column)}"
            fix = "A --filter can leave such rows out" if is_explicit else ignore
            raise BadColumn(f"{column} is {shown([cell])}, which is neither true nor false. {fix}.")
        return is_good

    def _parse_preference_cells(self, row: Row, shape: RowShape, cells: Row) -> Row:
        """Parses messages that are stored as text, and checks that the two answers have a prompt."""
        for part in cells.keys() & {"rejected", *RAW_PAIR}:
            cell = _parse_chat(_parse_message(cells[part]), self._name_of(part, shape))
            if part != "prompt" and isinstance(cell, dict) and holds_messages(cell.get("messages")):  # a whole example
                cells = cells | {"tools": cell["tools"]} if cell.get("tools") else cells
                cell = cell["messages"]
            cells = cells | {part: cell}
        answers: list[Any] = [cells.get("completion"), cells["rejected"]]
        if isinstance(cells.get("prompt"), list) and holds_messages(cells["prompt"]):
            return cells | {"prompt": preferences.without_the_answer(cells["prompt"], answers)}
        if shape.name == "whole" and all(isinstance(answer, str) and answer.strip() for answer in answers):
            others = {name: cell for name, cell in row.items() if name not in shape.roles}
            preferences.check_there_is_a_prompt(preferences.common_start(*answers), others)
        return cells

    def _preference_pair(self, row: Row, shape: RowShape, cells: Row) -> Preference[Supervised]:
        chosen = cells.get("completion")
        rejected = cells["rejected"]
        if shape.name == "whole" and not holds_messages(chosen):
            texts = [as_text(cells[part], self._name_of(part, shape)) for part in ("completion", "rejected")]
            prompt = preferences.common_start(*texts)
            cells = cells | {"prompt": prompt, "completion": texts[0][len(prompt) :]}
            cells["rejected"] = texts[1][len(prompt) :]
        good = self._answer(row, shape, cells)
        if shape.name == "chat":  # the chat's last turn is the chosen answer
            turns = _as_turns(rejected, "assistant")
            earlier = (
                [] if _opens_a_chat(turns) else preferences.before_the_answer(as_list(cells["messages"], "the chat"))
            )
            cells = cells | {"messages": earlier + turns}
        bad = self._answer(row, shape, cells, "rejected")
        if isinstance(good, Chat) != isinstance(bad, Chat):
            raise BadRow("bad message", "one answer is a text and the other a list of messages.")
        if isinstance(good, Chat) and isinstance(bad, Chat):
            others = [row.get(column) for column in shape.images if plain_name(column) in REJECTED_IMAGES]
            good, bad = preferences.paired_chats(good, bad, not all(map(is_empty, others)))
        return Preference({Side.CHOSEN: good, Side.REJECTED: bad})

    def _tokenized(self, shape: RowShape, cells: Row) -> Example:
        is_good = self._verdict(shape, cells) if self._config.label_column else cells.get("verdict")
        if not isinstance(is_good, bool):
            self.state.unused.update(filter(None, [shape.parts.get("verdict")]))
        elif self._config.objective != "sft":
            return Preference({Side.CHOSEN if is_good else Side.REJECTED: _tokenized(cells)})
        elif not is_good:
            return SkippedRow("marked bad")
        if "prompt_ids" not in cells:
            return _tokenized(cells)
        prompt, *answers = (_integers(cells, name) for name in TOKENIZED_PAIR)
        good, bad = (Tokens("tokenized", prompt + answer, [IGNORED] * len(prompt) + answer) for answer in answers)
        return good if self._config.objective == "sft" else Preference({Side.CHOSEN: good, Side.REJECTED: bad})

    def _name_of(self, part: str, shape: RowShape) -> str:
        template = self.columns.templates.get(part)
        return f"--{template.flag}" if template else shape.parts.get(part, "the prompt")

    def _answer(self, row: Row, shape: RowShape, cells: Row, part: str = "completion") -> Pair | Chat:
        """Parses the row with the column of `part` as its answer."""
        if (template := self.columns.templates.get(part)) and all(
            is_empty(row[column]) and not isinstance(row[column], list | dict) for column in template.columns_in(row)
        ):
            raise BadRow("blank answer", f"the cells that --{template.flag} reads are blank.")
        extra = ExtraColumns.of(row, shape, cells.get("completion"), self._config.check_columns)
        extra = extra if "tools" in shape.parts else replace(extra, tools=cells.get("tools"))
        cells = cells | {"completion": cells.get(part)}
        self.state.unused |= extra.unused
        if shape.name == "whole" and holds_messages(cells["completion"]):
            return self._chat(as_list(cells["completion"], "the chat"), extra)
        if shape.name in ("chat", "text"):
            turns = cells.get("messages", cells.get("text"))
            if isinstance(turns, str) and turns.strip()[:1] not in "[{":
                raise BadRow("bad message", "the chat is one text instead of a list of messages. Split it into turns.")
            turns = as_list(turns, "the chat")
            if turns and role_of(turns[-1]) == "user" and not is_empty(cells["completion"]):
                turns = turns + _as_turns(cells["completion"], "assistant")
            elif "completion" in shape.parts:
                self.state.unused.add(shape.parts["completion"])
            return self._chat(turns, extra)
        prompt = cells.setdefault("prompt", "")
        if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI's preference rows
            cells["prompt"] = prompt["messages"]
            extra = replace(extra, tools=prompt.get("tools") or extra.tools)
        if holds_messages(cells["prompt"]) or holds_messages(cells["completion"]):
            prompt = _as_turns(cells["prompt"], "user")
            completion = _as_turns(cells["completion"], "assistant")
            prompt = [] if _opens_a_chat(completion) else prompt
            return self._chat(prompt + completion, extra, context=len(prompt))
        return self._pair(shape, cells, extra, part)

    def _without_empty_columns(self, row: Row) -> Example:
        """Parses a row without its empty columns, which come from joining data of several shapes."""
        filled = {column: value for column, value in row.items() if not is_empty(value)}
        try:
            self._shape_of(filled)
        except BadRow:
            return SkippedRow("empty")
        return self._example(filled) if len(filled) < len(row) else SkippedRow("empty")

    def _shape_of(self, row: Row) -> RowShape:
        """Decides the roles once for each set of columns, so that all rows with those columns are read alike."""
        key = (*row, *self.state.sample.images)  # a column may be empty until long after the first rows
        shape = self._shapes.get(key) or or_bad_row(self.columns.shape_of, row, self.state.sample)
        if len(self._shapes) < SHAPE_CACHE_SIZE:
            self._shapes[key] = shape
        if isinstance(shape, BadRow):
            raise BadColumn(str(shape)) if isinstance(shape, BadColumn) else BadRow(shape.reason, str(shape))
        return shape

    def _chat(self, turns: list[Any], extra: ExtraColumns, context: int = 0) -> Chat:
        if (style := self._config.prompt_format) in ("raw", "alpaca"):
            raise UserError(
                f"--prompt_format {style} is for a prompt and a completion, and this is a chat.", "Remove it."
            )
        is_strict = self._config.column_order != "trl"
        chat = read_chat(extra.history + turns, extra.tools, extra.system, len(extra.history) + context, is_strict)
        extra.add_to(chat)
        before = chat.messages[: max(chat.trained, default=0)]
        if before and not self.state.has_images and not any(message["content"].strip() for message in before):
            raise BadRow("blank prompt", "the user's message is blank, so nothing asks for the answer.")
        return replace(chat, kwargs=self._kwargs | extra.kwargs)

    def _pair(self, shape: RowShape, cells: Row, extra: ExtraColumns, answer: str) -> Pair | Chat:
        names = {"prompt": self._name_of("prompt", shape), "completion": self._name_of(answer, shape)}
        if is_empty(cells["completion"]):
            cause = "null" if cells["completion"] is None else "blank"
            raise BadRow("blank answer", f"{names['completion']} is {cause}, so there is no answer to train on.")
        if isinstance(cells["prompt"], list | dict):
            kind = "a list" if isinstance(cells["prompt"], list) else "an object"
            fix = "A dotted --prompt_column picks a part of it, and a --prompt_template joins its parts."
            raise BadRow("not text", f"{names['prompt']} is {kind}. {fix}")
        prompt, completion = (as_text(cells[part], names[part]) for part in RAW_PAIR)
        has_images = self.state.has_images or bool(self._config.check_columns and INLINE_IMAGE.search(prompt))
        is_among_images = any(path in self.state.sample.images for path in shape.images)  # all rows get one format
        style = self._style.of_pair(shape, bool(extra.tools), has_images or is_among_images)
        if style in ("chat", "raw") and self._config.prompt_format in ("auto", "chat") and not has_images:
            is_alone = extra.around(prompt) == prompt and not (extra.system or extra.history or extra.tools)
            if is_alone and not extra.reasoning and (pair := self._style.as_rendered_pair(prompt, completion)):
                return replace(pair, is_common_start=shape.name == "whole")
        if style != "raw" and not has_images and not extra.around(prompt).strip():
            raise BadRow("blank prompt", f"{names['prompt']} is blank, so nothing asks for the answer.")
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        if style not in USER_TURNS:
            if not is_empty(extra.system):
                self._note(f"The column {shape.parts['system']} is the system prompt")
            return self._chat(turns, extra, context=1)
        if extra.tools or (style in FORMATS_WITH_INPUT and (extra.history or not is_empty(extra.system))):
            columns = shlex.join(shape.parts[part] for part in ("system", "history", "tools") if part in shape.parts)
            raise UserError(
                f"The prompt format {style} has no place for some columns.",
                f"Pass --prompt_format chat, or --ignore_columns {columns}",
            )
        if style not in FORMATS_WITH_INPUT:
            messages = [{"role": "user", "content": extra.around(prompt)}]
            if extra.history or extra.system:
                earlier = [*extra.history, *messages]
                messages = read_chat(earlier, system=extra.system, context=len(earlier)).messages
        else:
            given = [{"role": "system", "content": extra.around("")}]
            messages = [*(given if given[0]["content"] or shape.contexts else []), turns[0]]
        if extra.reasoning and extra.reasoning not in completion:
            completion = THINK_TAGS[0] + extra.reasoning + THINK_TAGS[1] + completion
        is_bare = style == "raw" and len(messages) == 1
        end = getattr(self._tokenizer, "eos_token", "")
        marker = self._style.inherited.marker if self._style.inherited else ""
        prompt = messages[0]["content"] if is_bare else format_prompt(style, messages, end, marker)
        return Pair(style, prompt, completion, is_common_start=shape.name == "whole")

    def _text(self, text: str | Iterator[str]) -> Pair | PlainText:
        if not self._marker:
            if self._config.train_on in ("completion", "last_turn"):
                raise UserError("Plain text has no completion for --train_on to find.", "Pass a --response_template.")
            return PlainText(text)
        text = text if isinstance(text, str) else _join_within_limit(text)
        # A shell passes a line break as a literal backslash and n.
        marker = self._marker if self._marker in text else self._marker.replace("\\n", "\n")
        if marker not in text:
            if self._preset:
                return Pair("guanaco", text, "")
            raise BadRow("no response template", f"the text lacks the --response_template {self._marker!r}.")
        before, _, after = (text.rpartition if self._config.train_on == "last_turn" else text.partition)(marker)
        if not after.strip():
            raise BadRow("blank answer", "nothing follows the --response_template, so the answer is blank.")
        return Pair("response" if self._config.response_template else "guanaco", before + marker, after)


def _parse_chat(cell: Any, name: str) -> Any:
    """Parses a chat that a table holds as text."""
    if not isinstance(cell, str) or not CHAT_AS_TEXT.match(cell):
        return cell
    return as_list(cell, name)


def _parse_message(cell: Any) -> Any:
    """Parses a message stored as text, or OpenAI's object with `messages`. Any other JSON stays an answer."""
    if isinstance(cell, str) and ONE_MESSAGE_AS_TEXT.match(cell):
        with suppress(BadRow):
            parsed = as_structure(cell, "a cell")
            if not isinstance(parsed, dict):
                return cell
            is_a_message = role_of(parsed) and not parsed.keys().isdisjoint((*CONTENT_KEYS, *CALL_KEYS))
            if is_a_message or holds_messages(parsed.get("messages")):
                return parsed
    return cell


def _as_turns(cell: Any, role: str) -> list[Any]:
    return as_list(cell, role) if holds_messages(cell) else [{"role": role, "content": cell}]


def _opens_a_chat(turns: list[Any]) -> bool:
    """Returns whether the turns include the prompt, as the `chosen` column of preference data may."""
    return role_of(turns[0]) in ("system", "user")


def _join_within_limit(parts: Iterator[str]) -> str:
    held = []
    size = 0
    for part in parts:
        held.append(part)
        if (size := size + len(part)) > MAX_CHARACTERS:
            raise too_long()
    return "".join(held)


def _tokenized(cells: Row) -> Tokens:
    ids = _integers(cells, "input_ids")
    lists = {name: _integers(cells, name) for name in MASKS if cells.get(name) not in (None, "")}
    for name, values in lists.items():
        if len(values) != len(ids):
            raise BadRow("bad tokens", f"{len(ids)} input_ids but {len(values)} {name}. Give one for each token.")
    labels = lists.get("labels", ids)
    for mask in (lists[name] for name in MASKS[2:] if name in lists and "labels" not in lists):
        labels = [label if on else IGNORED for label, on in zip(labels, mask, strict=True)]
    if attended := lists.get("attention_mask"):  # drop the padding, because a micro-batch has none
        ids, labels = list(compress(ids, attended)), list(compress(labels, attended))
    return Tokens("tokenized", ids, labels)


def _integers(cells: Row, name: str) -> list[int]:
    values = as_list(cells[name], name)
    if not set(map(type, values)) <= ({int} if name.endswith(("_ids", "labels")) else {int, bool}):
        raise BadRow("bad tokens", f"{name} must be a list of whole numbers.")
    return values
