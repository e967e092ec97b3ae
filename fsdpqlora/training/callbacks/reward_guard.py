"""Checks for divergence in a run on a reward, by the reward on the held-out prompts or on fixed training prompts."""

import math
from typing import Any, NamedTuple

from fsdpqlora.config.metric_names import REWARD
from fsdpqlora.errors import Diverged
from fsdpqlora.metrics.summary import mean
from fsdpqlora.objectives.grpo import Grpo
from fsdpqlora.runs.history import Line
from fsdpqlora.training.callbacks.divergence import LOWER_THE_RATE, DivergenceGuard
from fsdpqlora.training.callbacks.sample_loss import STEPS_TO_RECOVER
from fsdpqlora.training.setup import TrainingJob

RECENT_STEPS = 3
STANDARD_ERRORS = 3


class Reward(NamedTuple):
    mean: float
    lowest: float  # of any one answer
    error: float = 0  # the mean's standard error

    def has_collapsed_from(self, start: "Reward") -> bool:
        """Rewards have no common scale, so the limit is halfway from the start to the lowest reward that was seen."""
        drop = start.mean - self.mean
        noise = STANDARD_ERRORS * math.hypot(start.error, self.error)
        return drop > max(noise, (start.mean - min(start.lowest, self.lowest)) / 2)


class RewardGuard(DivergenceGuard):
    """Sampling is slow, so a checkpoint is measured only if the training reward has collapsed, never on a signal."""

    _start: Reward | None = None
    _verdict: tuple[int, str | None] = (0, None)  # the last step that was measured, and what is wrong with it
    _failing_since: int | None = None

    @staticmethod
    def applies_to(job: TrainingJob) -> bool:
        return bool(job.objective.rollouts)

    @property
    def best_is_a_check(self) -> bool:
        return True

    def on_start(self) -> None:
        job = self.state.job
        self._split = "eval" if "eval" in self.state.held_out_steps else "train"
        self._measured_on = [job.summary.eval_fingerprint, job.metric_fingerprints[REWARD]]

    def on_resume(self, saved: dict[str, Any]) -> None:
        super().on_resume(saved)
        earlier = saved.get("sample_reward")
        if earlier and earlier["measured_on"] == self._measured_on and self.state.job.trainer.check_divergence:
            self._start = Reward(*earlier["start"])

    def on_train_begin(self) -> None:
        if self.state.job.trainer.check_divergence and not self._start:
            start = self._measure()
            self._start = start if math.isfinite(start.mean) else None

    def on_log(self, line: Line) -> None:
        if "eval_loss" in line and not self.state.is_over:  # the evaluation has just measured it
            self._check()

    def on_save(self, saved: dict[str, Any]) -> None:
        if not self._start:
            return
        is_suspect = self._training_reward_has_collapsed(self._start)
        if is_suspect and self.state.should_save:
            self._check()
        is_good = not is_suspect or self._verdict == (self.state.step, None)
        saved["sample_reward"] = {"start": self._start, "measured_on": self._measured_on, "is_good": is_good}

    def on_train_end(self) -> None:
        self._check()
        super().on_train_end()

    def sign_of_divergence(self) -> Diverged | None:
        step, cause = self._verdict
        collapse = Diverged(cause, LOWER_THE_RATE) if cause and step == self.state.step else None
        return super().sign_of_divergence() or collapse

    def _passed_the_check(self, saved: dict[str, Any]) -> bool:
        return saved.get("sample_reward", {}).get("is_good", False)

    def _training_reward_has_collapsed(self, start: Reward) -> bool:
        recent = mean(line[REWARD] for line in self.state.history.steps[-RECENT_STEPS:])
        return recent is not None and Reward(recent, recent).has_collapsed_from(start._replace(error=0))

    def _check(self) -> None:
        """Measures the current weights, and stops a run that has failed for longer than a dip lasts."""
        step = self.state.step
        if not self._start:
            return
        if not (now := self._measure()).has_collapsed_from(self._start):
            self._verdict = step, None
            self._failing_since = None
            return
        prompts = "the held-out prompts" if self._split == "eval" else "a sample of the training prompts"
        found = f"{now.mean:.3g}, against {self._start.mean:.3g} at the start"
        cause = f"After step {step:,} the reward on {prompts} is {found}."
        self._verdict = step, cause
        self._failing_since = self._failing_since or step
        if step - self._failing_since >= STEPS_TO_RECOVER:
            raise Diverged(cause, LOWER_THE_RATE)

    def _measure(self) -> Reward:
        objective = self.state.job.objective
        assert isinstance(objective, Grpo)
        metrics, lowest, error = objective.sampler.measure(self._split)
        return Reward(metrics[REWARD], lowest, error)
