"""Writes a run's figures for TensorBoard. No failure to write stops a run."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fsdpqlora.errors import first_line
from fsdpqlora.system.logging import log


class TensorBoardLogger:
    def __init__(self, folder: Path) -> None:
        """Hides what earlier starts wrote, some of which is made again. The caller logs the steps that still hold."""
        self._writer: Any = None
        try:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(folder), purge_step=0, flush_secs=10)
        except Exception as error:
            self._give_up(error)

    def log(self, line: dict[str, Any]) -> None:
        try:
            for name, value in line.items():
                if self._writer and name != "step" and value is not None:
                    self._writer.add_scalar(_tag(name), value, line["step"])
        except Exception as error:  # a full disk, which its thread hands on
            self._give_up(error)

    def close(self) -> None:
        with suppress(Exception):
            self._writer.close()

    def _give_up(self, error: Exception) -> None:
        log.warning(f"Continuing without TensorBoard ({first_line(error)}).")
        self._writer = None


def _tag(name: str) -> str:
    """Returns `train/loss`, `eval/loss` and so on, as transformers' Trainer does."""
    split, _, rest = name.partition("_")
    return f"{split}/{rest}" if split in ("eval", "test", "earlier") else f"train/{name}"
