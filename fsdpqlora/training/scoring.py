"""Prepares what `--metric` and `--reward` ask and score during a run, with `eval`'s own code. Only rank 0 does this."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fsdpqlora.config.flags import GENERATION_BATCH_SIZE
from fsdpqlora.config.metric_names import is_function, metric_specs
from fsdpqlora.config.sections import ObjectiveConfig, section
from fsdpqlora.data.dataset import TrainingData
from fsdpqlora.data.document import hash64
from fsdpqlora.errors import UserError
from fsdpqlora.evaluation.evaluator import DEFAULT_NEW_TOKENS, Evaluator
from fsdpqlora.evaluation.questions import read_questions
from fsdpqlora.export.trained_run import RunSource, TrainedRun
from fsdpqlora.extensions.user_code import Function
from fsdpqlora.generation.probe import probe_cache_mode
from fsdpqlora.generation.prompts import Prompter
from fsdpqlora.generation.request import Request
from fsdpqlora.generation.scheduling.scheduler import check_room
from fsdpqlora.metrics.base import Metric
from fsdpqlora.metrics.selection import make_metric, prepare_named
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.objectives.grpo.rewards import Rewards
from fsdpqlora.planning.between_steps import Answering
from fsdpqlora.planning.generation import Demand, for_generating
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.logging import quiet_below
from fsdpqlora.training.resolve import Job
from fsdpqlora.training.saved_template import SavedTemplate, find_first_stage, template_to_save

MAX_ROLLOUTS_AT_ONCE = 256


@dataclass(frozen=True)
class ScoredSplit:
    evaluator: Evaluator
    requests: list[Request]
    metrics: list[Metric]


def prepare_scoring(
    job: Job, spec: ModelSpec, template: SavedTemplate, functions: dict[str, Function]
) -> dict[str, ScoredSplit]:
    """Returns "eval" and "test", where the run has that data. It imports the functions that the flags name."""
    specs = metric_specs(job.flags.metric)
    splits = {}
    for split, evaluator, requests in _questions(job, spec, template, any(map(is_function, specs))) if specs else ():
        metrics = [make_metric(each, functions, job.flags.database) for each in specs]
        for metric in metrics:
            prepare_named(metric, evaluator.samples)
        splits[split] = ScoredSplit(evaluator, requests, metrics)
    return splits


def fingerprints_of(splits: dict[str, ScoredSplit]) -> dict[str, str]:
    """Returns a hash for each metric, which changes with its code, its database and the answers' token limit."""
    return {
        metric.name: f"{hash64(ascii((metric.fingerprint, split.requests[0].max_new_tokens)).encode()) % 2**64:016x}"
        for split in list(splits.values())[:1]
        for metric in split.metrics
    }


def prepare_rewards(job: Job, spec: ModelSpec, template: SavedTemplate, functions: dict[str, Function]) -> Rewards:
    assert job.data
    if job.pretrained.tokenizer is None:
        raise UserError(
            "A reward reads the answers as text, and the model has no tokenizer.", "Pass a --tokenizer_name."
        )
    prompter = Prompter.for_reading(_as_it_will_be_saved(job, job.data, spec, template, "train"))
    config = section(ObjectiveConfig, job.flags)
    rewards = Rewards(config, job.flags.database, functions, prompter, stop_tokens(job, template))
    rewards.prepare(job.data)
    return rewards


def stop_tokens(job: Job, template: SavedTemplate) -> list[int]:
    tokenizer = job.pretrained.tokenizer
    return job.pretrained.files.stop_tokens(template.end_tokens or [tokenizer.eos_token_id])


def answering_for(job: Job, spec: ModelSpec, requests: list[Request]) -> Answering | None:
    context = max((len(request.prompt) + request.max_new_tokens for request in requests), default=0)
    return _answering(job, spec, context, len(requests))


def planned_answering(job: Job, spec: ModelSpec) -> Answering | None:
    """Returns what the run would generate, for `plan`. It imports no function."""
    if not metric_specs(job.flags.metric):
        return answering_for(job, spec, [])
    if not job.data or job.flags.streaming:
        new_tokens = 0 if job.objective.rollouts else job.flags.max_new_tokens or DEFAULT_NEW_TOKENS
        return _answering(job, spec, job.workload.longest + new_tokens, job.flags.eval_samples or GENERATION_BATCH_SIZE)
    template = template_to_save(job.data, find_first_stage(job.model, job.data.encoder.config, job.resume))
    splits = _questions(job, spec, template, needs_rows=False)
    return answering_for(job, spec, [request for *_, requests in splits for request in requests])


def _answering(job: Job, spec: ModelSpec, context: int, prompts: int) -> Answering | None:
    """Adds the objective's rollouts to what `--metric` asks."""
    sequences = min(prompts, GENERATION_BATCH_SIZE)
    if job.objective.rollouts:
        context = max(context, job.workload.longest)
        sequences = max(sequences, min(job.workload.rows_in_a_full_step, MAX_ROLLOUTS_AT_ONCE))
    if not sequences:
        return None
    demand = Demand(min(context, spec.pretrained.max_positions or context), sequences)
    return Answering(demand, probe_cache_mode(for_generating(spec)))


def _questions(
    job: Job, spec: ModelSpec, template: SavedTemplate, needs_rows: bool
) -> Iterator[tuple[str, Evaluator, list[Request]]]:
    assert job.data
    fetching = {"fetch_images": True} if job.flags.fetch_images else {}
    for split in job.data.held_out:
        run = _as_it_will_be_saved(job, job.data, spec, template, split)
        with quiet_below(logging.WARNING):  # the run has just described this data
            evaluator = Evaluator(split, run, read_questions(run, None, fetching, needs_rows))
        requests = evaluator.answer_requests(job.flags.max_new_tokens or evaluator.default_new_tokens())
        try:
            for request in requests:
                check_room(request.prompt, spec.pretrained.max_positions or math.inf)
        except UserError as error:
            raise UserError(f"--metric cannot ask all of {evaluator.questions.name}. {error}") from None
        yield split, evaluator, requests


def _as_it_will_be_saved(
    job: Job, data: TrainingData, spec: ModelSpec, template: SavedTemplate, split: str
) -> TrainedRun:
    """Returns what `eval` would open, so that both ask the same prompts."""
    flags = {}
    if split == "test":
        flags = dict.fromkeys(("eval_dataset", "eval_fraction", "eval_samples")) | {"eval_split": job.flags.test_split}
    record = RunRecord(
        config=job.recorded_flags(template.formats, data.reasoning_column, **flags),
        data_fingerprint=data.training.fingerprint,
        ranks=[{}],  # it is this machine's own run, and no pushed copy
        prompt_formats=template.formats,
        end_tokens=template.end_tokens,
    )
    tokenizer = replace(job.pretrained, shipped_template=template.source).shipped_tokenizer
    folder = folder_of(job.flags)
    source = RunSource(str(folder), None, trust_remote_code=False, trained=True, weight_cache=None)
    return TrainedRun(folder, record, replace(spec, pretrained=replace(job.pretrained, tokenizer=tokenizer)), source)
