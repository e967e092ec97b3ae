"""Suggests the flags that would settle how a row's columns are read. Only those that work on the row are named."""

import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from fsdpqlora.data.chat.messages import holds_messages
from fsdpqlora.data.formats.columns import (
    COMPLETIONS,
    CONTEXTS,
    EXTRA_COLUMNS,
    INPUTS,
    LABEL,
    ONE_OPTION,
    PROMPTS,
    labels_beside_text,
    options_among,
)
from fsdpqlora.data.readers.rows import BOOKKEEPING, Row, is_empty, plain_name

Flags = dict[str, str]
Way = tuple[Flags, str]  # with what they do
ANSWER_LIKE = re.compile(
    r"(correct|answer|gold|summary|highlights|translation).*|.*_(answer|response|output|solution)|cop"
)
TEXT_LIKE = ("content", "body", "code", "raw_content")
ONE_OF_TWO_ANSWERS = re.compile(r"(output|response|answer|completion)_?[0-2abjk]")
VERDICTS = ("label", "winner", "preference", "preferred", "better")
NOT_ASKED = ("exp", "test", "entry_point", "level", "subject", "difficulty")  # beside a question, no part of it
MAX_SUGGESTIONS = 3


def advise(reason: str, row: Row, works: Callable[[Row, Flags], bool]) -> str:
    ways = [
        f"{' '.join(f'--{flag} {shlex.quote(value)}' for flag, value in flags.items())} {effect}"
        for flags, effect in _ways(reason, row)
        if works(row, flags)
    ]
    if ways:
        return f" Pass {', or '.join(ways[:MAX_SUGGESTIONS])}."
    if reason == "columns of one message":
        return " Make a row of each conversation, with its turns in a list under messages."
    return _on_nesting(row, works) if reason == "unknown columns" else ""


def _ways(reason: str, row: Row) -> Iterator[Way]:
    columns = {plain_name(column): column for column, cell in row.items() if not is_empty(cell)}
    if reason == "preference columns":
        yield {"objective": "sft"}, "to train on the good answers alone"
        yield {"objective": "dpo"}, "to tune on both"
    elif reason == "labelled answer columns":
        yield {"objective": "sft"}, "to train on the good answers alone"
        yield {"objective": "kto"}, "to tune on all"
        if verdict := next((columns[name] for name in EXTRA_COLUMNS["verdict"] if name in columns), None):
            yield {"ignore_columns": verdict}, "if that says nothing of the answer"
    elif reason == "labelled columns":
        labels = [columns[name] for name in labels_beside_text(list(map(plain_name, row))) if name in columns]
        label = min(labels, key=lambda label: not isinstance(row[label], str), default=None)
        if label and "text" in columns:
            yield _as_pair(row, [columns["text"]], label), "to train the label as the answer"
    elif reason in ("unknown columns", "ambiguous columns"):
        answers = [columns[name] for name in COMPLETIONS if name in columns]
        chats = [column for column in columns.values() if isinstance(row[column], list) and holds_messages(row[column])]
        for chat in chats:
            if answers and answers[0] != chat:
                yield {"prompt_column": chat, "completion_column": answers[0]}, "if that is the answer"
            else:
                yield {"text_column": chat}, "to train on that chat"
        if not chats:
            yield from _pairs(row, columns)
        for name in [name for name in TEXT_LIKE if name in columns][:1]:
            yield {"text_column": columns[name]}, "to train on that as plain text"
    if reason in ("labelled columns", "ambiguous columns") and "text" in columns:
        yield {"text_column": columns["text"]}, "to train on the text alone"


def _pairs(row: Row, columns: dict[str, str]) -> Iterator[Way]:
    names = [name for name in columns if not BOOKKEEPING.fullmatch(name) or name in ("source", "title")]
    answers = list(filter(ONE_OF_TWO_ANSWERS.fullmatch, names))
    options = list(options_among(names).values())
    is_preference = len(answers) == 2 and len(options) <= 2
    if not is_preference:
        names = [name for name in names if name not in options]
        answers = [name for name in COMPLETIONS if name in names]
        answers = answers or list(filter(ANSWER_LIKE.fullmatch, names)) or list(filter(LABEL.fullmatch, names))
    others = [name for name in names if name not in answers and name not in EXTRA_COLUMNS["reasoning"]]
    asking = [name for name in (*PROMPTS, *INPUTS) if name in others]
    texts = [name for name in others if isinstance(row[columns[name]], str)]
    if not answers and len(texts) == 2:
        answers = [name for name in texts if name not in (*asking, *CONTEXTS)][-1:]
        answers = [] if texts[0] in TEXT_LIKE else answers
    given = [name for name in others if name in (*CONTEXTS, "text") and name not in answers]
    unknown = [
        name
        for name in others
        if name not in (*answers, *given, *asking, *EXTRA_COLUMNS["options"], *EXTRA_COLUMNS["system"])
    ]
    given += [
        name
        for name in unknown
        if isinstance(row[columns[name]], str) and not LABEL.fullmatch(name) and not (asking and name in NOT_ASKED)
    ]
    listed = [name for name in others if name in EXTRA_COLUMNS["options"]] + ([] if is_preference else options)
    shown = [columns[name] for name in (*given, *asking, *listed)]
    if is_preference and shown and (verdict := next((name for name in names if name in VERDICTS), None)):
        first, second = sorted(answers)
        names_first = f'{verdict} | lower in ["{first[-1]}", "{first}"]'
        flags = {
            "prompt_template": _prompt(row, shown),
            "chosen_template": f"{{{{ {first} if {names_first} else {second} }}}}",
            "rejected_template": f"{{{{ {second} if {names_first} else {first} }}}}",
        }
        yield flags, f"to tune on the preferences, if {verdict} names the better answer"
    elif is_preference and shown:
        first, second = (columns[name] for name in sorted(answers))
        flags = {"prompt_template": _prompt(row, shown), "chosen_column": first, "rejected_column": second}
        yield flags, f"to tune on the preferences, if {first} is always the better answer"
    if not shown:
        return
    for answer in answers[:2]:
        effect = "if that is always the better answer" if is_preference else "if that is the answer"
        yield _as_pair(row, shown, columns[answer]), effect


def _as_pair(row: Row, shown: list[str], answer: str) -> Flags:
    if len(shown) == 1 and not any(isinstance(row[column], list | dict) for column in (*shown, answer)):
        return {"prompt_column": shown[0], "completion_column": answer}
    return {
        "prompt_template": _prompt(row, shown, row[answer]),
        "completion_template": _printing(answer, row[answer], ", "),
    }


def _prompt(row: Row, shown: list[str], answer: Any = None) -> str:
    parts = []
    for column in shown:
        if (option := ONE_OPTION.fullmatch(plain_name(column))) and options_among(list(map(plain_name, shown))):
            parts.append(f"{(option[1] or option[2]).upper()}. {_printing(column, row[column], ', ')}")
        elif plain_name(column) in EXTRA_COLUMNS["options"] and not str(answer).isdigit():
            parts.append(f"{{{{ {plain_name(column)} | as_options }}}}")
        else:
            parts.append(_printing(column, row[column], "\\n"))
    return "\\n\\n".join(parts)


def _printing(column: str, cell: Any, separator: str) -> str:
    name = plain_name(column) if plain_name(column).isidentifier() else f"row[{column!r}]"
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):  # as SQuAD's answers, and ARC's choices
        if "label" not in cell:
            return f"{{{{ {name}.text[0] }}}}"
        name = f"{name}.text"
        cell = cell["text"]
    if isinstance(cell, list) and not any(isinstance(item, list | dict) for item in cell):
        return f'{{{{ {name} | join("{separator}") }}}}'
    return f"{{{{ {name} }}}}"


def _on_nesting(row: Row, works: Callable[[Row, Flags], bool]) -> str:
    for column, cell in row.items():
        inner = cell[0] if isinstance(cell, list) and cell else cell
        if not isinstance(inner, dict):
            continue
        cause = f" {', '.join(list(inner)[:6])} are nested in {column}. Flatten the data so that each row has"
        flat = {name: value for name, value in (row | inner).items() if name != column}
        if not str(column).isidentifier() or not works(flat, {}):
            return f"{cause} a prompt and its answer itself."
        each = "[]" if isinstance(cell, list) else ""
        return f"{cause} them itself, as in: jq -c '. + .{column}{each} | del(.{column})' FILE > flat.jsonl"
    return ""
