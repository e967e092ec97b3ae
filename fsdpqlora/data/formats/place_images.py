"""Opens a row's images, and puts each into the message that it belongs to."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.columns.image_columns import image_cells
from fsdpqlora.data.columns.values import INLINE_IMAGE, shown
from fsdpqlora.data.document import Side
from fsdpqlora.data.formats.examples import Example, Pair, PlainText, Preference, Supervised
from fsdpqlora.data.images.image import Image
from fsdpqlora.data.images.marks import IMAGE_MARK
from fsdpqlora.data.images.reader import ImageReader
from fsdpqlora.data.readers.cells import is_empty
from fsdpqlora.data.readers.rows import BadRow, Row
from fsdpqlora.errors import counted
from fsdpqlora.system.shell import shell_word

TEXT_MARK = re.compile(r"\n?<image>\n?")  # LLaVA's data sets a mark off by a line break, which is up to the template
MAX_IMAGES = 256  # in one row

Reader = Callable[[], ImageReader | None]  # returns None if the model cannot see


def with_row_images(
    example: Example, row: Any, columns: list[str], reader: Reader, reads_marks: bool, reads_tags: bool
) -> Example:
    """With `reads_marks`, `<image>` stands for an image even in a row that has none. `reads_tags` is for `<img>`."""
    opened: dict[Any, Image] = {}  # a pair's two chats have the same images

    def placed(answer: Supervised, is_rejected: bool = False) -> Supervised:
        cells = image_cells(row, columns, is_rejected) if columns else {}
        if not isinstance(answer, Chat):
            _refuse_images(answer, cells, reads_tags)
            return answer
        return _place(_with_inline_images(answer) if reads_tags else answer, cells, reader, opened, reads_marks)

    if not isinstance(example, Preference):
        return placed(example)
    is_a_pair = len(example.answers) == 2
    return Preference(
        {side: placed(each, is_a_pair and side == Side.REJECTED) for side, each in example.answers.items()}
    )


def _place(chat: Chat, cells: Row, reader: Reader, opened: dict[Any, Image], reads_marks: bool) -> Chat:
    """Returns the chat with an `Image` for each image part or mark. `cells` has those that are not inline."""
    listed = [each for cell in cells.values() for each in (cell if isinstance(cell, list) else [cell])]
    listed = [each for each in listed if not is_empty(each)]
    has_parts = any("images" in message for message in chat.messages)
    if not (listed or has_parts or reads_marks):
        return chat
    messages = [dict(message) for message in chat.messages]
    if not has_parts:
        _mark_places(messages, len(listed))
    sources = [source for message in messages for source in message.get("images", ())]
    empty = sum(source is None for source in sources)
    if empty != len(listed) and (empty or len(listed) != len(sources)):  # a column may repeat the inline images
        marks = counted(empty or len(sources), "image part" if has_parts else "<image> mark")
        raise BadRow("image count", f"it has {marks} and {counted(len(listed), 'image')}. Give one image for each.")
    if not sources:
        return chat
    if len(sources) > MAX_IMAGES:
        raise BadRow("too large", f"it has over {MAX_IMAGES} images, which is the limit.")
    if not (images := reader()):
        raise _cannot_see(cells)
    upcoming = iter(listed)
    for message in (message for message in messages if "images" in message):
        own = [next(upcoming) if source is None else source for source in message["images"]]
        message["images"] = [_open_once(images, source, opened) for source in own]
    return replace(chat, messages=messages)


def _open_once(reader: ImageReader, source: Any, opened: dict[Any, Image]) -> Image:
    if not isinstance(source, str | bytes):
        return reader.open(source)
    if source not in opened:
        opened[source] = reader.open(source)
    return opened[source]


def images_of(example: Example | BadRow) -> Iterator[Image]:
    for answer in example.answers.values() if isinstance(example, Preference) else [example]:
        for message in answer.messages if isinstance(answer, Chat) else ():
            yield from message.get("images", ())


def _mark_places(messages: list[Row], images: int) -> None:
    """Reads the `<image>` marks of the questions. Without any, the images go before the first question, as in TRL."""
    questions = [message for message in messages if message["role"] == "user"]
    for message in questions:
        message["content"], marks = TEXT_MARK.subn(IMAGE_MARK, message["content"])
        message.update({"images": [None] * marks} if marks else {})
    if images and not any("images" in message for message in questions):
        if not questions:
            raise BadRow("bad message", "the chat has no question for its images to go with.")
        questions[0] |= {"content": IMAGE_MARK * images + questions[0]["content"], "images": [None] * images}


def _with_inline_images(chat: Chat) -> Chat:
    """Reads `<img>path</img>`, as Qwen-VL's data has it."""

    def with_images(message: Row) -> Row:
        if message["role"] != "user" or "images" in message or not INLINE_IMAGE.search(message["content"]):
            return message
        sources = [found[2] for found in INLINE_IMAGE.finditer(message["content"])]
        return message | {"content": INLINE_IMAGE.sub(IMAGE_MARK, message["content"]), "images": sources}

    return replace(chat, messages=list(map(with_images, chat.messages)))


def _refuse_images(example: Supervised, cells: Row, reads_tags: bool) -> None:
    prompt = example.prompt if isinstance(example, Pair) else ""
    has_images = cells or IMAGE_MARK in prompt or (reads_tags and INLINE_IMAGE.search(prompt))
    if has_images and isinstance(example, Pair | PlainText):
        format = f"the prompt format {example.format}" if isinstance(example, Pair) else "plain text"
        cause = f"it has {_named(cells)}, and {format} has no place for an image. Images need a chat, or a question"
        raise BadRow("not text", f"{cause} and an answer with --prompt_format chat.{_leaving_out(cells)}")


def _cannot_see(cells: Row) -> BadRow:
    cause = f"it has {_named(cells)}, and the model cannot see images. Choose a vision-language model."
    return BadRow("not text", cause + _leaving_out(cells))


def _named(cells: Row) -> str:
    return " and ".join(f"{column} ({shown([cell])})" for column, cell in cells.items()) or "an image"


def _leaving_out(cells: Row) -> str:
    return f" --ignore_columns {' '.join(map(shell_word, cells))} does without." if cells else ""
