"""Sends a run's figures to wandb, each step once however often the run starts. No failure of wandb's stops a run."""

import os
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .config import Config
from .console import log
from .errors import first_line

FINISH_SECONDS, UPLOAD_SECONDS = 60, 3600


class Tracker:
    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        # Offline, wandb does not know how far an earlier start got.
        self._mark, self._next, self._held = folder / ".wandb-step", 0, dict[str, Any]()
        self._patience = FINISH_SECONDS
        try:
            import wandb

            self._run: Any = wandb.init(
                project=config.project_name or os.environ.get("WANDB_PROJECT") or "fsdp_qlora",
                name=config.name,
                group=config.group,
                entity=config.entity,
                config=asdict(config),
                dir=os.environ.get("WANDB_DIR") or folder,
                id=run_id,
                resume=None if os.environ.get("WANDB_MODE") in ("offline", "dryrun") else "allow",
                allow_val_change=True,
            )
            self._next = self._run.step
            with suppress(OSError, ValueError):
                self._next = int(self._mark.read_text()) + 1 if self._run.offline else self._next
        except Exception as error:  # no key, no network, no such entity
            self._give_up(error, " Run `wandb login`, or set WANDB_MODE=offline.")

    def log(self, figures: dict[str, Any]) -> None:
        """A step is held until the next, as its evaluation may still follow."""
        if self._held and self._held["step"] != figures["step"]:
            self._send()
        self._held |= figures

    def upload(self, files: list[Path]) -> None:
        try:
            if self._run:
                import wandb

                artifact = wandb.Artifact(f"model-{self._run.id}", type="model")
                for file in files:
                    artifact.add_file(str(file))
                self._run.log_artifact(artifact)
                self._patience = UPLOAD_SECONDS
        except Exception as error:
            self._give_up(error)

    def finish(self, failed: bool, is_whole: bool) -> None:
        """A last step that is not whole is left to the next start."""
        if is_whole:
            self._send()
        if self._run:
            (thread := threading.Thread(target=self._finish, args=[failed], daemon=True)).start()
            thread.join(self._patience)
            if thread.is_alive():
                log.warning("wandb has not finished its upload. `wandb sync` can send the rest.")

    def _finish(self, failed: bool) -> None:
        with suppress(Exception):
            self._run.finish(exit_code=int(failed))

    def _send(self) -> None:
        figures, self._held = self._held, {}
        if self._run and figures and figures["step"] >= self._next:
            try:
                self._run.log(figures, step=figures["step"], commit=True)
            except Exception as error:
                self._give_up(error)
            with suppress(OSError):
                self._mark.write_text(str(figures["step"]))

    def _give_up(self, error: Exception, fix: str = "") -> None:
        cause = first_line(error).replace(os.environ.get("WANDB_API_KEY") or "\0", "***")
        log.warning(f"Going on without wandb ({cause}).{fix}")
        self._run = None
