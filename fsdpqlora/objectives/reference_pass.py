"""Computes the reference log-probabilities that a run still lacks, while the model has its initial weights."""

import math
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from fsdpqlora.data.batch import Step
from fsdpqlora.data.loader import Loader, StepRows
from fsdpqlora.data.step_source import Select
from fsdpqlora.errors import UserError
from fsdpqlora.objectives.context import RunContext
from fsdpqlora.objectives.reference import ReferenceTable
from fsdpqlora.objectives.reference_weights import restore_init_adapter
from fsdpqlora.system.logging import ONCE, Progress, log

LABEL = "Computing the reference"


class ReferencePass:
    def __init__(self, objective: Any, run: RunContext) -> None:
        self._objective = objective  # a `PreferenceObjective`
        self._run = run
        self._table = objective.reference  # only rank 0 has a table
        if run.world.is_main and not self._table:
            self._table = ReferenceTable(run.folder, run.save_minutes, is_resumed=run.resume is not None)
        self._has_begun = False

    def run(self) -> ReferenceTable | None:
        """Returns the table on rank 0. The computed values are saved even if the pass fails."""
        run = self._run
        world = run.world
        if run.resume and not run.resume.checkpoints:  # training starts again from --init_adapter
            restore_init_adapter(run)
        try:
            if not self._objective.same_answers_each_epoch:
                self._compute("train", lambda loader: islice(loader.endless(run.source.seed), run.steps), run.steps)
            elif world.run_on_main(lambda: self._table.covered_steps) < run.steps:
                count = min(run.steps, run.steps_per_epoch or run.steps)
                self._compute("train", lambda loader: islice(loader.epoch(), run.steps), count)
                world.run_on_main(lambda: self._table.cover(run.steps))
            for split, count in run.held_out_steps.items():
                self._compute(split, Loader.epoch, count)
        finally:
            if world.is_main:
                self._table.save()
        return self._table

    def _compute(self, split: str, select: Select, count: int) -> None:
        run = self._run
        known = set(self._table.table(split)) if self._table else set()
        source = replace(run.source, make_step=partial(self._batches_missing_ref_logprobs, known))
        run.watchdog.pause()  # a stream may take long to yield its first examples
        with Progress(LABEL, count) as progress:
            for step in source.steps(split, select):
                if step.micro_batches:
                    self._score(split, step.micro_batches)
                    run.watchdog.pause()
                progress.advance()

    def _batches_missing_ref_logprobs(self, known: set[int], loader: Loader, rows: StepRows, split: str) -> list[Step]:
        """Returns whole training micro-batches, so that both passes round alike and the first margin is 0."""
        steps = self._objective.split_step(loader, rows)
        missing = []
        for batches in zip(*map(self._objective.scored_batches, steps), strict=True):
            keys = {key for batch in batches for key in batch.answer_keys}
            if not keys <= known:
                missing.append(batches)
                known |= keys
        return [Step([batches[rank] for batches in missing], 0, 0, 0) for rank in range(len(steps))]

    def _score(self, split: str, batches: list[Any]) -> None:
        run = self._run
        if not self._has_begun:
            self._has_begun = True
            if run.resume and run.resume.checkpoints:
                restore_init_adapter(run)
            log.info(f"{LABEL}: the log-probabilities that the model gives each answer before training", extra=ONCE)
        values = self._objective.answer_logprobs(run.runner, batches, run.watchdog.check, exact=split != "train")
        keys = [key for batch in batches for key in batch.answer_keys]
        ranks = run.world.all_gather_object(dict(zip(keys, values, strict=True)))
        logprobs = {key: value for rank in ranks for key, value in rank.items()}
        if not all(map(math.isfinite, logprobs.values())):
            raise UserError(
                "Before any training, the model gives an answer a log-probability that is not finite.",
                "Check the model's weights, or pass --precision bf16 or fp32.",
            )
        if self._table:
            self._table.add(split, logprobs)
