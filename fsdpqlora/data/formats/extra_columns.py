"""Reads the columns beside a row's prompt and answer that bear on the answer, and decides where each goes."""

import re
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase, digits
from typing import Any

from fsdpqlora.data.chat.messages import Chat, holds_messages
from fsdpqlora.data.formats.row_shape import RowShape
from fsdpqlora.data.readers.rows import BadRow, Row, as_json, as_structure, as_text, first_of, is_empty, plain_name

LABEL = re.compile(r"\s*\(?([A-Za-z0-9])\s?[).:](?!\d)")
SWITCH = re.compile(r"on|off|true|false|yes|no|none|low|medium|high|[01]", re.I)  # a reasoning column may be only that
REPEATED_FROM = 40  # characters. A shorter text may stand in the prompt by chance


@dataclass(frozen=True)
class ExtraColumns:
    system: Any
    tools: Any
    kwargs: Row
    history: list[Any]
    before: list[str]  # the question: its contexts
    after: list[str]  # its input, and its options
    reasoning: str
    unused: set[str]

    @classmethod
    def of(cls, row: Row, shape: RowShape, answer: Any) -> "ExtraColumns":
        cells = {part: first_of(row, column, *shape.spares.get(part, ())) for part, column in shape.parts.items()}
        cells = {part: cell for part, cell in cells.items() if not is_empty(cell)}
        unused = set()
        if "media" in cells:
            column = shape.parts["media"]
            raise BadRow(
                "not text", f"it has {column}, and only text is trained. --ignore_columns {column} does without."
            )
        reasoning = _as_prose(cells.get("reasoning")).strip()
        if SWITCH.fullmatch(reasoning):
            unused.add(shape.parts["reasoning"])
            reasoning = ""
        tools = cells.get("tools")
        if isinstance(tools, str) and not tools.lstrip().startswith(("[", "{")):
            unused.add(shape.parts["tools"])  # hammers, and not functions
            tools = None
        kwargs = as_structure(cells.get("kwargs", {}), "chat_template_kwargs")
        if not isinstance(kwargs, dict):
            raise BadRow("bad kwargs", "chat_template_kwargs must be a JSON object.")
        contexts = [row[column] for column in shape.contexts]
        inputs = [cells.get("input")]
        asked = _as_prose(cells.get("prompt", cells.get("messages"))).strip()
        for column in shape.questions:
            if (
                (text := _as_prose(row[column]).strip()) in asked
                or as_json(text)[1:-1] in asked
                or (asked and asked in text)
            ):
                unused.add(column)
            else:
                (contexts if plain_name(column) == "instruction" else inputs).append(row[column])
        history = _parse_cell(cells.get("history", []))
        is_a_chat = isinstance(history, list) and all(isinstance(turn, list | dict) for turn in history)
        if not is_a_chat:  # a patient's history, say
            contexts.insert(0, history)
            history = []
        options = {label: row[column] for label, column in shape.options.items()} or cells.get("options")
        return cls(
            system=cells.get("system"),
            tools=None if is_empty(_parse_cell(tools)) else tools,
            kwargs={name: value for name, value in kwargs.items() if value is not None},
            history=history + [turn for context in contexts if _is_a_chat(context) for turn in context],
            before=[_as_prose(context) for context in contexts if not _is_a_chat(context)],
            after=[*map(_as_prose, inputs), listed_options(options, answer)],
            reasoning=reasoning,
            unused=unused,
        )

    def around(self, question: str) -> str:
        return "\n\n".join(filter(None, [*_new(self.before, question), question, *_new(self.after, question)]))

    def add_to(self, chat: Chat) -> None:
        """Puts the columns around the question of the first trained answer, and the reasoning into the last."""
        if not (trained := chat.trained):
            return
        if any(self.before) or any(self.after):
            said = "\n".join(message["content"] for message in chat.messages[: trained[0]])
            asking = [message for message in chat.messages[: trained[0]] if message["role"] == "user"]
            if not asking:
                raise BadRow("bad message", "the chat has no question for its context, input or options to go with.")
            question = asking[-1]["content"]
            parts = [*_new(self.before, question, said), question, *_new(self.after, question, said)]
            asking[-1]["content"] = "\n\n".join(filter(None, parts))
        answer = chat.messages[trained[-1]]
        if "reasoning" not in answer and any(_new([self.reasoning], answer["content"])):
            answer["reasoning"] = self.reasoning


def _new(texts: list[str], question: str, said: str = "") -> list[str]:
    """Returns the texts that the row does not have already."""

    def is_repeated(text: str) -> bool:
        return len(text) >= REPEATED_FROM and (text in question or text in said)

    return [text for text in texts if not is_repeated(text.strip())]


def _is_a_chat(cell: Any) -> bool:
    return isinstance(cell, list) and holds_messages(cell)


def _as_prose(cell: Any) -> str:
    if is_empty(cell):
        return ""
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return "\n\n".join(cell)
    return as_json(cell) if isinstance(cell, list | dict) else as_text(cell, "a cell")


def listed_options(options: Any, answer: Any = None) -> str:
    """Lists options, one on each line.

    They get letters unless the answer is a number, which may count from 0 or from 1.
    """
    options = _parse_cell(options)
    if isinstance(options, dict) and isinstance(options.get("text"), list):  # as ARC has them
        labels = options.get("label")
        options = dict(zip(labels, options["text"], strict=False)) if isinstance(labels, list) else options["text"]
    if isinstance(options, dict):
        return "\n".join(f"{label}. {_as_prose(option)}" for label, option in options.items() if not is_empty(option))
    if not isinstance(options, list):
        return _as_prose(options)
    texts = list(map(_as_prose, options))
    own = "".join(found[1].upper() if found else "?" for found in map(LABEL.match, texts))
    has_labels = any(series.startswith(own) for series in (ascii_uppercase, digits, digits[1:]))
    if has_labels or str(answer).strip().isdigit() or len(texts) > len(ascii_uppercase):
        return "\n".join(texts)
    return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False))


def _parse_cell(cell: Any) -> Any:
    """Parses a list or an object that a table holds as text, and leaves any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(BadRow):
            return as_structure(cell, "a cell")
    return cell
