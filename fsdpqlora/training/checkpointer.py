"""Saves, loads and prunes the checkpoints of a run in progress."""

import math
import time
from contextlib import suppress
from pathlib import Path

from fsdpqlora.checkpoint.save_load import Checkpoint, save_checkpoint
from fsdpqlora.errors import UserError, counted
from fsdpqlora.model.adapters.llama_pro import BLOCKS
from fsdpqlora.model.adapters.serialization import WEIGHTS_FILE
from fsdpqlora.runs.file_names import LOGS
from fsdpqlora.system.atomic import write_json
from fsdpqlora.system.logging import log
from fsdpqlora.training.state import TrainState

WEIGHT_NAMES = (WEIGHTS_FILE, f"{BLOCKS}.safetensors", "model.safetensors")


class Checkpointer:
    def __init__(self, state: TrainState, result_names: list[str]) -> None:
        self._state = state
        self._result_names = result_names
        self._saved_at = time.monotonic()
        self.saved_step = state.step

    def is_overdue(self) -> bool:
        return time.monotonic() - self._saved_at > 60 * (self._state.save_minutes or math.inf)

    def load(self, checkpoint: Checkpoint) -> None:
        state = self._state
        checkpoint.load(state.folder, state.train_step.optimizer_state, state.world)
        state.train_step.grad_scaler.restore(checkpoint.state["guard"])
        stop = checkpoint.state.get("stop")
        is_longer = state.steps > checkpoint.state["schedule_steps"]
        if stop and not is_longer and stop["early_stopping"] == state.job.trainer.early_stopping:
            state.stop_reason = stop["reason"]
        state.emit("on_resume", checkpoint.state)
        log.info(f"Resuming after step {state.step:,}, from {checkpoint.path}")
        steps = counted(state.steps, "step")
        if state.steps < state.step:
            log.warning(f"The run is already past {steps}, so it trains no further.")
        elif state.steps != checkpoint.state["schedule_steps"]:
            log.info(f"The schedule is recomputed for {steps} instead of {checkpoint.state['schedule_steps']:,}")

    def save(self, prune: bool = True) -> bool:
        """Saves the current step unless a callback rejects it. Returns whether the step is now in a checkpoint."""
        state = self._state
        if state.step == self.saved_step:
            return True
        train_step = state.train_step
        saved = {"step": state.step, "position": state.position, "guard": train_step.grad_scaler.state()}
        saved["schedule_steps"] = state.steps
        if state.stop_reason:
            saved["stop"] = {"reason": state.stop_reason, "early_stopping": state.job.trainer.early_stopping}
        state.emit("on_save", saved)
        if rejection := state.rejection():
            log.warning(f"{rejection.cause} Step {state.step:,} is not saved.")
        else:
            state.watchdog.feed()
            try:
                save_checkpoint(state.folder, saved, train_step.optimizer_state, self._describe, state.world)
                self.saved_step = state.step
                if prune:
                    self.prune()
            except UserError as error:
                kept = f"Step {self.saved_step:,} is still saved" if self.saved_step else "No step is saved yet"
                log.warning(f"{error} {kept}. Make room in {state.folder.path}.")
            state.watchdog.feed()
            if state.step == self.saved_step:
                state.emit("on_saved")
        self._saved_at = time.monotonic()
        return state.step == self.saved_step

    def prune(self) -> None:
        state = self._state
        with state.world.together(), suppress(OSError):
            if state.world.is_main:
                suspect = state.train_step.grad_scaler.first_suspect_step
                state.folder.prune_checkpoints(state.job.trainer.keep_checkpoints, suspect)

    def discard_this_step(self) -> None:
        """Sets the current step's checkpoint aside and removes the step's result, on rank 0."""
        folder = self._state.folder
        if (checkpoint := folder.checkpoint_path(self._state.step)) in folder.checkpoints():
            folder.set_aside([checkpoint], "diverged")
        if folder.record.result_steps == self._state.step:
            folder.remove_result()

    def _describe(self, checkpoint: Path) -> None:
        """Adds the small files with which `merge` and `generate` can open a checkpoint."""
        state = self._state
        state.history.sync()
        record = state.folder.update(steps=state.step)
        state.exporter.describe(checkpoint)
        # This copy replaces a lost run.json, so it also lists the files that the run has yet to write.
        coming = [*LOGS, *self._result_names, *(WEIGHT_NAMES if state.job.trainer.save_model else ())]
        unwritten = [name for name in coming if not (state.folder.path / name).exists()]
        write_json(checkpoint / "run.json", record.as_json() | {"files": sorted({*record.files, *unwritten})})
