"""What in a row of each shape is context, and what is target."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..config import Config
from ..errors import UserError
from .chats import Chat, as_list, read_chat
from .columns import MASKS, ColumnFlags, Shape
from .rows import IGNORED, MAX_CHARACTERS, BadRow, Row, as_text, is_empty, plain_name, too_long

GUANACO_MARKER = "### Assistant: "
SHAPES_REMEMBERED = 1024
CHAT_AS_TEXT = re.compile(
    r"""\[\s*\{(?=.*["'](role|from)["']:\s*["'](user|human|system|assistant|gpt)["']).*\}\s*\]\Z""", re.S
)
RAW_PAIR = ("prompt", "completion")


@dataclass(frozen=True)
class Text:
    format: str
    prompt: str
    completion: str


@dataclass(frozen=True)
class Prose:
    """All targets, and made into windows where other rows are cut."""

    text: str | Iterator[str]


@dataclass(frozen=True)
class Tokens:
    format: str
    input_ids: list[int]
    labels: list[int]  # unshifted, IGNORED where there is no target


Example = Text | Prose | Chat | Tokens


class Formats:
    def __init__(self, config: Config, preset: str | None, note: Callable[[str], None]) -> None:
        self._note = note
        self.flags, self.unused = ColumnFlags.of(config), set[str]()
        self._config, self._shapes = config, dict[tuple[str, ...], Shape]()
        self._preset = preset if self.flags == ColumnFlags(None, None, None) else None
        self._marker = config.response_template or (GUANACO_MARKER if self._preset == "guanaco" else None)

    def example(self, row: Any) -> Example:
        """Each row is recognised by itself, so the files of a folder may differ in shape."""
        if isinstance(row, list) and isinstance(row[0], dict):
            row = {"messages": row}
        if not isinstance(row, dict):
            raise BadRow("not an object", "the row is not a JSON object.")
        shape, columns = self._shapes.get(tuple(row)) or self._learn(row)
        cells = {part: row[column] for part, column in columns.items()}
        if all(map(is_empty, cells.values())):
            return self._among_the_other_columns(row)
        if any(isinstance(cell, str) and CHAT_AS_TEXT.match(cell) for cell in map(cells.get, ("text", "prompt"))):
            cells |= {part: _parsed(cells[part], columns[part]) for part in cells.keys() & {"text", *RAW_PAIR}}
        if shape == "tokenized":
            return _tokenized(cells)
        if shape == "text" and not isinstance(cells["text"], list):
            text = cells["text"]
            return self._text(text if isinstance(text, Iterator) else as_text(text, columns["text"]))
        if shape in ("chat", "text"):
            return self._chat(as_list(cells.get("messages", cells.get("text")), "the chat"), cells)
        if any(_holds_messages(cells[part]) for part in ("prompt", "completion")):
            prompt, completion = (
                cells[part] if _holds_messages(cells[part]) else [{"role": role, "content": cells[part]}]
                for part, role in (("prompt", "user"), ("completion", "assistant"))
            )
            prompt = [] if _opens_a_chat(completion) else prompt
            return self._chat(prompt + completion, cells, context=len(prompt))
        return self._pair(shape, cells, columns)

    def _among_the_other_columns(self, row: Row) -> Example:
        """Where data of several shapes was joined, each row has empty columns of the other shapes."""
        filled = {column: value for column, value in row.items() if not is_empty(value)}
        try:
            self.flags.shape_of(filled)
        except BadRow:
            return Tokens("empty", [], [])
        return self.example(filled)

    def _learn(self, row: Row) -> Shape:
        shape = self.flags.shape_of(row)
        if len(self._shapes) < SHAPES_REMEMBERED:
            self._shapes[tuple(row)] = shape
            self.unused |= {str(column) for column in row if column not in shape[1].values()}
        return shape

    def _chat(self, turns: list[Any], cells: Row, context: int = 0) -> Chat:
        if self._config.prompt_format == "raw":
            raise UserError("--prompt_format raw joins a prompt and a completion, and this is a chat. Leave it out.")
        return read_chat(turns, cells.get("tools"), cells.get("system"), context)

    def _pair(self, shape: str, cells: Row, columns: dict[str, str]) -> Text | Chat:
        prompt, completion = (as_text(cells[part], columns[part]) for part in ("prompt", "completion"))
        given, context = (
            "" if cells.get(part) is None else as_text(cells[part], columns[part]) for part in ("input", "context")
        )
        style: str = self._config.prompt_format
        if style == "auto" and (shape in WORDINGS or self._preset == "question"):
            style = self._preset or shape
        elif style == "auto" and (plain_name(columns["prompt"]), plain_name(columns["completion"])) == RAW_PAIR:
            style = "raw"
        if style in (*WORDINGS, "raw"):
            self.unused |= {columns[part] for part in ("system", "tools") if part in columns}
        if style in WORDINGS:
            return Text(style, WORDINGS[style](prompt, given or context, "context" in cells), completion)
        prompt = "\n\n".join(filter(None, (context, prompt, given)))
        if style == "raw":
            return Text(style, prompt, completion)
        if isinstance(tools := cells.get("tools"), str) and not tools.lstrip().startswith(("[", "{")):
            self.unused.add(columns["tools"])  # hammers, and not functions
            cells = cells | {"tools": None}
        if not is_empty(cells.get("system")):
            self._note(f"The column {columns['system']} is the system prompt")
        return self._chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}], cells, 1)

    def _text(self, text: str | Iterator[str]) -> Text | Prose:
        if not self._marker:
            if self._config.train_on in ("completion", "last_turn"):
                raise UserError("Plain text has no completion for --train_on to find. Give a --response_template.")
            return Prose(text)
        text = text if isinstance(text, str) else _joined(text)
        marker = self._marker if self._marker in text else self._marker.replace("\\n", "\n")  # as a shell passes it
        if marker not in text:
            if self._preset:
                return Text("guanaco", text, "")
            raise BadRow("no response template", f"the text lacks the --response_template {self._marker!r}.")
        before, _, after = (text.rpartition if self._config.train_on == "last_turn" else text.partition)(marker)
        return Text("response" if self._config.response_template else "guanaco", before + marker, after)


def _alpaca(request: str, context: str, has_context: bool) -> str:
    return (
        "Below is an instruction that describes a task"
        + (", paired with an input that provides further context" if context else "")
        + ". Write a response that appropriately completes the request.\n\n"
        + f"### Instruction:\n{request}\n\n"
        + (f"### Input:\n{context}\n\n" if context else "")
        + "### Response:"
    )


def _question(request: str, context: str, has_context: bool) -> str:
    return f"###Context:\n{context}\n" * has_context + f"###Question:\n{request}\n###Answer:\n"


# By shape or preset. Stanford Alpaca's and fsdp_qlora's are to the letter: models trained on them are asked with them.
WORDINGS = {"alpaca": _alpaca, "question": _question}


def _parsed(cell: Any, name: str) -> Any:
    """A table holds a chat as text."""
    return as_list(cell, name) if isinstance(cell, str) and CHAT_AS_TEXT.match(cell) else cell


def _holds_messages(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict)


def _opens_a_chat(messages: list[Row]) -> bool:
    """Preference data repeats the prompt in its `chosen` column."""
    return messages[0].get("role", messages[0].get("from")) in ("system", "user", "human")


def _joined(parts: Iterator[str]) -> str:
    held, size = [], 0
    for part in parts:
        held.append(part)
        if (size := size + len(part)) > MAX_CHARACTERS:
            raise too_long()
    return "".join(held)


def _tokenized(cells: Row) -> Tokens:
    ids = _whole_numbers(cells, "input_ids")
    lists = {name: _whole_numbers(cells, name) for name in MASKS if cells.get(name) not in (None, "")}
    for name, values in lists.items():
        if len(values) != len(ids):
            raise BadRow("bad tokens", f"{len(ids)} input_ids but {len(values)} {name}. Give one for each token.")
    tokens = Tokens("tokenized", ids, lists.get("labels", ids))
    for mask in (lists[name] for name in MASKS[2:] if name in lists and "labels" not in lists):
        tokens = replace(
            tokens, labels=[label if on else IGNORED for label, on in zip(tokens.labels, mask, strict=True)]
        )
    kept = [i for i, attended in enumerate(lists.get("attention_mask", ())) if attended]  # a batch has no padding
    if "attention_mask" in lists:
        tokens = Tokens("tokenized", [ids[i] for i in kept], [tokens.labels[i] for i in kept])
    return tokens


def _whole_numbers(cells: Row, name: str) -> list[int]:
    values = as_list(cells[name], name)
    if not set(map(type, values)) <= ({int} if name in ("input_ids", "labels") else {int, bool}):
        raise BadRow("bad tokens", f"{name} must be a list of whole numbers.")
    return values
