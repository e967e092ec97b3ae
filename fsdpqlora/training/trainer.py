"""Runs the training loop, from the start or from a checkpoint, and sends its events to the callbacks."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace

from fsdpqlora.checkpoint.save_load import Checkpoint
from fsdpqlora.data.batch import START, Position, Step
from fsdpqlora.distributed.watchdog import Watchdog
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import CodeFailed, Stopped, UserError
from fsdpqlora.export.exporter import Exporter
from fsdpqlora.export.model_card import write_card
from fsdpqlora.generation.generator import Generator
from fsdpqlora.model.build import Model
from fsdpqlora.model.parallel.fsdp import reshard
from fsdpqlora.planning.plan import Plan
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.history import History, Line, read_history, set_evaluations_aside
from fsdpqlora.system.logging import log
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.checkpointer import Checkpointer
from fsdpqlora.training.setup import TrainingJob
from fsdpqlora.training.state import TrainState
from fsdpqlora.training.step import TrainStep


def start_state(
    job: TrainingJob,
    model: Model,
    plan: Plan,
    checkpoint: Checkpoint | None,
    folder: RunFolder,
    world: World,
    resources: ExitStack,
) -> TrainState:
    """Returns the initial state. Until `resources` closes, a signal makes the run save and stop."""
    step = checkpoint.state["step"] if checkpoint else 0
    lines = world.run_on_main(lambda: read_history(folder.path, step) if checkpoint else [])
    evaluated_on, scored_by = world.broadcast((folder.record.eval_fingerprint, folder.record.metric_fingerprints))
    if job.summary.eval_fingerprint not in (None, evaluated_on):
        lines = set_evaluations_aside(lines)
    if changed := [name for name, now in job.metric_fingerprints.items() if scored_by.get(name, now) != now]:
        log.info(f"{' and '.join(changed)} is not computed as it was, so its earlier scores are set aside")
        lines = set_evaluations_aside(lines, changed)
    train_step = TrainStep(model, job.objective, job.optimizer, world)
    watchdog = resources.enter_context(Watchdog(job.trainer.stall_seconds, world))
    history = History(lines, folder if world.is_main else None)
    evaluated_on = job.summary.eval_fingerprint or evaluated_on
    scored_by |= job.metric_fingerprints
    world.run_on_main(lambda: folder.update(eval_fingerprint=evaluated_on, metric_fingerprints=scored_by))
    generator = None
    if job.answering and plan.generation:
        limits = plan.generation.limits
        generator = Generator(model, world, job.answering.mode, limits, job.stop_tokens, watchdog.check)
    return TrainState(
        job=job,
        model=model,
        train_step=train_step,
        runner=train_step.runner,
        source=job.step_source(plan.batch_size, world),
        plan=plan,
        generator=generator,
        rewards=job.rewards,
        max_tokens=plan.policy.max_tokens,
        max_sequences=plan.max_documents,
        steps=job.steps,
        steps_per_epoch=job.summary.steps_per_epoch,
        held_out_steps=job.summary.held_out_steps,
        history=history,
        exporter=Exporter(model, folder, watchdog, world),
        folder=folder,
        resume=job.resume,
        checkpoint=checkpoint,
        save_minutes=job.trainer.save_minutes,
        watchdog=watchdog,
        world=world,
        resources=resources,
        step=step,
        position=Position(*checkpoint.state["position"]) if checkpoint else START,
    )


class Trainer:
    def __init__(self, state: TrainState, callbacks: list[type[Callback]], result_names: list[str]) -> None:
        self._state = state
        self._config = state.job.trainer
        self._checkpoints = Checkpointer(state, result_names)
        state.callbacks = [kind(state) for kind in callbacks if state.world.is_main or not kind.main_only]

    def run(self) -> None:
        """Trains to the last step, and saves the result and the finished record."""
        state = self._state
        try:
            state.emit("on_start")
            state.job.objective.setup(state)
            if state.checkpoint:
                self._checkpoints.load(state.checkpoint)
            self._train()
            self._save_result()
            self._record_outcome()
        except CodeFailed as error:
            message = f"{error}\n{self._save_unfinished()}" if state.step else str(error)
            # Also after `on_train_end`, which the same command then calls again.
            state.world.run_on_main(lambda: state.folder.update(status="failed", steps=self._checkpoints.saved_step))
            raise UserError(message) from None
        except UserError as error:
            state.emit("on_error", error)
            raise
        except Stopped:
            saved = self._save_unfinished()
            state.world.run_on_main(lambda: state.folder.update(status="stopped", steps=self._checkpoints.saved_step))
            raise Stopped(f"Stopped. {saved}") from None
        finally:
            state.watchdog.pause()  # a logger may be slow to close

    def _train(self) -> None:
        state = self._state
        if state.step < state.steps and (state.step == 0 or self._is_due(self._config.eval_steps)):
            self._evaluate()
        state.emit("on_train_begin")
        for step in self._steps():
            metrics = state.train_step.step(state.step + 1, step, state.watchdog.check)
            state.step += 1
            state.position = step.after
            state.emit("on_step_end", step, metrics)
            self._log(metrics)
            # `_save_result` evaluates and saves the last step.
            if not state.is_over and self._is_due(self._config.eval_steps):
                self._evaluate()
            if not state.is_over:
                self._save_if_due()
            if state.is_over:
                break
        if state.step < state.steps:
            log.info(f"Finishing after step {state.step:,} of {state.steps:,}, because {state.stop_reason}")
        state.train_step.grad_scaler.check_something_was_learned()
        state.emit("on_train_end")

    def _save_if_due(self) -> None:
        state = self._state
        state.should_save |= state.watchdog.any_rank(self._checkpoints.is_overdue())
        state.should_save |= self._is_due(self._config.save_steps)
        if state.should_save:
            self._checkpoints.save()
        state.should_save = False

    def _steps(self) -> Iterator[Step]:
        state = self._state
        state.watchdog.pause()  # a stream may take long to reach the saved position
        try:
            yield from state.source.training(state.position, 0 if state.is_over else state.steps - state.step)
        except UserError:  # such as a bad example late in a stream, or a lost connection
            self._checkpoints.save()
            raise

    def _is_due(self, schedule: int | str | tuple[int, ...] | None) -> bool:
        if isinstance(schedule, tuple):
            return self._state.step in schedule
        if isinstance(schedule, int):
            return self._state.step % schedule == 0
        return schedule == "epoch" and self._state.position.rows == 0

    def _evaluate(self, split: str = "eval") -> None:
        state = self._state
        wanted = {f"{split}_{name}" for name in ("loss", *self._config.metrics)}
        if split not in state.held_out_steps or wanted <= state.history.evaluation_at(state.step).keys():
            return
        count = state.held_out_steps[split]
        metrics = state.job.objective.evaluate(split)
        metrics = metrics or state.train_step.evaluate(state.source.steps(split), count, state.watchdog.check)
        state.emit("on_measure", split, metrics)
        if split == "eval":
            state.emit("on_evaluate", metrics)
        self._log({"step": state.step} | {f"{split}_{name}": value for name, value in metrics.items()})

    def _log(self, line: Line) -> None:
        self._state.history.append(line)
        self._state.emit("on_log", line)

    def _save_result(self) -> None:
        """Saves a checkpoint before the slow evaluation, and keeps older checkpoints until the evaluation passes."""
        state = self._state
        self._checkpoints.save(prune=False)
        was_rejected = state.rejection() is not None
        # Export before evaluating, unless the export would replace an earlier result or the weights are suspect.
        exports_first = not (state.resume and state.resume.has_result) and not was_rejected
        if self._config.save_model and exports_first:
            state.exporter.save_result(state.step)
        self._evaluate()
        if rejection := state.rejection():
            state.world.run_on_main(self._checkpoints.discard_this_step)
            raise rejection
        if was_rejected:
            self._checkpoints.save(prune=False)
        if self._config.save_model and not exports_first:
            state.exporter.save_result(state.step)
        self._checkpoints.prune()
        self._evaluate("test")

    def _record_outcome(self) -> None:
        state = self._state
        outcome = state.history.outcome(self._config.metrics)
        outcome["planned_steps"] = state.steps if state.step < state.steps else None
        outcome |= {"status": "finished", "steps": state.step, "allowances_gib": state.world.allowances_gib()}
        if state.world.is_main and self._config.save_model:
            write_card(state.folder, replace(state.folder.record, **outcome))
        state.world.run_on_main(lambda: state.folder.update(**outcome))
        state.watchdog.pause()
        state.emit("on_end")

    def _save_unfinished(self) -> str:
        """Saves the last whole step, and returns how to go on."""
        state = self._state
        state.should_save = False
        state.train_step.zero_grad()
        reshard(state.model.module)
        with suppress(CodeFailed):  # from a callback's `on_save`, which must not hide why the run ends
            self._checkpoints.save()
        if state.step and state.step == self._checkpoints.saved_step:
            saved = f"Step {state.step:,} is saved"
        else:
            saved = f"It stands at step {self._checkpoints.saved_step:,}"
        again = "the same command without --overwrite" if self._config.overwrite else "the same command"
        return f"{saved} in {state.folder.path}, and {again} resumes from there."
