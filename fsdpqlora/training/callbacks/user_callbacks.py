"""Passes the trainer's events on to a user's callbacks, and lets the ranks agree on what those ask for."""

import math

from fsdpqlora.errors import CodeFailed
from fsdpqlora.extensions.callback import State
from fsdpqlora.extensions.user_code import running
from fsdpqlora.runs.history import Line
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.setup import TrainingJob

STOP_REASON = "a callback stopped the run"


class UserCallbacks(Callback):
    @staticmethod
    def applies_to(job: TrainingJob) -> bool:
        return bool(job.callbacks)

    def on_start(self) -> None:
        # The users' code gets copies, so it cannot change what the run records.
        self._history: list[dict[str, float]] = []
        self._latest: dict[str, float] = {}
        for line in self.state.history.lines:
            self._remember(line)

    def on_train_begin(self) -> None:
        self._send("on_train_begin")

    def on_log(self, line: Line) -> None:
        self._remember(line)
        if "loss" in line:
            self._send("on_step_end")
        elif "eval_loss" in line:
            self._send("on_evaluate")

    def on_saved(self) -> None:
        self._send("on_save")

    def on_end(self) -> None:
        self._send("on_train_end")

    def _remember(self, line: Line) -> None:
        self._history.append({name: math.nan if value is None else value for name, value in line.items()})
        self._latest |= self._history[-1]

    def _send(self, event: str) -> None:
        state = self.state
        world = state.world
        shown = State(
            step=state.step,
            max_steps=state.steps,
            metrics=dict(self._latest),
            history=self._history,
            output_dir=state.folder.path,
            rank=world.rank,
        )
        state.watchdog.pause()  # a callback may take long, as when it uploads a checkpoint
        with world.together(CodeFailed):
            for callback in state.job.callbacks:
                with running(f"{type(callback).__name__}.{event}, on rank {world.rank} after step {state.step:,},"):
                    getattr(callback, event)(shown)
        stops, saves = zip(*world.all_gather_object((shown.should_stop, shown.should_save)), strict=True)
        state.stop_reason = STOP_REASON if any(stops) else state.stop_reason
        state.should_save |= any(saves)
        if event != "on_train_end":
            state.watchdog.feed()
