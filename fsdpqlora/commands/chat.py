"""`fsdpqlora chat` holds a conversation with a run's result. Each turn continues from the KV cache of the last."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from fsdpqlora.commands.generate import open_run, take_sampling
from fsdpqlora.data.images.image import Image, images_in
from fsdpqlora.data.readers.rows import Row
from fsdpqlora.errors import UserError, counted
from fsdpqlora.generation.prompts import Prompter, check_utf8, image_opener, not_utf8, question, read_kwargs
from fsdpqlora.generation.request import Request
from fsdpqlora.generation.streaming import print_answer, read_answer
from fsdpqlora.launcher.generation import RankFlags, open_scheduler
from fsdpqlora.system.logging import console, log

HELP = "/clear forgets the conversation, and /exit or Ctrl-D ends it. End a line with \\ to continue it on the next"
IMAGE_HELP = "/image PATH adds a picture to your next message"


def main(
    system: str | None, max_new_tokens: int, chat_template_kwargs: str | None, context_length: int | None, **flags: Any
) -> None:
    with console(is_main=True, verbose=False, keep_stdout_clean=True):
        check_utf8("--system", system)
        kwargs = read_kwargs(chat_template_kwargs)
        ranks = RankFlags.take(flags)
        sampling = take_sampling(flags)
        run = open_run(**flags)
        prompter = Prompter.for_run(run, kwargs)
        prompter.encode("Hello", None, system)  # so that a mistake in --system shows before the model is loaded
        open_images = image_opener(prompter, run, Path.cwd())
        context = run.context_for(context_length, max_new_tokens)
        with open_scheduler(run, ranks, context, image_tokens=run.image_tokens) as scheduler:
            log.info(f"{HELP}. {IMAGE_HELP}" if run.image_tokens else HELP)
            history: list[Row] = []
            shown: list[Image] = []  # in the conversation so far
            images: list[Image] = []  # for the next message
            for line in _messages():
                if line == "/clear":
                    history, shown, images = [], [], []
                    continue
                try:
                    if line.split()[0] == "/image":
                        images += open_images([line.removeprefix("/image").strip().strip("'\"")])
                        continue
                    own, images = images, []
                    shown += own
                    encode = partial(prompter.encode, line, None, system, images=own)
                    ids = _prompt_that_fits(encode, scheduler.max_len, history, max_new_tokens)
                    request = Request(ids, max_new_tokens, sampling, images=images_in(ids, shown))
                    with _noting_ctrl_c() as was_pressed:
                        new = print_answer(scheduler, request, prompter, was_pressed).tokens
                except UserError as error:
                    log.warning(str(error))
                    continue
                if was_pressed():  # it drops only this turn
                    continue
                answer = read_answer(prompter, ids, new, scheduler.ends)
                if not answer.stopped:
                    print(f"(Cut off after {counted(len(new), 'token')}.)", file=sys.stderr)
                reply = {"role": "assistant", "content": answer.text}
                reasoning = {"reasoning": answer.reasoning} if answer.reasoning else {}
                history += [question(line, own), reply | reasoning]


@contextmanager
def _noting_ctrl_c() -> Iterator[Callable[[], bool]]:
    """Lets a step finish, because the other ranks are in the middle of it."""
    presses: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, frame: presses.append(number))
    try:
        yield lambda: bool(presses)
    finally:
        signal.signal(signal.SIGINT, before)


def _messages() -> Iterator[str]:
    is_a_terminal = sys.stdin.isatty()
    if is_a_terminal:
        with suppress(ImportError):
            import_module("readline")  # importing readline gives `input` line editing
    with suppress(EOFError):
        while True:
            line = _read_line("\n> " if is_a_terminal else "")
            while line.endswith("\\"):
                line = line[:-1] + "\n" + _read_line("")
            if line.strip() == "/exit":
                return
            if line.strip():
                yield line.strip()


def _read_line(prompt: str) -> str:
    try:
        line = input(prompt)
    except UnicodeDecodeError:
        raise not_utf8("A line of the input") from None
    check_utf8("A line of the input", line)  # in the C locale, Python lets other bytes through as surrogates
    return line


def _prompt_that_fits(
    encode: Callable[[list[Row]], list[int]], max_len: int, history: list[Row], max_new_tokens: int
) -> list[int]:
    """Returns the prompt's tokens, after dropping as many of the oldest turns from `history` as the context needs."""
    if len(encode([])) >= max_len:
        raise UserError("That message leaves the model no room to answer.", "Shorten it.")
    wanted = min(max_new_tokens, max_len / 2)
    while max_len - len(ids := encode(history)) < wanted and history:
        del history[:2]
        log.warning("The conversation has filled the model's context, so its oldest turns are forgotten.")
    return ids
