"""`fsdpqlora eval` has runs or a server answer held-out examples, scores the answers, and writes a report."""

import json
import os
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import regex  # type: ignore[import-untyped]

from fsdpqlora.config.types import listed
from fsdpqlora.errors import UserError, counted, explaining_write_errors
from fsdpqlora.evaluation.endpoint import Endpoint
from fsdpqlora.evaluation.endpoint_evaluator import EndpointEvaluator
from fsdpqlora.evaluation.questions import read_questions, reading_flags
from fsdpqlora.evaluation.report import report
from fsdpqlora.evaluation.results import SCORES, Evaluator, Result, without_template_text
from fsdpqlora.evaluation.scores import Scorer
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.prompts import check_utf8, read_kwargs
from fsdpqlora.launcher.generation import RankFlags, generation_ranks
from fsdpqlora.runs.naming import output_root
from fsdpqlora.system.atomic import atomic_write
from fsdpqlora.system.files import check_writable
from fsdpqlora.system.logging import console, log, visible

ANSWERS = "answers.jsonl"
REPORT = "report.html"
SHOWN_MISSES = 3
SHOWN_CHARACTERS = 150
SPLIT_FLAGS = ("dataset", "eval_dataset", "eval_split", "eval_fraction", "eval_grouping", "eval_samples")
# The flags that only a run needs, with their defaults.
RUN_FLAGS: dict[str, Any] = dict.fromkeys(("model_name", "weight_cache", "gpu_memory", "host_memory"))
RUN_FLAGS |= {"before": False, "trust_remote_code": False, "device": "auto", "world_size": -1}
RUN_FLAGS |= {"sharding_strategy": "auto"}


def main(
    run_dir: str | list[str] | None,
    dataset: str | list[str] | None,
    endpoint: str | None,
    endpoint_model: str | None,
    dataset_split: str | None,
    dataset_samples: int | None,
    match: str | None,
    max_new_tokens: int | None,
    output_dir: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    with console(is_main=True, verbose=False, keep_stdout_clean=True):
        scorer = Scorer(_compiled(match))
        read_kwargs(flags["chat_template_kwargs"])
        _check_what_is_scored(bool(run_dir), bool(dataset), endpoint, endpoint_model, flags)
        server = Endpoint(endpoint) if endpoint else None
        ranks = RankFlags.take(flags if run_dir else flags | {"device": "cpu"})
        reading = {flag: value for flag, value in flags.items() if flag not in RUN_FLAGS and flag != "batch_size"}
        explicit = reading_flags(dataset, dataset_split, dataset_samples, reading)
        base, is_trusted, weight_cache = flags["model_name"], flags["trust_remote_code"], flags["weight_cache"]
        open_run = partial(TrainedRun.open, base=base, trust_remote_code=is_trusted, weight_cache=weight_cache)
        runs = {name: open_run(name) for name in listed(run_dir)}
        evaluators = [Evaluator(name, run, read_questions(run, dataset, explicit)) for name, run in runs.items()]
        _check_same_examples(evaluators, has_one_dataset=bool(dataset))
        served = None
        if server and dataset:
            served = EndpointEvaluator(server, endpoint_model, dataset, explicit, next(iter(runs.values()), None))
            if evaluators and len(served.expected) != len(evaluators[0].expected):
                cause = f"{served.name} and {evaluators[0].name} would not be asked the same rows."
                raise UserError(cause, "Evaluate each by itself.")
        scored: list[Any] = evaluators or [served]
        _check_expected_answers(scored[0].expected, scorer)
        data_name = evaluators[0].questions.name if evaluators else scored[0].data_name
        baselines = _before_training(evaluators, open_run) if flags["before"] else {}
        folder = _output_folder(output_dir, next(iter(runs), None))
        max_new_tokens = max_new_tokens or max(each.default_new_tokens() for each in [*baselines, *scored])

        order = [*baselines, *evaluators, served]
        found: dict[Any, Result] = {}
        for evaluator, result in _results(served, baselines, evaluators, ranks, scorer, max_new_tokens):
            found[evaluator] = result
            results = [found[each] for each in order if each in found]
            _write(folder, results, data_name, match)
    print(json.dumps(_as_json(results, folder)) if as_json else visible(_in_words(results, folder, max_new_tokens)))


def _results(
    served: EndpointEvaluator | None,
    baselines: dict[Evaluator, Evaluator | None],
    evaluators: list[Evaluator],
    flags: RankFlags,
    scorer: Scorer,
    max_new_tokens: int,
) -> Iterator[tuple[Evaluator | EndpointEvaluator, Result]]:
    if served:  # first, because a server is the likeliest to fail
        log.info(f"Asking {served.name} {counted(len(served.asked), 'prompt')}")
        yield served, served.run(scorer, max_new_tokens, flags.batch_size)
    if not evaluators:
        return
    with generation_ranks(flags) as ranks:
        for loaded in [*(baseline for baseline, owner in baselines.items() if not owner), *evaluators]:
            requests = loaded.requests(max_new_tokens)
            context = max(len(request.prompt) + request.max_new_tokens for request in requests)
            ranks.load(loaded.trained_run, context, len(requests))
            for evaluator in [*(baseline for baseline, owner in baselines.items() if owner is loaded), loaded]:
                log.info(f"Asking {evaluator.name} {counted(len(evaluator.questions.asked), 'prompt')}")
                with ranks.generating(adapters=evaluator is loaded) as scheduler:
                    result = evaluator.run(scheduler, scorer, max_new_tokens)
                del scheduler  # it holds the model, whose memory the next one needs
                yield evaluator, result


def _check_what_is_scored(
    has_runs: bool, has_dataset: bool, endpoint: str | None, endpoint_model: str | None, flags: dict[str, Any]
) -> None:
    if not has_runs and not endpoint:
        raise UserError("eval needs RUN_DIR, before its flags, or an --endpoint.", "See --help.")
    if endpoint and not has_dataset:
        raise UserError("--endpoint needs a --dataset.")
    if endpoint_model and not endpoint:
        raise UserError("--endpoint_model needs an --endpoint.")
    if not has_runs and (given := [flag for flag, default in RUN_FLAGS.items() if flags[flag] != default]):
        raise UserError(f"--{given[0]} is for a run, and has no effect on an --endpoint.", "Leave it out.")


def _compiled(match: str | None) -> regex.Pattern[str] | None:
    check_utf8("--match", match)
    try:
        return regex.compile(unicodedata.normalize("NFC", match)) if match else None
    except regex.error as error:
        raise UserError(f"--match is not a regular expression ({error}).") from None


def _check_same_examples(evaluators: list[Evaluator], has_one_dataset: bool) -> None:
    def examples_of(evaluator: Evaluator) -> Any:
        config = evaluator.trained_run.record.config
        flags = SPLIT_FLAGS[1:] if config.eval_dataset else SPLIT_FLAGS
        return len(evaluator.questions.asked), has_one_dataset or [getattr(config, flag) for flag in flags]

    for evaluator in evaluators[1:]:
        if examples_of(evaluator) != examples_of(evaluators[0]):
            fix = "Evaluate each by itself." if has_one_dataset else "Pass one --dataset for all."
            raise UserError(f"{evaluators[0].name} and {evaluator.name} would not be asked the same rows.", fix)


def _check_expected_answers(answers: list[str | None], scorer: Scorer) -> None:
    expected = [text for text in answers if text is not None]
    if unanswered := len(answers) - len(expected):
        log.info(f"{unanswered:,} of the prompts have no expected answer, and are answered without a score")
    unmatched = [text for text in expected if scorer.part_of(text) is None]
    if scorer.pattern and len(unmatched) == len(expected):
        example = f", such as {_short(unmatched[0])!r}" if unmatched else ""
        raise UserError(f"--match is found in no expected answer{example}.", "Correct it, or leave it out.")
    if unmatched:
        log.warning(f"--match is not found in {counted(len(unmatched), 'expected answer')}, which get no score.")


def _before_training(
    evaluators: list[Evaluator], open_run: Callable[..., TrainedRun]
) -> dict[Evaluator, Evaluator | None]:
    """Returns an evaluator for each distinct pair of starting model and questions.

    Its value is the run whose model is that starting model once its adapters are switched off, if there is one.
    """
    groups: list[list[Evaluator]] = []
    for evaluator in evaluators:
        if group := next((group for group in groups if _share_a_baseline(group[0], evaluator)), None):
            group.append(evaluator)
        else:
            groups.append([evaluator])
    baselines = {}
    for group in groups:
        name = "before" if len(groups) == 1 else f"before {', '.join(each.name for each in group)}"
        run = open_run(group[0].name, trained=False)
        owner = group[0] if group[0].trained_run.only_adds_adapters else None
        baselines[Evaluator(name, run, group[0].questions)] = owner
    return baselines


def _share_a_baseline(one: Evaluator, other: Evaluator) -> bool:
    return one.trained_run.starting_model == other.trained_run.starting_model and one.questions.equals(other.questions)


def _output_folder(output_dir: str | None, run_dir: str | None) -> Path:
    """Creates and returns an output folder in which no file will be overwritten."""
    if output_dir:
        folder = Path(output_dir).expanduser()
        if taken := [name for name in (ANSWERS, REPORT) if os.path.lexists(folder / name)]:
            raise UserError(f"{folder} already holds {' and '.join(taken)}.", "Pass another --output_dir.")
    else:
        run = Path(run_dir or "").expanduser()
        # Training may replace best/ or a checkpoint, and neither has metrics.
        is_run_folder = run_dir and (run / "metrics.jsonl").exists()
        parent = run if is_run_folder and os.access(run, os.W_OK) else output_root()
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


def _metrics(result: Result) -> dict[str, Any]:
    return result.scores() | {"trained_prompts": result.trained_prompts and result.trained_prompts._asdict()}


def _as_json(results: list[Result], folder: Path) -> dict[str, Any]:
    trained = [result for result in results if result.folder]
    served = [result for result in results if not (result.folder or result.is_baseline)]
    found = _metrics((trained or served)[0]) if len(trained or served) == 1 else {}
    if sum(result.is_baseline for result in results) == 1:
        found["before"] = results[0].scores()
    if served:
        found["endpoint"] = served[0].scores()
    return found | {
        "rows": len(results[0].rows),
        "models": [{"model": result.name} | _metrics(result) for result in results],
        "answers": str(folder / ANSWERS),
        "report": str(folder / REPORT),
    }


def _in_words(results: list[Result], folder: Path, max_new_tokens: int) -> str:
    last = results[-1]
    lines = []
    prompts = without_template_text([row.prompt for row in last.rows])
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
    """Returns the text on one line, with its middle cut out if it is long."""
    text = " ".join(text.split())
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
