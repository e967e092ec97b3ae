"""Keeps the weights with the lowest evaluation loss in `best/`."""

import math
from dataclasses import replace

from fsdpqlora.errors import UserError
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.record import read_record
from fsdpqlora.system.logging import log
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.callbacks.divergence import DivergenceGuard
from fsdpqlora.training.setup import TrainingJob
from fsdpqlora.training.step import Metrics


class BestResult(Callback):
    @staticmethod
    def applies_to(job: TrainingJob) -> bool:
        return job.trainer.keeps_best

    def on_evaluate(self, metrics: Metrics) -> None:
        state = self.state
        if not state.world.run_on_main(lambda: self._is_best(metrics["loss"])):
            return
        record = replace(state.folder.record, steps=state.step, result_steps=state.step, eval_loss=metrics["loss"])
        guard = next(each for each in state.callbacks if isinstance(each, DivergenceGuard))
        if guard.sample_loss and state.job.objective.examples:  # a preference loss can fall on ruined weights
            if guard.sign_of_divergence():
                return
            record = replace(record, extra={"sample_loss": guard.sample_loss.state(state.step)})
        try:
            state.exporter.save_best(record)
        except UserError as error:
            log.warning(f"{error} The run continues.")

    def _is_best(self, loss: float) -> bool:
        state = self.state
        best = read_record(state.folder.best)
        if best and best.eval_loss is not None and best.eval_fingerprint == state.job.summary.eval_fingerprint:
            return loss < best.eval_loss
        # A best result from other evaluation data may be the only copy of its weights. Only new steps replace it.
        first_step = state.checkpoint.state["step"] if state.checkpoint else 0
        return loss < math.inf and (not best or state.step > first_step)


def point_to_best(folder: RunFolder) -> None:
    """Tells the user about `best/` if its evaluation loss is lower than the result's."""
    record = folder.record
    best = read_record(folder.best)
    if not best or best.eval_fingerprint != record.eval_fingerprint:
        return
    if best.eval_loss is None or record.eval_loss is None or best.eval_loss >= record.eval_loss:
        return
    losses = f"{best.eval_loss:.4f}, against {record.eval_loss:.4f} at the end"
    if best.steps:
        log.info(f"The evaluation loss was lowest after step {best.steps:,}: {losses}. That result is in {folder.best}")
    else:
        log.warning(f"The evaluation loss was lowest before training: {losses}. That model is in {folder.best}")
