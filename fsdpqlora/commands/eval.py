"""`fsdpqlora eval` has runs or a server answer held-out examples, scores the answers, and writes a report."""

import json
import os
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from fsdpqlora.config.types import listed
from fsdpqlora.errors import UserError, counted, explaining_write_errors
from fsdpqlora.evaluation.endpoint import Endpoint
from fsdpqlora.evaluation.endpoint_evaluator import EndpointEvaluator
from fsdpqlora.evaluation.evaluator import Evaluator
from fsdpqlora.evaluation.metric_choice import MetricChoice
from fsdpqlora.evaluation.questions import read_questions, reading_flags
from fsdpqlora.evaluation.report import report
from fsdpqlora.evaluation.results import Evaluation, Result
from fsdpqlora.evaluation.summary import ANSWERS, REPORT, in_words, summary_json
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.extensions.user_code import Function
from fsdpqlora.generation.prompts import read_kwargs
from fsdpqlora.generation.request import most_image_tokens
from fsdpqlora.launcher.generation import RankFlags, generation_ranks
from fsdpqlora.runs.naming import output_root
from fsdpqlora.system.atomic import atomic_write
from fsdpqlora.system.files import check_writable
from fsdpqlora.system.logging import console, log, visible

SPLIT_FLAGS = ("dataset", "eval_dataset", "eval_split", "eval_fraction", "eval_grouping", "eval_samples")
# The flags that only a run needs, with their defaults.
RUN_FLAGS: dict[str, Any] = dict.fromkeys(("model_name", "weight_cache", "gpu_memory", "host_memory"))
RUN_FLAGS |= {"before": False, "trust_remote_code": False, "device": "auto", "world_size": -1}
RUN_FLAGS |= {"sharding_strategy": "auto"}


def main(as_json: bool, **options: Any) -> None:
    evaluation = evaluate({}, **options)
    print(json.dumps(summary_json(evaluation)) if as_json else visible(in_words(evaluation)))


def evaluate(
    functions: dict[str, Function],
    run_dir: str | list[str] | None,
    dataset: str | list[str] | None,
    endpoint: str | None,
    endpoint_model: str | None,
    dataset_split: str | None,
    dataset_samples: int | None,
    metric: str | list[str] | None,
    database: str | None,
    match: str | None,
    max_new_tokens: int | None,
    output_dir: str | None,
    **flags: Any,
) -> Evaluation:
    """`functions` are the metrics that were passed from Python, by their values in `metric`."""
    with console(is_main=True, verbose=False, keep_stdout_clean=True):
        read_kwargs(flags["chat_template_kwargs"])
        _check_what_is_scored(bool(run_dir), bool(dataset), endpoint, endpoint_model, flags)
        choice = MetricChoice(metric, functions, database, match)
        server = Endpoint(endpoint) if endpoint else None
        ranks = RankFlags.take(flags if run_dir else flags | {"device": "cpu"})
        reading = {flag: value for flag, value in flags.items() if flag not in RUN_FLAGS and flag != "batch_size"}
        explicit = reading_flags(dataset, dataset_split, dataset_samples, reading)
        base, is_trusted, weight_cache = flags["model_name"], flags["trust_remote_code"], flags["weight_cache"]
        open_run = partial(TrainedRun.open, base=base, trust_remote_code=is_trusted, weight_cache=weight_cache)
        runs = {name: open_run(name) for name in listed(run_dir)}
        evaluators = [
            Evaluator(name, run, read_questions(run, dataset, explicit, choice.needs_rows))
            for name, run in runs.items()
        ]
        _check_same_examples(evaluators, has_one_dataset=bool(dataset))
        served = None
        if server and dataset:
            served = EndpointEvaluator(server, endpoint_model, dataset, explicit, next(iter(runs.values()), None))
            if evaluators and len(served.samples) != len(evaluators[0].samples):
                cause = f"{served.name} and {evaluators[0].name} would not be asked the same rows."
                raise UserError(cause, "Evaluate each by itself.")
        scored: list[Any] = evaluators or [served]
        metrics, main_metric = choice.choose(scored[0].samples, {name: run.record for name, run in runs.items()})
        data_name = evaluators[0].questions.name if evaluators else scored[0].data_name
        baselines = _before_training(evaluators, open_run) if flags["before"] else {}
        folder = _output_folder(output_dir, next(iter(runs), None))
        if not dataset:  # the limit in training was chosen for these examples
            max_new_tokens = max_new_tokens or max(run.record.config.max_new_tokens or 0 for run in runs.values())
        max_new_tokens = max_new_tokens or max(each.default_new_tokens() for each in [*baselines, *scored])

        order = [*baselines, *evaluators, served]
        found: dict[Any, Result] = {}
        with closing(_results(served, baselines, evaluators, ranks, max_new_tokens)) as results:
            for evaluator, result in results:
                failure = result.score(metrics)
                found[evaluator] = result
                so_far = [found[each] for each in order if each in found]
                evaluation = Evaluation(so_far, main_metric, data_name, match, max_new_tokens, folder)
                _write(evaluation)
                if failure:
                    raise UserError(f"{failure}\nThe answers and the other scores are kept in {folder / ANSWERS}")
    return evaluation


def _results(
    served: EndpointEvaluator | None,
    baselines: dict[Evaluator, Evaluator | None],
    evaluators: list[Evaluator],
    flags: RankFlags,
    max_new_tokens: int,
) -> Generator[tuple[Evaluator | EndpointEvaluator, Result], None, None]:
    if served:  # first, because a server is the likeliest to fail
        log.info(f"Asking {served.name} {counted(len(served.asked), 'prompt')}")
        yield served, served.run(max_new_tokens, flags.batch_size)
    if not evaluators:
        return
    with generation_ranks(flags) as ranks:
        for loaded in [*(baseline for baseline, owner in baselines.items() if not owner), *evaluators]:
            requests = loaded.requests(max_new_tokens)
            context = max(len(request.prompt) + request.max_new_tokens for request in requests)
            ranks.load(loaded.trained_run, context, len(requests), most_image_tokens(requests))
            for evaluator in [*(baseline for baseline, owner in baselines.items() if owner is loaded), loaded]:
                log.info(f"Asking {evaluator.name} {counted(len(evaluator.questions.asked), 'prompt')}")
                with ranks.generating(adapters=evaluator is loaded) as scheduler:
                    result = evaluator.run(scheduler, max_new_tokens)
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


def _check_same_examples(evaluators: list[Evaluator], has_one_dataset: bool) -> None:
    def examples_of(evaluator: Evaluator) -> Any:
        config = evaluator.trained_run.record.config
        flags = SPLIT_FLAGS[1:] if config.eval_dataset else SPLIT_FLAGS
        return len(evaluator.questions.asked), has_one_dataset or [getattr(config, flag) for flag in flags]

    for evaluator in evaluators[1:]:
        if examples_of(evaluator) != examples_of(evaluators[0]):
            fix = "Evaluate each by itself." if has_one_dataset else "Pass one --dataset for all."
            raise UserError(f"{evaluators[0].name} and {evaluator.name} would not be asked the same rows.", fix)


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


def _write(evaluation: Evaluation) -> None:
    lines = (line for result in evaluation.results for line in result.lines())
    answers = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
    with explaining_write_errors(f"{evaluation.folder} cannot be written"):
        for name, text in ((ANSWERS, answers), (REPORT, report(evaluation))):
            with atomic_write(evaluation.folder / name) as file:
                file.write_text(text, encoding="utf-8", errors="replace")
