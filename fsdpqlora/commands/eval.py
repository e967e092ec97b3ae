"""`fsdpqlora eval` has runs answer held-out rows, scores the answers, and writes them and a report."""

import gc
import json
import os
import unicodedata
from itertools import count
from pathlib import Path
from typing import Any

import regex  # type: ignore[import-untyped]

from fsdpqlora.config.types import listed
from fsdpqlora.distributed.devices import choose_device_type
from fsdpqlora.errors import UserError, counted, explaining_write_errors
from fsdpqlora.evaluation.questions import read_questions
from fsdpqlora.evaluation.report import report
from fsdpqlora.evaluation.results import SCORES, Exam, Result, own_parts
from fsdpqlora.evaluation.scores import Scorer
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.generator import Generator
from fsdpqlora.generation.prompts import check_utf8, read_kwargs
from fsdpqlora.runs.naming import output_root
from fsdpqlora.system.atomic import atomic_write
from fsdpqlora.system.files import check_writable
from fsdpqlora.system.logging import console, log, visible

ANSWERS = "answers.jsonl"
REPORT = "report.html"
SHOWN_MISSES = 3
SHOWN_CHARACTERS = 150
OF_THE_ROWS = ("dataset", "eval_dataset", "eval_split", "eval_fraction", "eval_grouping", "eval_samples")


def main(
    run_dir: str | list[str],
    dataset: str | list[str] | None,
    dataset_split: str | None,
    dataset_samples: int | None,
    match: str | None,
    before: bool,
    max_new_tokens: int | None,
    batch_size: int,
    output_dir: str | None,
    as_json: bool,
    model_name: str | None,
    device: str,
    trust_remote_code: bool,
    **reading: Any,
) -> None:
    with console(is_main=True, verbose=False, keep_stdout_clean=True):
        scorer = Scorer(_compiled(match))
        read_kwargs(reading["chat_template_kwargs"])
        device_type = choose_device_type(device)
        if dataset_split and not dataset:
            raise UserError("--dataset_split needs a --dataset.")
        reading |= {"eval_split": dataset_split, "eval_samples": dataset_samples}
        typed = {flag: value for flag, value in reading.items() if value is not None}
        runs = {name: TrainedRun.open(name, model_name, trust_remote_code) for name in listed(run_dir)}
        exams = [Exam(name, run, read_questions(run, dataset, typed)) for name, run in runs.items()]
        _check_they_compare(exams, has_one_dataset=bool(dataset))
        _check_expected_answers(exams[0], scorer)
        if before:
            exams = [*_before_training(exams, model_name, trust_remote_code), *exams]
        folder = _output_folder(output_dir, next(iter(runs)))
        max_new_tokens = max_new_tokens or max(exam.usual_new_tokens() for exam in exams)

        results = []
        for exam in exams:
            log.info(f"Asking {exam.name} {counted(len(exam.questions.asked), 'prompt')}")
            results.append(exam.take(Generator(exam.run, device_type), scorer, max_new_tokens, batch_size))
            gc.collect()  # a model refers to itself, and the next needs its memory
            _write(folder, results, exam.questions.name, match)
    print(json.dumps(_as_json(results, folder)) if as_json else visible(_in_words(results, folder, max_new_tokens)))


def _compiled(match: str | None) -> regex.Pattern[str] | None:
    check_utf8("--match", match)
    try:
        return regex.compile(unicodedata.normalize("NFC", match)) if match else None
    except regex.error as error:
        raise UserError(f"--match is not a regular expression ({error}).") from None


def _check_they_compare(exams: list[Exam], has_one_dataset: bool) -> None:
    def rows_of(exam: Exam) -> Any:
        config = exam.run.record.config
        flags = OF_THE_ROWS[1:] if config.eval_dataset else OF_THE_ROWS
        return len(exam.questions.asked), has_one_dataset or [getattr(config, flag) for flag in flags]

    for exam in exams[1:]:
        if rows_of(exam) != rows_of(exams[0]):
            fix = "Evaluate each by itself." if has_one_dataset else "Pass one --dataset for all."
            raise UserError(f"{exams[0].name} and {exam.name} would not be asked the same rows.", fix)


def _check_expected_answers(exam: Exam, scorer: Scorer) -> None:
    expected = [text for text in exam.expected if text is not None]
    if unanswered := len(exam.expected) - len(expected):
        log.info(f"{unanswered:,} of the prompts have no expected answer, and are answered without a score")
    unmatched = [text for text in expected if scorer.part_of(text) is None]
    if scorer.pattern and len(unmatched) == len(expected):
        example = f", such as {_short(unmatched[0])!r}" if unmatched else ""
        raise UserError(f"--match is found in no expected answer{example}.", "Correct it, or leave it out.")
    if unmatched:
        log.warning(f"--match is not found in {counted(len(unmatched), 'expected answer')}, which get no score.")


def _before_training(exams: list[Exam], model_name: str | None, trust_remote_code: bool) -> list[Exam]:
    """Returns one for each model that runs began with, and each way of asking it."""
    groups: list[list[Exam]] = []
    for exam in exams:
        if group := next((group for group in groups if _share_a_baseline(group[0], exam)), None):
            group.append(exam)
        else:
            groups.append([exam])
    return [
        Exam(
            "before" if len(groups) == 1 else f"before {', '.join(exam.name for exam in group)}",
            TrainedRun.open(group[0].name, model_name, trust_remote_code, trained=False),
            group[0].questions,
        )
        for group in groups
    ]


def _share_a_baseline(one: Exam, other: Exam) -> bool:
    return one.run.starting_model == other.run.starting_model and one.questions.equals(other.questions)


def _output_folder(output_dir: str | None, run_dir: str) -> Path:
    """Returns a folder in which nothing will be replaced."""
    if output_dir:
        folder = Path(output_dir).expanduser()
        if taken := [name for name in (ANSWERS, REPORT) if os.path.lexists(folder / name)]:
            raise UserError(f"{folder} already holds {' and '.join(taken)}.", "Pass another --output_dir.")
    else:
        run = Path(run_dir).expanduser()
        is_its_own = (run / "metrics.jsonl").exists() and os.access(run, os.W_OK)  # best/ and checkpoints get replaced
        parent = run if is_its_own else output_root()
        folder = next(path for number in count(1) if not os.path.lexists(path := parent / f"eval-{number}"))
    check_writable(folder, "output_dir")
    with explaining_write_errors(f"{folder} cannot be written"):
        folder.mkdir(parents=True, exist_ok=bool(output_dir))
    return folder


def _write(folder: Path, results: list[Result], data_name: str, match: str | None) -> None:
    lines = (
        json.dumps({"model": result.name, "row": number} | row._asdict(), ensure_ascii=False) + "\n"
        for result in results
        for number, row in enumerate(result.rows, 1)
    )
    with explaining_write_errors(f"{folder} cannot be written"):
        for name, text in ((ANSWERS, "".join(lines)), (REPORT, report(results, data_name, match))):
            with atomic_write(folder / name) as file:
                file.write_text(text, encoding="utf-8", errors="replace")


def _figures(result: Result) -> dict[str, Any]:
    return result.scores() | {"trained_prompts": result.trained_prompts and result.trained_prompts._asdict()}


def _as_json(results: list[Result], folder: Path) -> dict[str, Any]:
    trained = [result for result in results if result.folder]
    found = _figures(trained[0]) if len(trained) == 1 else {}
    if len(results) - len(trained) == 1:
        found["before"] = results[0].scores()
    return found | {
        "rows": len(results[0].rows),
        "models": [{"model": result.name} | _figures(result) for result in results],
        "answers": str(folder / ANSWERS),
        "report": str(folder / REPORT),
    }


def _in_words(results: list[Result], folder: Path, max_new_tokens: int) -> str:
    last = results[-1]
    lines = []
    prompts = own_parts([row.prompt for row in last.rows])
    misses = [(prompt, row) for prompt, row in zip(prompts, last.rows, strict=True) if row.exact_match is False]
    if misses:
        lines += [f"{last.name} missed {len(misses):,} of {len(last.rows):,}, such as:", ""]
    for prompt, row in misses[:SHOWN_MISSES]:
        lines += [
            f"  Prompt    {_short(prompt)}",
            f"  Expected  {_short(row.expected or '')}",
            f"  Answer    {_short(row.answer)}{'' if row.stopped else f' (cut off at {max_new_tokens} tokens)'}",
            "",
        ]
    width = max(len(result.name) for result in results)
    table = [("", list(SCORES.values())), *((result.name, result.shown_scores()) for result in results)]
    lines += [name.ljust(width) + "".join(cell.rjust(13) for cell in cells) for name, cells in table]
    lines += ["", *(result.trained_prompts_in_words() for result in results if result.trained_prompts)]
    return "\n".join([*lines, f"The answers are in {folder / ANSWERS}, and side by side in {folder / REPORT}"])


def _short(text: str) -> str:
    """Returns one line, with the text's start and its end."""
    text = " ".join(text.split())
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
