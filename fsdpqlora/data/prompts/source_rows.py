"""Finds, for each prompt of a dataset's row, the columns and messages that a user's metric or reward gets."""

from collections.abc import Iterator
from typing import Any

from fsdpqlora.data.chat.messages import Chat, holds_messages
from fsdpqlora.data.encode import Origin
from fsdpqlora.data.formats.examples import Pair, Preference
from fsdpqlora.data.images.marks import content_parts
from fsdpqlora.data.readers.cells import parsed_if_structure
from fsdpqlora.data.readers.rows import BadRow, Row, SourceRow


def cells_of(row: Any) -> Row:
    if isinstance(row, BadRow):
        return {}
    return row if isinstance(row, dict) else {"messages" if isinstance(row, list) else "text": row}


def source_rows(origin: Origin, train_on: str) -> Iterator[SourceRow]:
    """Yields one for each of the row's prompts in turn, and then repeats the last."""
    example = origin.example
    if isinstance(example, Preference):
        example = next(iter(example.answers.values()))
    prompts: list[list[Row]] = []
    if isinstance(example, Chat):
        turns = example.trained[-1:] if train_on == "last_turn" else example.trained
        prompts = [list(map(_as_in_trl, example.messages[:at])) for at in turns if at]
    elif isinstance(example, Pair):
        prompts = [[{"role": "user", "content": example.prompt}]]
    columns = {str(name): cell for name, cell in cells_of(origin.row).items()}
    is_chat = any(holds_messages(parsed_if_structure(cell)) for cell in columns.values())
    *earlier, last = (SourceRow(origin.place, columns, messages, is_chat) for messages in prompts or [[]])
    yield from earlier
    while True:
        yield last


def _as_in_trl(message: Row) -> Row:
    kept = {key: message[key] for key in ("role", "content", "name", "tool_calls", "tool_call_id") if key in message}
    if "images" in message:
        kept["content"] = content_parts(message)
    return kept | ({"reasoning_content": message["reasoning"]} if message.get("reasoning") else {})
