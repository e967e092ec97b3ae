"""Carries an image through a chat's text: a mark in its message, and then its placeholders in the rendered prompt."""

import re
import secrets
from collections.abc import Callable
from typing import Any

from fsdpqlora.data.images.image import Image, placeholder_ids
from fsdpqlora.data.readers.rows import BadRow, Row

# A message's content has this noncharacter where each of its `images` belongs.
IMAGE_MARK = "\ufdd1"
# A rendered prompt has one of these for each run of placeholders. The random word keeps any text from forging one.
_SECRET = secrets.token_hex(8)
_RUN = re.compile(rf"\ufdd2{_SECRET}:(\w+):(\d+):(\d+):([^\ufdd2]+)\ufdd2")


def content_parts(message: Row, part_of: Callable[[Image], Row] = lambda _: {"type": "image"}) -> list[Row]:
    """Returns a message's texts and images in order, as chat templates and TRL have them."""
    first, *texts = message["content"].split(IMAGE_MARK)
    if len(texts) != len(message["images"]):
        raise BadRow("bad message", "its text holds U+FDD1, which is no character. Remove it.")
    parts: list[Row] = [{"type": "text", "text": first}]
    for image, text in zip(message["images"], texts, strict=True):
        parts += [part_of(image), {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""]


def expanded(image: Image) -> str:
    """Returns the processor's text for an image, in which `collapse_runs` finds each run of placeholders."""
    placeholder = image.expansion.placeholder
    stop = 0

    def marked(run: re.Match[str]) -> str:
        nonlocal stop
        start, stop = stop, stop + len(run[0]) // len(placeholder)
        return f"\ufdd2{_SECRET}:{image.digest}:{start}:{stop}:{placeholder}\ufdd2"

    return re.sub(f"(?:{re.escape(placeholder)})+", marked, image.expansion.text)


def collapse_runs(text: str) -> str:
    """Returns the text to tokenize, with a single placeholder for each run."""
    return _RUN.sub(r"\4", text) if _SECRET in text else text


def restore_runs(text: str, ids: list[int], tokenizer: Any) -> list[int]:
    """Takes the tokens of `collapse_runs(text)`, and puts each run's own ids in the place of its placeholder."""
    if _SECRET not in text or not (runs := _RUN.findall(text)):
        return ids
    placeholder = tokenizer.convert_tokens_to_ids(runs[0][3])
    places = [at for at, token in enumerate(ids) if token == placeholder]
    # A text's lead may begin inside an earlier mark, whose placeholder then comes first.
    for at, (digest, start, stop, _) in zip(reversed(places), reversed(runs), strict=False):
        ids[at : at + 1] = placeholder_ids(digest, int(stop))[int(start) :].tolist()
    return ids
