"""Tokenizes a prompt by itself, as a server would."""

from typing import Any

from fsdpqlora.config.sections import DataConfig
from fsdpqlora.data.chat.assistant_mask import RenderedChat, Segment
from fsdpqlora.data.chat.prompt_formats import prompt_format_of
from fsdpqlora.data.formats.examples import Pair
from fsdpqlora.data.tokenize import TargetTokenizer


def response_marker(config: DataConfig, tokenizer: Any) -> str:
    """Returns the `--response_template`. A second-stage run has it only in the chat template that it saved."""
    saved = prompt_format_of(tokenizer.chat_template)
    return saved.marker if saved else (config.response_template or "").replace("\\n", "\n")


def served_text(tokenizing: TargetTokenizer, prompt: str) -> str:
    """Returns the prompt without its trailing space, if training made that space part of the answer's first token."""
    return prompt.removesuffix(" ") if tokenizing.joins_spaces else prompt


def encode_pair_prompt(tokenizing: TargetTokenizer, prompt: str, format: str = "raw") -> list[int]:
    return encode_verbatim(tokenizing, served_text(tokenizing, prompt), format)


def encode_verbatim(tokenizing: TargetTokenizer, prompt: str, format: str) -> list[int]:
    (tokens,) = tokenizing.pairs([Pair(format, prompt, "", is_ended=True)])
    return list(tokens.input_ids) or [tokenizing.end]


def encode_chat_prompt(tokenizing: TargetTokenizer, rendered: str) -> list[int]:
    ((tokens,),) = tokenizing.chats([RenderedChat("chat", [[Segment(rendered, False)]], [])], 0)
    return list(tokens.input_ids)
