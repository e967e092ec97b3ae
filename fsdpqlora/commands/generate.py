"""`fsdpqlora generate` answers a prompt, or a table of prompts, in the format that a run was trained on."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Any

from fsdpqlora.config.flags import GENERATION_BATCH_SIZE
from fsdpqlora.data.images.image import Image
from fsdpqlora.errors import UserError, counted
from fsdpqlora.evaluation.answer_files import Journal, check_output, write_answers
from fsdpqlora.evaluation.questions import reading_flags
from fsdpqlora.evaluation.table_prompts import read_prompt_rows
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.prompts import Prompter, check_utf8, read_kwargs
from fsdpqlora.generation.request import Request, Sampling, most_image_tokens
from fsdpqlora.generation.scheduling.scheduler import check_room
from fsdpqlora.generation.streaming import print_answer, read_answer
from fsdpqlora.launcher.generation import RankFlags, open_scheduler
from fsdpqlora.system.logging import Progress, console, log, visible

OPENING = ("run_dir", "model_name", "trust_remote_code", "before", "weight_cache")


def main(
    prompt: str | None,
    image: str | list[str] | None,
    input: str | None,
    system: str | None,
    dataset: str | None,
    output: str | None,
    dataset_split: str | None,
    dataset_samples: int | None,
    max_new_tokens: int,
    as_json: bool,
    **flags: Any,
) -> None:
    with console(is_main=True, verbose=False, keep_stdout_clean=True):
        for flag, text in {"--prompt": prompt, "--input": input, "--system": system}.items():
            check_utf8(flag, text)
        kwargs = read_kwargs(flags["chat_template_kwargs"])
        ranks = RankFlags.take(flags)
        like = Request([], max_new_tokens, take_sampling(flags))
        opening = {flag: flags.pop(flag) for flag in OPENING}
        if image and dataset:
            raise UserError("--image goes with --prompt.", "Give the table a column named image.")
        prompt = "" if image and prompt is None else prompt  # as for a caption
        if (prompt is None) == (dataset is None):
            raise UserError("generate needs either --prompt or --dataset.", "See --help.")
        if prompt is not None:
            table = flags | {"output": output, "dataset_split": dataset_split, "dataset_samples": dataset_samples}
            table["batch_size"] = None if ranks.batch_size == GENERATION_BATCH_SIZE else ranks.batch_size
            if given := [flag for flag, value in table.items() if value is not None and flag != "chat_template_kwargs"]:
                raise UserError(f"--{given[0]} needs a --dataset.")
            run = open_run(**opening)
            prompter = Prompter.for_run(run, kwargs)
            images = prompter.open_images([image] if isinstance(image, str) else image or [], Path.cwd())
            request = replace(like, prompt=prompter.encode(prompt, input, system, images=images), images=images)
            _answer_prompt(run, ranks, prompter, request, as_json)
            return
        if input is not None:
            raise UserError("--input goes with --prompt.", "Give the table a column named input.")
        if not (dataset and output):
            raise UserError("--dataset needs an --output.", "Pass a new .jsonl or .csv file.")
        path = Path(output).expanduser()
        check_output(path)
        explicit = reading_flags(dataset, dataset_split, dataset_samples, flags)
        found = _answer_table(open_run(**opening), ranks, like, dataset, explicit, system, path)
    words = f"{path} has {counted(found['rows'], 'row')}, with the answers in the column {found['column']}"
    print(json.dumps(found) if as_json else visible(words))


def take_sampling(flags: dict[str, Any]) -> Sampling:
    return Sampling.from_flags(**{field.name: flags.pop(field.name) for field in fields(Sampling)})


def open_run(
    run_dir: str, model_name: str | None, trust_remote_code: bool, before: bool, weight_cache: Any
) -> TrainedRun:
    return TrainedRun.open(run_dir, model_name, trust_remote_code, not before, weight_cache)


def _answer_prompt(run: TrainedRun, ranks: RankFlags, prompter: Prompter, request: Request, as_json: bool) -> None:
    check_room(request.prompt, run.spec.pretrained.max_positions or math.inf)
    context = len(request.prompt) + request.max_new_tokens
    with open_scheduler(run, ranks, context, 1, most_image_tokens([request])) as scheduler:
        if as_json:
            ((_, completion),) = scheduler.complete([request])
        else:
            completion = print_answer(scheduler, request, prompter)
    answer = read_answer(prompter, request.prompt, completion.tokens, scheduler.ends)
    if as_json:
        reasoning = {"reasoning": answer.reasoning} if answer.reasoning else {}
        print(json.dumps({"text": answer.text, "stopped": answer.stopped} | reasoning))
    elif not answer.stopped:
        log.warning(f"The answer is cut off after {counted(len(completion.tokens), 'token')}.")


def _answer_table(
    run: TrainedRun,
    ranks: RankFlags,
    like: Request,
    dataset: str,
    explicit: dict[str, Any],
    system: str | None,
    path: Path,
) -> dict[str, Any]:
    rows = read_prompt_rows(run, dataset, explicit, system)
    settings = json.dumps([run.record.as_json(), run.is_trained, like.max_new_tokens, astuple(like.sampling)])
    keys = [_key(settings, number, row.prompt) for number, row in enumerate(rows)]
    with Journal(path) as journal:
        waiting = {
            key: request_for_row(like, number, row.prompt, row.images)
            for number, (key, row) in enumerate(zip(keys, rows, strict=True))
            if row.prompt and key not in journal.answers
        }
        if done := sum(key in journal.answers for key in keys):
            log.info(f"Resuming with {counted(done, 'answer')} from {journal.path}")
        if waiting:
            _answer_into(journal, waiting, run, ranks)
        answers = [journal.answers.get(key) for key in keys]
        names = write_answers(path, [row.cells for row in rows], answers)
        journal.path.unlink()
    if cut := sum(not answer.stopped for answer in answers if answer):
        log.warning(f"--max_new_tokens {like.max_new_tokens} has cut off {counted(cut, 'answer')}.")
    return {"output": str(path), "rows": len(rows), "column": names["completion"], "cut_off": cut}


def _answer_into(journal: Journal, waiting: dict[str, Request], run: TrainedRun, ranks: RankFlags) -> None:
    keys = list(waiting)
    log.info(f"Answering {counted(len(keys), 'prompt')}. If this is stopped, the same command resumes")
    prompter = Prompter.for_reading(run)
    context = max(len(request.prompt) + request.max_new_tokens for request in waiting.values())
    with (
        open_scheduler(run, ranks, context, len(keys), most_image_tokens(waiting.values())) as scheduler,
        Progress("Answering", len(keys)) as progress,
    ):
        for index, completion in scheduler.complete(waiting.values()):
            journal.add(
                keys[index], read_answer(prompter, completion.request.prompt, completion.tokens, scheduler.ends)
            )
            progress.advance()


def request_for_row(like: Request, number: int, prompt: list[int], images: Sequence[Image]) -> Request:
    """Gives each row a seed of its own, so that equal prompts get different samples."""
    seed = like.sampling.seed
    return replace(
        like,
        prompt=prompt,
        images=images,
        sampling=replace(like.sampling, seed=None if seed is None else seed + (number << 64)),
    )


def _key(settings: str, number: int, prompt: list[int] | None) -> str:
    return hashlib.blake2b(f"{settings} {number} {prompt}".encode(), digest_size=16).hexdigest()
