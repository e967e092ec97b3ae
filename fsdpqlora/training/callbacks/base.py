"""Defines the trainer's events, and lists the callbacks that get them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

from fsdpqlora.data.batch import Step
from fsdpqlora.errors import UserError
from fsdpqlora.runs.history import Line
from fsdpqlora.training.setup import TrainingJob
from fsdpqlora.training.state import TrainState
from fsdpqlora.training.step import Metrics, TrainStep

# Each event goes to these in order. The loggers are first, so that they connect before the stall timer starts.
CALLBACKS = [
    "loggers.loss_plot:LossPlot",
    "loggers.wandb:WandbLogger",
    "loggers.tensorboard:TensorBoardLogger",
    "loggers.console:ConsoleLogger",
    "int8_check:Int8Check",
    "expert_load:ExpertLoad",
    "disk_pace:DiskPace",
    "profiler:Profiler",  # closes before the final divergence check
    "divergence:DivergenceGuard",
    "reward_guard:RewardGuard",
    "best_result:BestResult",
    "allocator_watch:AllocatorWatch",
    "answer_scores:AnswerScores",
    "early_stopping:EarlyStopping",
    "user_callbacks:UserCallbacks",
]


class Callback:
    """Gets each event on every rank, unless it is `main_only`. The methods are in the order of a run."""

    main_only = False

    @staticmethod
    def applies_to(job: TrainingJob) -> bool:
        """Returns whether the job uses this callback. It runs before any weight is read, and may refuse the job."""
        return True

    @staticmethod
    @contextmanager
    def dry_run(train_step: TrainStep, largest: Step) -> Iterator[None]:
        """Wraps the dry run, so that the callback can allocate any GPU memory that it needs beyond a step's."""
        yield

    def __init__(self, state: TrainState) -> None:
        self.state = state

    def on_start(self) -> None:
        """The model has its initial weights. The objective is not set up yet, and no checkpoint is loaded."""

    def on_resume(self, saved: dict[str, Any]) -> None:
        """A checkpoint has been loaded. `saved` has what `on_save` added to it."""

    def on_train_begin(self) -> None:
        """The loop is about to take its first step, in a new or a resumed run."""

    def on_step_end(self, step: Step, metrics: Metrics) -> None:
        """A step is done. Whatever a callback adds to `metrics` is logged."""

    def on_measure(self, split: str, metrics: Metrics) -> None:
        """The loss on "eval" or "test" is known. Whatever a callback adds to `metrics` is logged."""

    def on_evaluate(self, metrics: Metrics) -> None:
        """An evaluation is done, and is not yet in the history."""

    def on_log(self, line: Line) -> None:
        """A step, an evaluation or the test has been added to the history."""

    def on_save(self, saved: dict[str, Any]) -> None:
        """A checkpoint is about to be written, with `saved` as its JSON state."""

    def on_saved(self) -> None:
        """The checkpoint has been written."""

    def reject_weights(self) -> UserError | None:
        """Returns why the current weights must not become a checkpoint or the result."""
        return None

    def on_train_end(self) -> None:
        """The last step is done, and is not saved yet."""

    def on_end(self) -> None:
        """The result and the finished record have been written."""

    def on_error(self, error: UserError) -> None:
        """The run is failing with this error. A callback may raise a more helpful error."""


def callbacks_for(job: TrainingJob) -> list[type[Callback]]:
    kinds = (resolve_name(f"fsdpqlora.training.callbacks.{name}") for name in CALLBACKS)
    return [kind for kind in kinds if kind.applies_to(job)]
