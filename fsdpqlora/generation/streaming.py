"""Decodes an answer, and prints it while it is generated."""

import sys
from typing import Any, NamedTuple

import torch

from fsdpqlora.generation.prompts import Prompter
from fsdpqlora.system.logging import visible


def decode_continuation(tokenizer: Any, prompt: list[int], new: list[int]) -> str:
    """Decodes the new tokens together with the prompt's end, because some tokenizers drop a text's leading space."""
    prompt = prompt[-8:]
    before, whole = (tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (prompt, prompt + new))
    return whole[len(before) :]


class Answer(NamedTuple):
    text: str
    reasoning: str
    stopped: bool  # the model wrote an end token


def read_answer(prompter: Prompter, prompt: list[int], new: list[int], ends: list[int]) -> Answer:
    stopped = new[-1] in ends
    written = decode_continuation(prompter.tokenizer, prompt, new[:-1] if stopped else new)
    reasoning, text = prompter.read(written, stopped)
    return Answer(text, reasoning, stopped)


class AnswerStreamer:
    """Prints what transformers' `generate` streams: the answer to stdout, and any reasoning to stderr."""

    def __init__(self, prompter: Prompter, prompt: list[int], ends: list[int]) -> None:
        self._prompter = prompter
        self._prompt = prompt
        self._ends = ends
        self._new: list[int] = []
        self._shown = ["", ""]

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 1:  # the prompt arrives as a 2-D tensor
            self._new += tokens.tolist()
            self._show(is_whole=False)

    def end(self) -> None:
        self._show(is_whole=self._new[-1] in self._ends)
        print()

    def _show(self, is_whole: bool) -> None:
        new = [token for token in self._new if token not in self._ends]
        written = decode_continuation(self._prompter.tokenizer, self._prompt, new)
        parts = self._prompter.read(written.rstrip("\ufffd"), is_whole)
        for index, (text, stream) in enumerate(zip(parts, (sys.stderr, sys.stdout), strict=True)):
            if len(text) > len(self._shown[index]):
                if stream is sys.stdout and self._shown[0] and not self._shown[1]:
                    print("\n", file=sys.stderr)
                print(visible(text[len(self._shown[index]) :]), end="", file=stream, flush=True)
                self._shown[index] = text
