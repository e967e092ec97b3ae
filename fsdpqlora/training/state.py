"""Holds a run's parts and its progress, which the loop and its callbacks share."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from fsdpqlora.checkpoint.save_load import Checkpoint
from fsdpqlora.data.batch import Position
from fsdpqlora.errors import UserError
from fsdpqlora.export.exporter import Exporter
from fsdpqlora.objectives.context import RunContext
from fsdpqlora.planning.plan import Plan
from fsdpqlora.runs.history import History, Line
from fsdpqlora.training.setup import TrainingJob
from fsdpqlora.training.step import TrainStep


@dataclass(kw_only=True)
class TrainState(RunContext):
    job: TrainingJob
    train_step: TrainStep
    plan: Plan
    history: History
    exporter: Exporter
    checkpoint: Checkpoint | None  # the checkpoint that the run resumes from
    resources: ExitStack  # closed when training ends, however it ends
    callbacks: list[Any] = field(default_factory=list)

    position: Position
    should_save: bool = False  # whether the schedule or a callback asks for a checkpoint of this step
    stop_reason: str | None = None  # why the run finishes early. All ranks must set it together

    @property
    def is_over(self) -> bool:
        return self.step >= self.steps or bool(self.stop_reason and self.step)

    def emit(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(*arguments)

    def rejection(self) -> UserError | None:
        """Returns the first callback's reason not to save the current weights, or None."""
        return next(filter(None, (callback.reject_weights() for callback in self.callbacks)), None)

    def is_logged(self, line: Line) -> bool:
        """Returns whether --logging_steps selects this line of the history."""
        return "loss" not in line or line["step"] % self.job.trainer.logging_steps == 0 or line["step"] == self.steps
