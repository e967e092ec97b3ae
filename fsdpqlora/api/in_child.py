"""Does the work of `evaluate` and `load`, in the process that they start."""

import json
import os
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fsdpqlora.commands.eval import evaluate
from fsdpqlora.commands.generate import OPENING, open_run, request_for_row, take_sampling
from fsdpqlora.commands.options import CHAT
from fsdpqlora.data.images.image import Image
from fsdpqlora.errors import UserError, counted
from fsdpqlora.evaluation.summary import summary_json
from fsdpqlora.extensions.user_code import Function
from fsdpqlora.generation.prompts import OpenImages, Prompter, check_utf8, image_opener, read_kwargs
from fsdpqlora.generation.request import Request
from fsdpqlora.generation.scheduling.scheduler import Scheduler, check_room
from fsdpqlora.generation.streaming import read_answer
from fsdpqlora.launcher.generation import RankFlags, open_scheduler
from fsdpqlora.system.logging import Progress, console, log


def send_evaluation(connection: Connection, functions: dict[str, Function], options: dict[str, Any]) -> None:
    connection.send({"result": summary_json(evaluate(functions, **options))})


def answer_requests(connection: Connection, folder: str, options: dict[str, Any]) -> None:
    os.chdir(folder)  # the caller may have moved since it first loaded the run
    with console(is_main=True, verbose=False, keep_stdout_clean=True):
        ranks = RankFlags.take(options)
        run = open_run(**{flag: options[flag] for flag in OPENING})
        prompter = Prompter.for_run(run, read_kwargs(options["chat_template_kwargs"]))
        open_images = image_opener(prompter, run, Path(folder))
        context = run.context_for(options["context_length"], CHAT["max_new_tokens"].default)
        with open_scheduler(run, ranks, context, image_tokens=run.image_tokens) as scheduler:
            connection.send({"result": None})
            while True:
                try:
                    connection.send({"result": _answers(scheduler, prompter, open_images, *connection.recv())})
                except UserError as error:
                    connection.send({"error": error.as_dict()})
                except EOFError:
                    break


def _answers(
    scheduler: Scheduler, prompter: Prompter, open_images: OpenImages, prompts: list[Any], settings: dict[str, Any]
) -> list[str]:
    like = Request([], settings["max_new_tokens"], take_sampling(settings))
    requests = []
    for number, prompt in enumerate(prompts):
        try:
            tokens, images = _encode(prompter, open_images, prompt, settings["system"])
            check_room(tokens, scheduler.max_len)
        except UserError as error:
            raise UserError(f"Prompt {number + 1:,}: {error}") from None
        requests.append(request_for_row(like, number, tokens, images))
    with Progress("Answering", len(requests)) as progress:
        completions = scheduler.complete_all(requests, progress.advance)
    if failure := next(filter(None, (completion.error for completion in completions)), None):
        raise failure
    answers = [read_answer(prompter, each.request.prompt, each.tokens, scheduler.ends) for each in completions]
    if cut := sum(not answer.stopped for answer in answers):
        log.warning(f"The token limit has cut off {counted(cut, 'answer')}.")
    return [answer.text for answer in answers]


def _encode(
    prompter: Prompter, open_images: OpenImages, prompt: str | list[dict[str, Any]], system: str | None
) -> tuple[list[int], list[Image]]:
    check_utf8("it", json.dumps([prompt, system], ensure_ascii=False, default=str))
    if isinstance(prompt, str):
        return prompter.encode(prompt, None, system), []
    has_system = system is None or prompt[0].get("role") == "system"
    messages = prompt if has_system else [{"role": "system", "content": system}, *prompt]
    return prompter.encode_chat(messages, [], {}, open_images)[:2]
