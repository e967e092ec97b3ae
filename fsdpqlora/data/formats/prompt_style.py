"""Chooses the prompt format that a row is written in, from the flags, the model's template and the row's columns."""

from functools import cached_property
from typing import Any

from fsdpqlora.config.sections import DataConfig
from fsdpqlora.data.chat.chat_template import ChatTemplate, choose_template, own_template
from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.chat.prompt_formats import format_prompt, prompt_format_of
from fsdpqlora.data.columns.row_shape import RowShape
from fsdpqlora.data.formats.examples import NO_ANSWER, Pair
from fsdpqlora.data.readers.rows import plain_name
from fsdpqlora.errors import UserError
from fsdpqlora.runs.first_stage import keeps_template


class PromptStyle:
    def __init__(self, config: DataConfig, tokenizer: Any, preset: str | None, uses_answers: bool) -> None:
        # TRL's GRPO reads the column `prompt`, whatever column holds an expected answer.
        self._reads_only_the_prompt = config.column_order == "trl" and not uses_answers
        self._config = config
        self._tokenizer = tokenizer
        self._preset = preset
        self._has_template = bool(config.chat_template or own_template(tokenizer))
        # A first stage that was trained without a chat template has saved its prompt format as one.
        inherits = keeps_template(config) and tokenizer is not None
        self.inherited = prompt_format_of(tokenizer.chat_template) if inherits else None

    def of_pair(self, shape: RowShape, has_tools: bool, has_images: bool) -> str:
        """Returns the format of a row whose prompt and answer are texts."""
        asked = self._config.prompt_format
        if asked not in ("auto", "trl"):
            return asked
        if has_images and not self.inherited:
            return "chat"
        if self._preset == "question" and not self.inherited:
            return "question"
        names = tuple(plain_name(shape.parts.get(part)) for part in ("prompt", "completion"))
        is_trl_preference = names == ("prompt", "chosen") and "rejected" in shape.parts
        has_trl_names = names in (("prompt", "completion"), ("prompt", NO_ANSWER)) or is_trl_preference
        has_trl_names |= self._reads_only_the_prompt and names[0] == "prompt"
        stays_raw = has_trl_names and (asked == "trl" or not (self._has_template or self.inherited))
        # The prompt of two whole texts is their common prefix, which is not a user's turn.
        if (stays_raw or shape.name == "whole") and not has_tools:
            return "raw"
        if self.inherited:
            return self.inherited.name
        needs_turns = shape.parts.keys() & {"system", "history", "tools"}
        return "alpaca" if shape.name == "alpaca" and not self._has_template and not needs_turns else "chat"

    def as_rendered_pair(self, prompt: str, completion: str) -> Pair | None:
        """Returns the pair as it is, if the chat template has already rendered it."""
        if self._has_template and self._template.format == "chat" and self._template.has_rendered(prompt + completion):
            return Pair("chat", self._template.with_start(prompt), completion)
        return None

    def as_inherited_pair(self, chat: Chat) -> Pair:
        """Renders a chat in the first stage's prompt format, which supports only one plain answer."""
        assert self.inherited
        *earlier, last = chat.messages
        is_plain = not any(message.keys() & {"tool_calls", "tool_call_id", "reasoning"} for message in chat.messages)
        if chat.tools or not is_plain or chat.trained != [len(earlier)]:
            raise UserError(
                f"The model was tuned in the prompt format {self.inherited.name}, which cannot hold a chat with "
                "tools, reasoning or several answers to train.",
                "Pass --prompt_format chat to replace that format.",
            )
        prompt = format_prompt(self.inherited.name, earlier, self._tokenizer.eos_token, self.inherited.marker)
        return Pair(self.inherited.name, prompt, last["content"])

    @cached_property
    def _template(self) -> ChatTemplate:
        return choose_template(self._config, self._tokenizer, "")
