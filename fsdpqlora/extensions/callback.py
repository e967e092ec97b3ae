"""Defines the callbacks that users write, and what those see of a run."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(kw_only=True)
class State:
    """Describes the run at one event. All ranks see the same values, apart from `rank`."""

    step: int  # the optimizer steps that are done
    max_steps: int
    metrics: dict[str, float]  # the latest value of each metric, such as `loss` and `eval_loss`
    history: list[dict[str, float]] = field(repr=False)  # the lines of metrics.jsonl, also those from before a resume
    output_dir: Path
    rank: int
    should_stop: bool = False
    should_save: bool = False

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def stop(self) -> None:
        """Ends the run after this step, as finished. One rank's call ends all ranks."""
        self.should_stop = True

    def save(self) -> None:
        """Saves a checkpoint after this step. One rank's call is enough."""
        self.should_save = True


class Callback:
    """Gets the trainer's events. Every rank runs its own copy, so guard printing and writing with `state.is_main`."""

    def on_train_begin(self, state: State) -> None:
        """The loop is about to take its first step, in a new or a resumed run."""

    def on_step_end(self, state: State) -> None:
        """An optimizer step is done and logged."""

    def on_evaluate(self, state: State) -> None:
        """An evaluation is done and logged. The first one comes before `on_train_begin`."""

    def on_save(self, state: State) -> None:
        """This step's checkpoint has been written."""

    def on_train_end(self, state: State) -> None:
        """The run has finished, and its result has been written."""
