"""Sends a run's metrics to wandb, each step only once across resumes. A wandb failure never stops the run."""

import os
import threading
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from fsdpqlora.config.flags import logs_to
from fsdpqlora.errors import Stopped, first_line
from fsdpqlora.export.model_card import public_card
from fsdpqlora.export.redact import public_copy, public_flags
from fsdpqlora.runs.history import Line
from fsdpqlora.system.files import names_in
from fsdpqlora.system.logging import log
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.setup import TrainingJob

FINISH_SECONDS = 60
UPLOAD_SECONDS = 3600


class WandbLogger(Callback):
    main_only = True

    @staticmethod
    def applies_to(job: TrainingJob) -> bool:
        return logs_to(job.trainer, "wandb")

    def on_start(self) -> None:
        config = self.state.job.trainer
        folder = self.state.folder
        self._step_file = folder.path / ".wandb-step"  # offline, wandb does not know the last logged step
        self._next_step = 0
        self._pending = Line()
        self._timeout = FINISH_SECONDS
        try:
            import wandb

            self._run: Any = wandb.init(
                project=config.project_name or os.environ.get("WANDB_PROJECT") or "fsdp_qlora",
                name=config.name,
                group=config.group,
                entity=config.entity,
                config=public_flags(asdict(folder.record.config)),
                dir=os.environ.get("WANDB_DIR") or folder.path,
                id=folder.record.wandb_id,
                resume=None if os.environ.get("WANDB_MODE") in ("offline", "dryrun") else "allow",
                allow_val_change=True,
                # By default wandb sends the host name, and the paths in the command line and the console output.
                settings=wandb.Settings(host="fsdpqlora", x_disable_meta=True, console="off", save_code=False),
            )
            self._next_step = self._run.step
            with suppress(OSError, ValueError):
                self._next_step = int(self._step_file.read_text()) + 1 if self._run.offline else self._next_step
        except Exception as error:  # no key, no network, no such entity
            self._give_up(error, " Run `wandb login`, or set WANDB_MODE=offline.")
        self.state.resources.push(self._end_run)
        for line in self.state.history.lines:  # a killed run may not have sent every line
            self.on_log(line)

    def on_log(self, line: Line) -> None:
        """Holds a step back until the next step, because its evaluation may still follow."""
        if self.state.is_logged(line):
            if self._pending and self._pending["step"] != line["step"]:
                self._send()
            self._pending |= line

    def on_end(self) -> None:
        folder = self.state.folder
        if not (self.state.job.trainer.wandb_log_model and self._run):
            return
        with public_copy(folder.path, folder.record, public_card(folder.path, folder.record, ".")) as result:
            try:
                import wandb

                artifact = wandb.Artifact(f"model-{self._run.id}", type="model")
                for name in names_in(result):
                    artifact.add_file(str(result / name), name=name)
                self._run.log_artifact(artifact)
                self._timeout = UPLOAD_SECONDS
            except Exception as error:
                self._give_up(error)

    def _end_run(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Ends the wandb run. A last step that still lacks its evaluation is sent after a resume."""
        if not (error_type and "eval" in self.state.held_out_steps):
            self._send()
        if self._run:
            thread = threading.Thread(target=self._finish, args=[error_type not in (None, Stopped)], daemon=True)
            thread.start()
            thread.join(self._timeout)
            if thread.is_alive():
                log.warning("wandb has not finished its upload. `wandb sync` can send the rest.")

    def _finish(self, failed: bool) -> None:
        with suppress(Exception):
            self._run.finish(exit_code=int(failed))

    def _send(self) -> None:
        metrics = self._pending
        self._pending = {}
        if self._run and metrics and metrics["step"] >= self._next_step:
            try:
                self._run.log(metrics, step=metrics["step"], commit=True)
            except Exception as error:
                self._give_up(error)
            with suppress(OSError):
                self.state.folder.write(self._step_file.name, str(metrics["step"]).encode())

    def _give_up(self, error: Exception, fix: str = "") -> None:
        cause = first_line(error).replace(os.environ.get("WANDB_API_KEY") or "\0", "***")
        log.warning(f"Continuing without wandb ({cause}).{fix}")
        self._run = None
