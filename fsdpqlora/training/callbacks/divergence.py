"""Keeps diverged weights out of checkpoints and results, and names the last good state when a run fails."""

import math
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from fsdpqlora.checkpoint.format import DamagedCheckpoint, read_manifest
from fsdpqlora.data.batch import MicroBatch, Step
from fsdpqlora.data.loader import Loader, StepRows
from fsdpqlora.errors import Diverged, UserError
from fsdpqlora.runs.record import read_record
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.callbacks.sample_loss import SampleLoss, fixed_sample
from fsdpqlora.training.setup import TrainingJob
from fsdpqlora.training.step import Metrics, sum_over_ranks

LOWER_THE_RATE = "Training has probably diverged: lower --lr. --check_divergence false accepts such weights."


class DivergenceGuard(Callback):
    sample_loss: SampleLoss | None = None  # None with --check_divergence false
    _updates = 0
    _unchecked_batch: MicroBatch[Any] | None = None  # from the last update
    _loss_is_finite = True

    @staticmethod
    def applies_to(job: TrainingJob) -> bool:
        return not job.objective.rollouts

    @property
    def best_is_a_check(self) -> bool:
        """Returns whether the supervised loss chooses `best/`. Any other score can improve on ruined weights."""
        job = self.state.job
        return not (job.objective.examples or job.custom_objective or job.trainer.metrics)

    def on_start(self) -> None:
        state = self.state
        if not state.job.trainer.check_divergence:
            return
        state.watchdog.pause()  # a stream may take long to yield its first examples
        source = replace(state.source, make_step=lambda loader, rows, split: loader.split_step(rows))
        if sample := list(source.steps("train", _sample_steps)):
            # Where likelihoods may fall in a healthy run, the loss may rise by half the loss of random guessing.
            margin = math.log(state.job.pretrained.vocab_size) / 2 if state.job.objective.may_lower_likelihood else 1.0
            saved = state.checkpoint.state.get("sample_loss") if state.checkpoint else None
            self.sample_loss = SampleLoss(partial(self._cross_entropy, sample), margin, saved)

    def on_resume(self, saved: dict[str, Any]) -> None:
        state = self.state
        self._updates = state.train_step.grad_scaler.updates
        if self.sample_loss and not saved.get("sample_loss"):  # the checkpoint was saved without the check
            self.sample_loss.loss(state.step)
            if state.resume and state.resume.record.result_steps == state.step:
                self.sample_loss.accept(state.step)

    def on_step_end(self, step: Step, metrics: Metrics) -> None:
        if (updates := self.state.train_step.grad_scaler.updates) > self._updates:
            self._updates = updates
            self._unchecked_batch = (self.state.train_step.last_step or step).micro_batches[0]

    def on_save(self, saved: dict[str, Any]) -> None:
        if self.sample_loss and self.state.should_save and self.sample_loss.has_not_recovered(self.state.step):
            self._stop_if_ruined()
        saved["sample_loss"] = self.sample_loss.state(self.state.step) if self.sample_loss else None

    def reject_weights(self) -> UserError | None:
        # An evaluation loss that was never finite points to bad examples instead of divergence, so it is ignored.
        losses = list(self.state.history.evaluations.values())
        if any(loss is not None for loss in losses) and losses[-1] is None:
            return self._no_finite_loss()
        return self.sign_of_divergence()

    def on_train_end(self) -> None:
        self._stop_if_ruined()
        if error := self.sign_of_divergence():
            raise error

    def on_error(self, error: UserError) -> None:
        if isinstance(error, Diverged):
            last_good = self.state.world.run_on_main(self._last_good_state)
            raise UserError(error.cause, f"{error.fix} {last_good}") from None

    def sign_of_divergence(self) -> Diverged | None:
        """Returns an error if the training data shows that the weights have diverged."""
        sample = self.sample_loss
        scaler = self.state.train_step.grad_scaler
        if not self._gives_finite_loss() or (sample and sample.is_no_longer_finite(self.state.step)):
            return self._no_finite_loss()
        if sample and (cause := sample.cause(self.state.step)):
            return Diverged(cause, scaler.likely_cause())
        return Diverged(scaler.describe_skips(), scaler.likely_cause()) if scaler.is_unstable() else None

    def _stop_if_ruined(self) -> None:
        if self.sample_loss and (cause := self.sample_loss.cause(self.state.step)):
            raise Diverged(cause, LOWER_THE_RATE)

    def _no_finite_loss(self) -> Diverged:
        cause = f"After step {self.state.step:,} the weights no longer give a finite loss."
        return Diverged(cause, self.state.train_step.grad_scaler.likely_cause())

    def _gives_finite_loss(self) -> bool:
        """Returns whether the loss is still finite on a batch whose loss was finite before the last update."""
        runner = self.state.runner
        if self._unchecked_batch is not None:
            with runner.evaluating():
                loss = runner.forward(self._unchecked_batch)[0].logprobs.sum().item()
            self._loss_is_finite = all(map(math.isfinite, runner.world.all_gather_object(loss)))
            self._unchecked_batch = None
        return self._loss_is_finite

    def _cross_entropy(self, steps: list[Step]) -> float:
        """Returns the mean loss over the target tokens. Like training, it skips losses that are not finite."""
        runner = self.state.runner
        sums = {"loss": 0.0, "targets": 0.0}
        with runner.evaluating():
            for batch in (batch for step in steps for batch in step.micro_batches):
                self.state.watchdog.feed()  # `check` would raise after a signal, before the last save
                logprobs = runner.forward(batch)[0].logprobs.cpu()
                finite = logprobs[logprobs.isfinite()]
                sums["loss"] -= finite.sum().item()
                sums["targets"] += len(finite)
        sums = sum_over_ranks(runner.world.all_gather_object(sums))
        return sums["loss"] / sums["targets"] if sums["targets"] else math.nan

    def _last_good_state(self) -> str:
        """Returns a message that lists the saved states that passed the check and precede any skipped steps."""
        folder = self.state.folder
        suspect = self.state.train_step.grad_scaler.first_suspect_step
        checkpoints = folder.checkpoints(before_step=suspect)
        places = [f"the checkpoint {path}" for path in islice(filter(self._is_good, reversed(checkpoints)), 1)]
        steps = folder.record.result_steps
        if steps and steps <= (suspect or steps) and self._is_good(folder.checkpoint_path(steps)):
            places.append(f"the result of step {steps:,} in {folder.path}")
        if (best := read_record(folder.best)) and best.steps:
            is_measured = self.sample_loss and self.sample_loss.is_good(best.steps, best.extra.get("sample_loss"))
            if is_measured or self.best_is_a_check:
                places.append(f"the best result in {folder.best}")
        message = "No state is known to be good."
        if places:
            message = f"The last good state is kept: {', and '.join(places)}."
        elif checkpoints:
            message += f" The last checkpoint with a finite loss is {checkpoints[-1]}."
        if suspect is not None and folder.holds_work():
            message += f" Anything else saved from step {suspect:,} on may hold ruined weights."
        return message

    def _is_good(self, checkpoint: Path) -> bool:
        try:
            return self._passed_the_check(read_manifest(checkpoint)["state"])
        except DamagedCheckpoint:
            return False

    def _passed_the_check(self, saved: dict[str, Any]) -> bool:
        return bool(self.sample_loss and self.sample_loss.is_good(saved["step"], saved.get("sample_loss")))


def _sample_steps(loader: Loader) -> list[StepRows]:
    rows = [[document] for document in fixed_sample(loader.sampler)]
    return [StepRows(rows[first : first + loader.rows_per_step]) for first in range(0, len(rows), loader.rows_per_step)]
