"""A run's steps from wherever it stands, with the evaluations and checkpoints between them."""

import math
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .atomic import write_json
from .checkpoint import Checkpoint, save_checkpoint
from .console import log
from .data.loader import START, Position, Step
from .errors import Stopped, UserError
from .export import Exporter
from .feed import Feed
from .loop import Trainer
from .metrics import Metrics
from .prepare import Job
from .profiling import profiling
from .run_folder import RunFolder, read_record
from .watch import Watch


class Course:
    def __init__(
        self,
        job: Job,
        feed: Feed,
        trainer: Trainer,
        exporter: Exporter,
        metrics: Metrics,
        folder: RunFolder,
        watch: Watch,
    ) -> None:
        self._job, self._feed, self._trainer, self._exporter = job, feed, trainer, exporter
        self._metrics, self._folder, self._watch = metrics, folder, watch
        self._config, self._world = job.blueprint.config, feed.world
        self.step, self._position, self._saved_step, self._saved_at = 0, START, 0, time.monotonic()
        self._restored_step = 0

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        checkpoint.load(self._folder, self._trainer.weights, self._trainer.state, self._world)
        self._trainer.guard.restore(state["guard"])
        self.step = self._saved_step = self._restored_step = state["step"]
        self._position = Position(*state["position"])
        log.info(f"Going on after step {self.step:,}, from {checkpoint.path}")
        if self._job.steps < self.step:
            log.warning(f"The run is already past {self._job.steps:,} steps, so it ends where it stands.")
        elif self._job.steps != state["schedule_steps"]:
            log.info(
                f"The schedule is recomputed for {self._job.steps:,} steps in place of {state['schedule_steps']:,}"
            )

    def run(self) -> None:
        try:
            self._train()
            self._trainer.guard.check_something_was_learned()
            self._save()
            if self._config.save_model:  # before the evaluation, which can still fail
                self._world.from_main(lambda: self._folder.update(result_steps=None))  # its files may be of two steps
                self._exporter.save(self._folder.path)
                self._world.from_main(lambda: self._folder.update(result_steps=self.step))
            self._evaluate()
            if "test" in self._job.held_steps:
                self._metrics.record_test(self.step, self._loss_on("test"))
        except Stopped:
            self._trainer.drop_step()
            saved = (
                f"Step {self.step:,} is saved"
                if self._save() and self.step
                else f"It stands at step {self._saved_step:,}"
            )
            self._world.from_main(lambda: self._folder.update(status="stopped", steps=self._saved_step))
            again = "the same command" + " without --overwrite" * self._config.overwrite
            raise Stopped(f"Stopped. {saved} in {self._folder.path}, and {again} goes on from there.") from None

    def _train(self) -> None:
        config, last = self._config, self._job.steps
        if self.step < last and (not self.step or self._is_due(config.eval_steps)):
            self._evaluate()
        with profiling(config, self.step, self._world) as after_step:
            for step in self._steps():
                self._metrics.record_step(self._trainer.step(self.step + 1, step, self._watch.check))
                self.step, self._position = self.step + 1, step.after
                after_step()
                if self.step < last and self._is_due(config.eval_steps):
                    self._evaluate()
                is_late = time.monotonic() - self._saved_at > 60 * (config.save_minutes or math.inf)
                if self._watch.any(is_late) or self._is_due(config.save_steps):
                    self._save()

    def _steps(self) -> Iterator[Step]:
        steps = self._feed.training(self._config.seed, self._position, max(0, self._job.steps - self.step))
        self._watch.rest()  # a stream first reads up to its place
        try:
            yield from steps
        except UserError:  # such as a bad row late in a stream, or a lost connection
            self._save()
            raise

    def _is_due(self, every: int | str | None) -> bool:
        return self.step % every == 0 if isinstance(every, int) else every == "epoch" and not self._position.rows

    def _evaluate(self) -> None:
        job = self._job
        if "eval" not in job.held_steps or self.step in self._metrics.evaluations:
            return
        loss = self._loss_on("eval")
        if self._config.eval_steps and self._config.save_model and self._world.from_main(partial(self._is_best, loss)):
            try:
                self._exporter.save_best(
                    {
                        "steps": self.step,
                        "result_steps": self.step,
                        "eval_loss": loss,
                        "eval_fingerprint": job.eval_fingerprint,
                    }
                )
            except UserError as error:
                log.warning(f"{error} The run goes on.")
        self._metrics.record_evaluation(self.step, loss)

    def _loss_on(self, kind: str) -> float:
        return self._trainer.evaluate(self._feed.held_out(kind), self._job.held_steps[kind], self._watch.check)

    def _is_best(self, loss: float) -> bool:
        best = read_record(self._folder.best)
        if best.get("eval_fingerprint") == self._job.eval_fingerprint:
            return loss < best["eval_loss"]
        # Only further training replaces the best on other data, whose weights may be nowhere else.
        return loss < math.inf and (not best or self.step > self._restored_step)

    def _save(self) -> bool:
        """Whether this step is now in a checkpoint."""
        if self.step == self._saved_step:
            return True
        trainer, folder = self._trainer, self._folder
        state = {"step": self.step, "position": self._position, "guard": trainer.guard.state()}
        state["schedule_steps"] = self._job.steps
        self._watch.show_progress()
        try:
            save_checkpoint(
                folder,
                state,
                trainer.weights,
                trainer.state,
                self._describe,
                self._config.keep_checkpoints,
                self._world,
            )
            self._saved_step = self.step
        except UserError as error:
            kept = f"That of step {self._saved_step:,} is kept" if self._saved_step else "The run has none yet"
            log.warning(f"{error} {kept}. Make room in {folder.path}.")
        self._saved_at = time.monotonic()
        self._watch.show_progress()
        return self.step == self._saved_step

    def _describe(self, checkpoint: Path) -> None:
        self._metrics.sync()
        write_json(checkpoint / "run.json", self._folder.update(steps=self.step))
        self._exporter.describe(checkpoint)
