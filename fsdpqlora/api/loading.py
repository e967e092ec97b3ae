"""Loads a run for generating from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from fsdpqlora.api.arguments import with_defaults
from fsdpqlora.commands.options import BATCH, CHAT, CONTEXT, RANKS, RUN, TEMPLATE
from fsdpqlora.errors import UserError
from fsdpqlora.launcher.child import Child

Prompt = str | Sequence[Mapping[str, Any]]  # a question, or a chat's messages
LOADING = RUN | RANKS | BATCH | CONTEXT | TEMPLATE | {"before": CHAT["before"]}
GENERATING = {name: option for name, option in CHAT.items() if name not in LOADING}


class Model:
    """Stands for a run that other processes hold in memory. `close`, or leaving a `with` block, frees that memory."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._folder = os.getcwd()
        self._child = self._start()

    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[str]:
        """Returns an answer for each prompt, without any reasoning. The prompts are formatted as in training.

        `options` are `system`, `max_new_tokens`, `temperature`, `top_p`, `top_k`, `min_p`, `repetition_penalty` and
        `seed`. By default, decoding is greedy.
        """
        settings = with_defaults("generate", options, GENERATING)
        if isinstance(prompts, str | Mapping):
            raise UserError("generate() takes a list of prompts.", "Put a single prompt into a list.")
        plain = [_as_plain_data(number, prompt) for number, prompt in enumerate(prompts, 1)]
        if not self._child.is_open:  # after `close`, an interrupt or a crash
            self._child = self._start()
        return self._child.ask((plain, settings))

    def close(self) -> None:
        self._child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _start(self) -> Child:
        child = Child("fsdpqlora.api.in_child:answer_requests", self._folder, self._options)
        child.receive()
        return child


def load(run: str | os.PathLike[str], **options: Any) -> Model:
    """Loads a run's folder, its best/, a checkpoint or a hub id on all GPUs. `options` are flags of `chat`."""
    return Model(with_defaults("load", options | {"run_dir": run}, LOADING))


def _as_plain_data(number: int, prompt: Any) -> str | list[dict[str, Any]]:
    if isinstance(prompt, str):
        return str(prompt)
    if isinstance(prompt, Sequence) and prompt and all(isinstance(message, Mapping) for message in prompt):
        return list(map(dict, prompt))
    raise UserError(f"Prompt {number:,} is {prompt!r:.60}.", "Pass a string, or a list of messages, for each prompt.")
