"""Writes a run's metrics for TensorBoard. A failed write never stops the run."""

import math
from contextlib import suppress
from typing import Any

from fsdpqlora.config.flags import logs_to
from fsdpqlora.errors import first_line
from fsdpqlora.runs.history import Line
from fsdpqlora.system.logging import log
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.setup import TrainingJob


class TensorBoardLogger(Callback):
    main_only = True
    _writer: Any = None

    @staticmethod
    def applies_to(job: TrainingJob) -> bool:
        return logs_to(job.trainer, "tensorboard")

    def on_start(self) -> None:
        """Purges the events from before a resume, and logs the kept history again."""
        try:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(self.state.folder.path / "tensorboard"), purge_step=0, flush_secs=10)
        except Exception as error:
            self._give_up(error)
        self.state.resources.callback(self._close)
        for line in self.state.history.lines:
            self.on_log(line)

    def on_log(self, line: Line) -> None:
        try:
            for name, value in line.items() if self._writer and self.state.is_logged(line) else ():
                if name != "step" and value is not None and math.isfinite(value):
                    self._writer.add_scalar(_tag(name), value, line["step"])
        except Exception as error:  # the writer's thread passes on errors such as a full disk
            self._give_up(error)

    def _close(self) -> None:
        with suppress(Exception):
            self._writer.close()

    def _give_up(self, error: Exception) -> None:
        log.warning(f"Continuing without TensorBoard ({first_line(error)}).")
        self._writer = None


def _tag(name: str) -> str:
    """Returns `train/loss`, `eval/loss` and so on, as transformers' Trainer does."""
    split, _, rest = name.partition("_")
    return f"{split}/{rest}" if split in ("eval", "test", "earlier") else f"train/{name}"
