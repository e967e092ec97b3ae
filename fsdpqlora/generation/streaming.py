"""Decodes an answer, and prints it while it is generated."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from fsdpqlora.generation.prompts import Prompter
from fsdpqlora.generation.request import Completion, Request
from fsdpqlora.generation.scheduling.scheduler import Scheduler
from fsdpqlora.system.logging import visible


def decode_continuation(tokenizer: Any, prompt: list[int], new: list[int]) -> str:
    """Decodes the new tokens together with the prompt's end, because some tokenizers drop a text's leading space."""
    prompt = [token for token in prompt[-8:] if token >= 0]
    before, whole = (tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (prompt, prompt + new))
    return whole[len(before) :]


class Answer(NamedTuple):
    text: str
    reasoning: str
    stopped: bool  # the model wrote an end token


def read_answer(prompter: Prompter, prompt: list[int], new: list[int], ends: list[int]) -> Answer:
    stopped = bool(new) and new[-1] in ends
    written = decode_continuation(prompter.tokenizer, prompt, new[:-1] if stopped else new)
    reasoning, text = prompter.read(written, stopped)
    return Answer(text, reasoning, stopped)


def answer_fields(prompter: Prompter, completion: Completion, ends: list[int]) -> dict[str, Any]:
    """Returns the fields of a metric's `Sample` that describe the answer."""
    prompt, tokens = completion.request.prompt, completion.tokens
    text, reasoning, stopped = read_answer(prompter, prompt, tokens, ends)
    written = decode_continuation(prompter.tokenizer, prompt, tokens[:-1] if stopped else tokens)
    return {"answer": text, "reasoning": reasoning, "stopped": stopped, "tokens": tokens, "written": written}


def print_answer(
    scheduler: Scheduler, request: Request, prompter: Prompter, is_cancelled: Callable[[], bool] = lambda: False
) -> Completion:
    """Generates one answer, and prints it as it grows: the answer to stdout, and any reasoning to stderr."""
    completion = scheduler.add(request)
    shown = ["", ""]
    while not completion.is_finished:
        scheduler.step()
        if is_cancelled():
            scheduler.cancel(completion)
        new = [token for token in completion.tokens if token not in scheduler.ends]
        written = decode_continuation(prompter.tokenizer, request.prompt, new)
        parts = prompter.read(written.rstrip("\ufffd"), is_whole=len(new) < len(completion.tokens))
        for index, (text, stream) in enumerate(zip(parts, (sys.stderr, sys.stdout), strict=True)):
            if len(text) > len(shown[index]):
                if stream is sys.stdout and shown[0] and not shown[1]:
                    print("\n", file=sys.stderr)
                print(visible(text[len(shown[index]) :]), end="", file=stream, flush=True)
                shown[index] = text
    print()
    if completion.error:
        raise completion.error
    return completion
