"""Puts a new question the way that a run's rows were put."""

from typing import Any

from ..config import Config
from ..errors import UserError
from .chats import read_chat
from .formats import GUANACO_MARKER, WORDINGS, Text
from .rows import IGNORED, BadRow
from .templates import Template
from .tokenizing import Tokenizing
from .turns import TurnFinder

BY_PREFERENCE = ("chat", "plain", *WORDINGS, "guanaco", "response")


def encode_prompt(prompt: str, system: str | None, formats: list[str], config: Config, tokenizer: Any) -> list[int]:
    """The tokenizer is the run's own, which has the template that was used."""
    style = next((style for style in BY_PREFERENCE if style in formats), "raw")
    tokenizing = Tokenizing(tokenizer)
    if style in ("chat", "plain"):
        template = Template(style, tokenizer.chat_template, tokenizer)
        try:
            chat = template.adapt(read_chat([{"role": "user", "content": prompt}], system=system), note=lambda _: None)
            text = template.render(chat.messages, prompt=True) + TurnFinder(template).lacking_prompt
        except BadRow as problem:
            raise UserError(f"--prompt cannot be asked: {problem}") from None
        return tokenizer.encode(text, add_special_tokens=False)
    if system and style not in WORDINGS:
        raise UserError(
            f"--system is for a run on chats, and this one's rows were {' and '.join(formats)}. Leave it out."
        )
    marker = (config.response_template or "").replace("\\n", "\n")
    if style in WORDINGS:
        prompt = WORDINGS[style](prompt, system or "", config.dataset == "sql" or bool(system))
    elif style == "guanaco":
        prompt = f"### Human: {prompt}{GUANACO_MARKER}"
    elif style == "response" and not prompt.endswith(marker):
        prompt += marker
    # In training, a space at the prompt's end became part of the answer's first token.
    (tokens,) = tokenizing.pairs([Text(style, prompt, "a" * prompt.endswith(" "))])
    return tokens.input_ids[: tokens.labels.count(IGNORED)] or [tokenizing.end]
