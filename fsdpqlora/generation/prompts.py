"""Encodes a new prompt in the format that a run was trained on, and parses the model's answer."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from fsdpqlora.config.sections import DataConfig, section
from fsdpqlora.data.chat.answers import without_partial
from fsdpqlora.data.chat.fallbacks import adapt_chat
from fsdpqlora.data.chat.messages import Chat, read_chat
from fsdpqlora.data.chat.prompt_formats import FORMATS_WITH_INPUT, format_prompt
from fsdpqlora.data.chat.replies import Reply, ReplyReader
from fsdpqlora.data.dataset import CHAT_FORMATS, style_of
from fsdpqlora.data.encode import Encoder
from fsdpqlora.data.formats.place_images import MAX_IMAGES
from fsdpqlora.data.images.image import Image
from fsdpqlora.data.images.pixels import MAX_PIXELS
from fsdpqlora.data.images.processor import ImageProcessor
from fsdpqlora.data.images.reader import ImageReader
from fsdpqlora.data.prompts.tokens import encode_chat_prompt, encode_pair_prompt, encode_verbatim, response_marker
from fsdpqlora.data.readers.rows import BadRow, Row
from fsdpqlora.errors import UserError
from fsdpqlora.export.trained_run import TrainedRun

ReadReply = Callable[[str, bool], Reply]  # takes the text so far, and whether it is whole
OpenImages = Callable[[Sequence[Any]], list[Image]]


class EncodedChat(NamedTuple):
    prompt: list[int]
    images: list[Image]
    read: ReadReply


def question(text: str, images: Sequence[Image]) -> Row:
    """Returns a user's message with its images before its text, where training puts those of a table."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def _refuse_images(cells: Sequence[Any]) -> list[Image]:
    if cells:
        raise UserError("This run was trained without images, so its vision tower, if it has one, is not loaded.")
    return []


def image_opener(prompter: "Prompter", run: TrainedRun, folder: Path | None) -> OpenImages:
    """Returns what opens the images of prompts that come after the model has been loaded."""
    return partial(prompter.open_images, folder=folder) if run.image_tokens else _refuse_images


def check_utf8(name: str, text: str | None) -> None:
    """Refuses input that is not UTF-8. Python holds such bytes as surrogates, which no tokenizer accepts."""
    try:
        (text or "").encode()
    except UnicodeEncodeError:
        raise not_utf8(name) from None


def not_utf8(name: str) -> UserError:
    return UserError(f"{name} is not UTF-8 text.", "Convert it, as with `iconv -f cp1252 -t utf-8`.")


def read_kwargs(chat_template_kwargs: str | None) -> Row:
    kwargs = json.loads(chat_template_kwargs or "{}")
    check_utf8("--chat_template_kwargs", json.dumps(kwargs, ensure_ascii=False))
    return kwargs


def split_reasoning(written: str, is_whole: bool) -> tuple[str, str]:
    """Returns the reasoning and the answer of a text that may begin with <think>."""
    if not written.lstrip().startswith("<think>"):
        is_undecided = not is_whole and "<think>".startswith(written.strip())
        return "", "" if is_undecided else written
    reasoning, _, answer = written.partition("<think>")[2].partition("</think>")
    return (reasoning if is_whole else without_partial("</think>", reasoning)).strip(), answer.lstrip("\n")


class Prompter:
    def __init__(
        self,
        formats: list[str],
        config: DataConfig,
        tokenizer: Any,
        kwargs: Row,
        image_processor: ImageProcessor | None = None,
    ) -> None:
        """`tokenizer` must be the run's own, whose chat template defaults to the trained mode."""
        self.tokenizer = tokenizer
        self._style = style_of(formats) or "text"
        self._config = config
        self._image_processor = image_processor
        self._kwargs = kwargs
        self._encoder = Encoder(DataConfig(), tokenizer)
        if self._style in CHAT_FORMATS:
            self._encoder.template.check_kwargs(kwargs)
        elif kwargs:
            raise UserError(f"--chat_template_kwargs is for a run on chats, and this run's format is {self._style}.")

    @classmethod
    def for_run(cls, run: TrainedRun, kwargs: Row) -> "Prompter":
        config = section(DataConfig, run.record.config)
        pretrained = run.spec.pretrained
        return cls(run.record.prompt_formats, config, pretrained.tokenizer, kwargs, pretrained.image_processor)

    @classmethod
    def for_reading(cls, run: TrainedRun) -> "Prompter":
        """Returns a prompter that parses answers with or without reasoning, because examples may differ in mode."""
        prompter = cls.for_run(run, {})
        if prompter._style in CHAT_FORMATS:
            prompter._kwargs = prompter._encoder.template.mode(thinks=True)
        return prompter

    def open_images(self, cells: Sequence[Any], folder: Path | None) -> list[Image]:
        """Opens data URLs, bytes and, given a `folder` for them to be relative to, paths."""
        if not cells:
            return []
        if not self._image_processor:
            raise UserError("The model cannot see images.")
        if self._style not in CHAT_FORMATS:
            raise UserError(f"The run's prompt format, {self._style}, has no place for an image.")
        if len(cells) > MAX_IMAGES:
            raise UserError(f"A prompt may have at most {MAX_IMAGES} images.")
        reader = ImageReader(self._image_processor.expand, folder)
        images: list[Image] = []
        for cell in cells:
            try:
                images.append(reader.open(cell))
            except BadRow as problem:
                raise UserError(f"The prompt cannot be asked: {problem}") from None
            if sum(math.prod(image.size) for image in images) > MAX_PIXELS:
                raise UserError(f"A prompt's images may have at most {MAX_PIXELS:,} pixels in all.")
        return images

    def encode(
        self,
        prompt: str,
        given: str | None,
        system: str | None,
        history: Sequence[Row] = (),
        images: Sequence[Image] = (),
    ) -> list[int]:
        """Returns the prompt's tokens. `given` corresponds to a dataset's `input` column."""
        try:
            if self._style in FORMATS_WITH_INPUT:
                context = "\n\n".join(filter(None, (system, given)))
                system = context if context or self._config.dataset == "sql" else None
            else:
                prompt = "\n\n".join(filter(None, (prompt, given)))
            messages = [*history, question(prompt, images)]
            if self._style in CHAT_FORMATS:
                chat = read_chat(messages, system=system, context=len(messages))
                return self._render(replace(chat, kwargs=self._kwargs))
            if system and self._style not in ("raw", *FORMATS_WITH_INPUT):
                raise UserError(
                    f"--system is for a run on chats, and this run's format is {self._style}.", "Remove it."
                )
            return self._as_plain_text(messages, system)
        except BadRow as problem:
            raise UserError(f"The prompt cannot be asked: {problem}") from None

    def read(self, written: str, is_whole: bool) -> tuple[str, str]:
        """Returns the reasoning and the answer. `is_whole` says whether generation has ended."""
        if self._style in CHAT_FORMATS:
            return self._encoder.answers.read(written, self._kwargs, is_whole)
        return split_reasoning(written, is_whole)

    def encode_text(self, text: str) -> list[int]:
        """Returns the tokens of a text to continue, with no prompt format around it."""
        return encode_verbatim(self._encoder.tokenizing, text, "raw")

    def encode_chat(self, messages: list[Row], tools: list[Row], kwargs: Row, open_images: OpenImages) -> EncodedChat:
        """Encodes a whole chat in OpenAI's form."""
        try:
            chat = read_chat(messages, tools, context=len(messages), strict=False)
            images = open_images([cell for message in chat.messages for cell in message.get("images", ())])
            upcoming = iter(images)
            for message in (message for message in chat.messages if "images" in message):
                message["images"] = [next(upcoming) for _ in message["images"]]
            if self._style not in CHAT_FORMATS:
                if tools or kwargs or any(message.keys() & {"tool_calls", "tool_call_id"} for message in chat.messages):
                    raise UserError(f"The prompt format {self._style} has no place for tools or template variables.")
                prompt = self._as_plain_text(chat.messages, None)
                return EncodedChat(prompt, [], lambda written, is_whole: Reply(*split_reasoning(written, is_whole), []))
            template = self._encoder.template
            template.check_kwargs(kwargs)
            if tools and not self._replies.reads_calls:
                raise UserError("This model's chat template writes tool calls in a form that cannot be read back.")
            kwargs = self._kwargs | kwargs
            after_result = chat.messages[-1]["role"] == "tool" and template.call_style is not None
            prompt = self._render(replace(chat, kwargs=kwargs))
        except BadRow as problem:
            raise UserError(f"The messages cannot be asked: {problem}") from None
        return EncodedChat(
            prompt, images, lambda written, is_whole: self._replies.read(written, kwargs, tools, is_whole, after_result)
        )

    @cached_property
    def _replies(self) -> ReplyReader:
        return ReplyReader(self._encoder.template, self._encoder.answers)

    def _render(self, chat: Chat) -> list[int]:
        encoder = self._encoder
        adapted = adapt_chat(encoder.template, chat, lambda _: None)
        return encode_chat_prompt(encoder.tokenizing, encoder.writer.prompt(adapted))

    def _as_plain_text(self, messages: list[Row], system: str | None) -> list[int]:
        if system is not None:
            messages = [{"role": "system", "content": system}, *messages]
        marker = response_marker(self._config, self.tokenizer)
        prompt_format = "raw" if self._style == "text" else self._style
        prompt = format_prompt(prompt_format, messages, self.tokenizer.eos_token, marker)
        return encode_pair_prompt(self._encoder.tokenizing, prompt)
