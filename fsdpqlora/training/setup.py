"""Extends a resolved job with what only training needs, and checks the job before training starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fsdpqlora.config.metric_names import REWARD
from fsdpqlora.data.dataset import TrainingData, show_first_row
from fsdpqlora.data.loader import Loader
from fsdpqlora.data.step_source import StepSource
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import UserError, counted
from fsdpqlora.extensions.callback import Callback
from fsdpqlora.extensions.user_code import UserCode
from fsdpqlora.model.build import Model
from fsdpqlora.model.cache.supply import stored_tensors
from fsdpqlora.model.images.inputs import ImageFeeder
from fsdpqlora.model.precision import Precision
from fsdpqlora.model.probe import probe_model
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.objectives.base import Objective
from fsdpqlora.objectives.custom import Custom
from fsdpqlora.objectives.grpo.rewards import Rewards
from fsdpqlora.planning.between_steps import Answering
from fsdpqlora.runs.record import read_record
from fsdpqlora.runs.resume import ResumeState
from fsdpqlora.system.logging import log
from fsdpqlora.system.process import tune_heap
from fsdpqlora.training.callbacks.sample_loss import fixed_sample
from fsdpqlora.training.images import feeder_for, with_run_images
from fsdpqlora.training.resolve import Job
from fsdpqlora.training.saved_template import SavedTemplate, find_first_stage, template_to_save
from fsdpqlora.training.scoring import (
    ScoredSplit,
    answering_for,
    fingerprints_of,
    prepare_rewards,
    prepare_scoring,
    stop_tokens,
)
from fsdpqlora.training.template_tokens import untrained_tokens
from fsdpqlora.weights.fingerprint import has_fingerprint
from fsdpqlora.weights.lazy import LazyStateDict


class DataSummary(NamedTuple):
    """Holds what every rank knows about the data."""

    steps_per_epoch: int | None  # None for a stream that was not counted
    held_out_steps: dict[str, int]  # for "eval" and "test", where the run has that data
    reasoning_column: str | None
    template: SavedTemplate
    fingerprint: str
    first_epoch_fingerprint: str
    eval_fingerprint: str | None


@dataclass(frozen=True, kw_only=True)
class TrainingJob(Job):
    spec: ModelSpec
    summary: DataSummary
    callbacks: Sequence[Callback]  # the user's
    custom_objective: dict[str, Any] | None  # as in `RunRecord`
    scoring: dict[str, ScoredSplit]  # only on rank 0
    metric_fingerprints: dict[str, str]  # by name
    answering: Answering | None
    stop_tokens: list[int]  # for a run that generates
    rewards: Rewards | None  # only on rank 0

    @property
    def image_tokens(self) -> int:
        """Returns the tokens of the largest image that this run has, or else that its first stage had."""
        if self.spec.images:
            return self.spec.images.most_tokens
        first_stage = read_record(Path(self.model.init_adapter).expanduser()) if self.model.init_adapter else None
        earlier = self.resume.record if self.resume else first_stage
        return earlier.image_tokens if earlier and self.pretrained.image_processor else 0

    def with_trainable_tokens(self, tokens: list[str]) -> "TrainingJob":
        pretrained = self.pretrained.with_tokens(tokens)
        return replace(self, pretrained=pretrained, spec=replace(self.spec, pretrained=pretrained))

    def image_feeder(self, stored: LazyStateDict | None, world: World) -> ImageFeeder | None:
        asked = (image for split in self.scoring.values() for request in split.requests for image in request.images)
        return feeder_for(self, self.spec, stored, asked, world)

    def step_source(self, batch_size: int, world: World) -> StepSource:
        probe = self.spec.probe
        shape = (batch_size, self.workload.rows_per_step, world.size, probe.supports_varlen, probe.shares_prefixes)
        samplers = {"train": self.data.training, **self.data.held_out} if self.data else {}
        shares = self.workload.prefix_to_share(self.spec, self.objective) is not None
        length = self.model.context_length
        delivery = self.spec.images.delivery if self.spec.images else None
        loaders = {split: Loader(sampler, *shape, length, shares, delivery) for split, sampler in samplers.items()}
        return StepSource(loaders=loaders, seed=self.model.seed, world=world, make_step=self.objective.make_step)


def set_up_training(job: Job, precision: Precision, world: World, code: UserCode) -> TrainingJob:
    if world.device.type == "cpu":
        tune_heap(job.pretrained.hidden_size)
    summary = world.run_on_main(lambda: _summarize(job))
    rows_per_step = job.workload.rows_per_step
    _warn_if_it_cannot_stop_early(job, summary.steps_per_epoch)
    job.objective.check_step_size(rows_per_step, job.flags.packing)
    # A run that ends within its first epoch can resume if the first epoch's data is unchanged.
    is_one_epoch = job.steps <= (summary.steps_per_epoch or 0)
    if job.resume and not (is_one_epoch and job.resume.record.data_fingerprint == summary.first_epoch_fingerprint):
        job.resume.check_data(job.flags, summary.fingerprint, summary.template.formats)
    pretrained = replace(job.pretrained, shipped_template=summary.template.source)
    probe = world.run_on_main(lambda: probe_model(pretrained.hf_config, job.probed_model))
    spec = ModelSpec(job.model, pretrained, probe, precision, job.resumed_adapters)
    spec = with_run_images(job, spec, world.device, world)
    if not spec.probe.supports_varlen and job.plan.batch_size != 1 and rows_per_step != 1:
        log.info("This model cannot use variable-length attention, so each row gets a micro-step of its own")
    if job.model.random_weights:
        log.warning("The weights are random, so this run only shows speed and memory. Its result is useless.")
    objective, custom = _custom_objective(job, code, world)
    if job.resume:
        job.resume.check_objective(custom)
    with world.together():
        scoring = prepare_scoring(job, spec, summary.template, code.functions) if world.is_main else {}
        has_rewards = world.is_main and objective.rollouts
        rewards = prepare_rewards(job, spec, summary.template, code.functions) if has_rewards else None
    fingerprints = world.broadcast(fingerprints_of(scoring) | ({REWARD: rewards.fingerprint} if rewards else {}))
    if job.resume and objective.rollouts:
        job.resume.check_reward(fingerprints[REWARD], job.steps)
    requests = [request for split in scoring.values() for request in split.requests]
    answering = world.run_on_main(lambda: answering_for(job, spec, requests))
    return TrainingJob(
        **vars(replace(job, pretrained=pretrained, objective=objective)),
        spec=spec,
        summary=summary,
        callbacks=code.callbacks,
        custom_objective=custom,
        scoring=scoring,
        metric_fingerprints=fingerprints,
        answering=answering,
        stop_tokens=world.run_on_main(lambda: stop_tokens(job, summary.template) if answering else []),
        rewards=rewards,
    )


def _warn_if_it_cannot_stop_early(job: Job, steps_per_epoch: int | None) -> None:
    schedule, patience = job.trainer.eval_steps, job.trainer.early_stopping
    if schedule == "epoch":
        schedule = steps_per_epoch or 1  # an uncounted stream's epochs may be that short
    between = (job.steps - 1) // schedule if isinstance(schedule, int) else len(schedule)
    if between < patience:
        log.warning(
            f"--early_stopping {patience} cannot stop a run with {counted(between, 'evaluation')} before its end."
        )


def _custom_objective(job: Job, code: UserCode, world: World) -> tuple[Objective, dict[str, Any] | None]:
    if code.objective is None:
        return job.objective, None
    if job.objective.examples:
        raise UserError(
            f"A loss from Python trains on single answers, and this run's objective is {job.flags.objective}.",
            'To train on the good answers, pass Config(objective="sft").',
        )
    objective = Custom(code.objective, job.pretrained.tokenizer, world)
    return objective, world.run_on_main(lambda: objective.describe(fixed_sample(job.data.training)))  # type: ignore[union-attr]


def _summarize(job: Job) -> DataSummary:
    data: TrainingData = job.data  # type: ignore[assignment]  # rank 0 has it
    show_first_row(data)
    first_stage = find_first_stage(job.model, data.encoder.config, job.resume)
    rows_per_step = job.workload.rows_per_step
    return DataSummary(
        steps_per_epoch=math.ceil(data.training.rows / rows_per_step) if data.training.is_counted else None,
        held_out_steps={split: math.ceil(each.rows / rows_per_step) for split, each in data.held_out.items()},
        reasoning_column=data.reasoning_column,
        template=template_to_save(data, first_stage),
        fingerprint=data.training.fingerprint,
        first_epoch_fingerprint=data.training.first_epoch_fingerprint,
        eval_fingerprint=f"{data.evaluation.fingerprint} {data.evaluation.tokens}" if data.evaluation else None,
    )


def check_weights(job: Job, model: Model) -> list[str]:
    """Checks the base model on rank 0, and returns the untrained template tokens that should become trainable."""
    config = job.model
    if model.stored and job.resume:
        job.resume.check_weights(config.model_name, partial(has_fingerprint, model.stored))
    elif model.stored and config.init_adapter:
        record = read_record(Path(config.init_adapter).expanduser())
        if record and not has_fingerprint(model.stored, record.model_fingerprint):
            log.warning(
                f"--init_adapter {config.init_adapter} was trained on {record.base_model}, whose weights "
                f"are not those of --model_name {config.model_name}. The adapter may not work on this model."
            )
    return untrained_tokens(job.data, model) if job.data else []


def check_base_of_finished_run(spec: ModelSpec, resume: ResumeState) -> None:
    """Checks a local base model on rank 0. A model from the hub is pinned to the run's commit, and needs no check."""
    if not spec.pretrained.files.commit and not spec.config.random_weights:
        resume.check_weights(spec.config.model_name, partial(has_fingerprint, stored_tensors(spec)))
