"""Finishes a run whose evaluations have stopped improving. It reads only the history, so it survives resuming."""

from typing import Any

from fsdpqlora.errors import counted
from fsdpqlora.runs.history import Line, criterion, merit
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.setup import TrainingJob


class EarlyStopping(Callback):
    @staticmethod
    def applies_to(job: TrainingJob) -> bool:
        return job.trainer.early_stopping > 0

    def on_resume(self, saved: dict[str, Any]) -> None:
        self._check()

    def on_log(self, line: Line) -> None:
        if "eval_loss" in line:
            self._check()

    def _check(self) -> None:
        state = self.state
        config = state.job.trainer
        name = criterion(config.metrics)
        merits = {line["step"]: merit(line, config.metrics) for line in state.history.lines if name in line}
        best = max(merits, key=merits.__getitem__, default=0)  # the first of equal ones
        if (since := sum(step > best for step in merits)) >= config.early_stopping:
            state.stop_reason = f"{name} has not improved in {counted(since, 'evaluation')} since step {best:,}"
