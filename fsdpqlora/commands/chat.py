"""`fsdpqlora chat` holds a conversation with a run's result, which is loaded once."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from fsdpqlora.commands.generate import open_for_answers
from fsdpqlora.data.readers.rows import Row
from fsdpqlora.errors import UserError, counted
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.generator import room_after
from fsdpqlora.generation.prompts import Prompter, check_utf8, not_utf8
from fsdpqlora.generation.streaming import AnswerStreamer, read_answer
from fsdpqlora.system.logging import console, log

HELP = "/clear forgets the conversation, and /exit or Ctrl-D ends it. End a line with \\ to continue it on the next"


def main(system: str | None, max_new_tokens: int, **flags: Any) -> None:
    with console(is_main=True, verbose=False, keep_stdout_clean=True):
        check_utf8("--system", system)
        run, prompter, load_generator = open_for_answers(**flags)
        prompter.encode("Hello", None, system)  # so that a mistake in --system shows before the model is loaded
        generator = load_generator()
        log.info(HELP)
        history: list[Row] = []
        for line in _messages():
            if line == "/clear":
                history.clear()
                continue
            try:
                ids = _prompt_that_fits(prompter, run, line, system, history, max_new_tokens)
                (new,) = generator.generate([ids], max_new_tokens, AnswerStreamer(prompter, ids, generator.ends))
            except UserError as error:
                log.warning(str(error))
                continue
            except KeyboardInterrupt:  # Ctrl-C drops only this turn
                print()
                continue
            answer = read_answer(prompter, ids, new, generator.ends)
            if not answer.stopped:
                print(f"(Cut off after {counted(len(new), 'token')}.)", file=sys.stderr)
            reasoning = {"reasoning": answer.reasoning} if answer.reasoning else {}
            history += [{"role": "user", "content": line}, {"role": "assistant", "content": answer.text} | reasoning]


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
    prompter: Prompter, run: TrainedRun, line: str, system: str | None, history: list[Row], max_new_tokens: int
) -> list[int]:
    """Returns the prompt's tokens, after dropping as many of the oldest turns from `history` as the context needs."""
    if room_after(prompter.encode(line, None, system), run) <= 0:
        raise UserError("That message leaves the model no room to answer.", "Shorten it.")
    wanted = min(max_new_tokens, room_after([], run) / 2)
    while room_after(ids := prompter.encode(line, None, system, history), run) < wanted and history:
        del history[:2]
        log.warning("The conversation has filled the model's context, so its oldest turns are forgotten.")
    return ids
