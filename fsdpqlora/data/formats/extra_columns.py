"""Reads a row's other columns, such as context, options and reasoning, and places them in the prompt or answer."""

import re
from dataclasses import dataclass
from typing import Any

from fsdpqlora.data.chat.messages import Chat, holds_messages
from fsdpqlora.data.columns.options import listed_options
from fsdpqlora.data.columns.row_shape import RowShape
from fsdpqlora.data.columns.values import is_a_reference, shown
from fsdpqlora.data.readers.cells import as_json, as_prose, as_structure, first_of, is_empty, parsed_if_structure
from fsdpqlora.data.readers.rows import BadRow, Row, plain_name
from fsdpqlora.system.shell import shell_word

REASONING_MODE = re.compile(r"on|off|true|false|yes|no|none|low|medium|high|[01]", re.I)  # a setting, and not text
SOURCE_COLUMNS = ("document", "article", "evidence")  # unused if a cell is only a file name or a link
MIN_REPEAT_LENGTH = 40  # characters. A shorter text may occur in the prompt by chance


def _not_text(column: str, cell: Any) -> BadRow:
    flag = f"--ignore_columns {shell_word(column)}"
    return BadRow(
        "not text", f"it has {column} ({shown([cell])}), and only text and images are trained. {flag} does without."
    )


@dataclass(frozen=True)
class ExtraColumns:
    system: Any
    tools: Any
    kwargs: Row
    history: list[Any]
    before: list[str]  # the texts before the question: its contexts
    after: list[str]  # the texts after the question: its input and its options
    reasoning: str
    unused: set[str]

    @classmethod
    def of(cls, row: Row, shape: RowShape, answer: Any, checks_values: bool) -> "ExtraColumns":
        cells = {part: first_of(row, column, *shape.spares.get(part, ())) for part, column in shape.parts.items()}
        cells = {part: cell for part, cell in cells.items() if not is_empty(cell)}
        unused = set()
        if "media" in cells:
            raise _not_text(shape.parts["media"], cells["media"])
        reasoning = as_prose(cells.get("reasoning")).strip()
        if REASONING_MODE.fullmatch(reasoning):
            unused.add(shape.parts["reasoning"])
            reasoning = ""
        tools = cells.get("tools")
        if isinstance(tools, str) and not tools.lstrip().startswith(("[", "{")):
            unused.add(shape.parts["tools"])  # the column is about physical tools, not functions
            tools = None
        kwargs = as_structure(cells.get("kwargs", {}), "chat_template_kwargs")
        if not isinstance(kwargs, dict):
            raise BadRow("bad kwargs", "chat_template_kwargs must be a JSON object.")
        sources = [column for column in shape.contexts if checks_values and plain_name(column) in SOURCE_COLUMNS]
        unused |= {column for column in sources if is_a_reference(row[column])}
        contexts = [row[column] for column in shape.contexts if column not in unused]
        inputs = [cells.get("input")]
        asked = as_prose(cells.get("prompt", cells.get("messages"))).strip()
        for column in shape.questions:
            text = as_prose(row[column]).strip()
            if text in asked or as_json(text)[1:-1] in asked or (asked and asked in text):
                unused.add(column)
            else:
                (contexts if plain_name(column) == "instruction" else inputs).append(row[column])
        history = parsed_if_structure(cells.get("history", []))
        is_a_chat = isinstance(history, list) and all(isinstance(turn, list | dict) for turn in history)
        if not is_a_chat:  # for example, a patient's history
            contexts.insert(0, history)
            history = []
        options = {label: row[column] for label, column in shape.options.items()} or cells.get("options")
        return cls(
            system=cells.get("system"),
            tools=None if is_empty(parsed_if_structure(tools)) else tools,
            kwargs={name: value for name, value in kwargs.items() if value is not None},
            history=history + [turn for context in contexts if _is_a_chat(context) for turn in context],
            before=[as_prose(context) for context in contexts if not _is_a_chat(context)],
            after=[*map(as_prose, inputs), listed_options(options, answer)],
            reasoning=reasoning,
            unused=unused,
        )

    def around(self, question: str, earlier: str = "") -> str:
        """Returns the question with the extra columns around it, except texts that it or `earlier` already has."""
        before, after = (_not_repeated(texts, question, earlier) for texts in (self.before, self.after))
        return "\n\n".join(filter(None, [*before, question, *after]))

    def add_to(self, chat: Chat) -> None:
        """Puts the columns around the question of the first trained answer, and the reasoning into the last."""
        if not (trained := chat.trained):
            return
        if any(self.before) or any(self.after):
            earlier = "\n".join(message["content"] for message in chat.messages[: trained[0]])
            asking = [message for message in chat.messages[: trained[0]] if message["role"] == "user"]
            if not asking:
                raise BadRow("bad message", "the chat has no question for its context, input or options to go with.")
            asking[-1]["content"] = self.around(asking[-1]["content"], earlier)
        answer = chat.messages[trained[-1]]
        if "reasoning" not in answer and any(_not_repeated([self.reasoning], answer["content"])):
            answer["reasoning"] = self.reasoning


def _not_repeated(texts: list[str], *existing: str) -> list[str]:
    def is_repeated(text: str) -> bool:
        return len(text) >= MIN_REPEAT_LENGTH and any(text in each for each in existing)

    return [text for text in texts if not is_repeated(text.strip())]


def _is_a_chat(cell: Any) -> bool:
    return isinstance(cell, list) and holds_messages(cell)
