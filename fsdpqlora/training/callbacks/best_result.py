"""Keeps in `best/` the weights with the highest reward or first `--metric`. Otherwise, the lowest loss wins."""

import math
from dataclasses import replace

from fsdpqlora.config.flags import score_names
from fsdpqlora.errors import UserError, explaining_write_errors
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.history import Line, criterion, merit
from fsdpqlora.runs.record import RunRecord, read_record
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
        scores = {f"eval_{name}": metrics[name] for name in state.job.trainer.metrics if math.isfinite(metrics[name])}
        if not state.world.run_on_main(lambda: self._is_best(scores | {"eval_loss": metrics["loss"]})):
            return
        record = replace(state.folder.record, steps=state.step, result_steps=state.step, eval_loss=metrics["loss"])
        record = replace(record, extra=scores)
        guard = next(each for each in state.callbacks if isinstance(each, DivergenceGuard))
        if guard.sample_loss and not guard.best_is_a_check:
            if guard.sign_of_divergence():
                return
            record = replace(record, extra=record.extra | {"sample_loss": guard.sample_loss.state(state.step)})
        try:
            state.world.run_on_main(self._keep_best_by_another_score)
            state.exporter.save_best(record)
        except UserError as error:
            log.warning(f"{error} The run continues.")

    def _is_best(self, evaluation: Line) -> bool:
        state = self.state
        metrics = state.job.trainer.metrics
        if not evaluation["eval_loss"] < math.inf:
            return False
        best = read_record(state.folder.best)
        if best and _is_comparable(best, state.folder.record):
            return _rank(evaluation, metrics) > _rank(best.as_json(), metrics)
        # A best result by other data or metrics may be the only copy of its weights. Only new steps replace it.
        first_step = state.checkpoint.state["step"] if state.checkpoint else 0
        return not best or state.step > first_step

    def _keep_best_by_another_score(self) -> None:
        folder = self.state.folder
        best = read_record(folder.best)
        if best and best.steps and _chosen_by(best) != _chosen_by(folder.record):
            with explaining_write_errors(f"{folder.best} cannot be renamed"):
                (kept,) = folder.set_aside([folder.best], "earlier")
            log.info(f"The best result by the earlier score is now in {kept}")


def _chosen_by(record: RunRecord) -> list[tuple[str, str | None]]:
    return [(name, record.metric_fingerprints.get(name)) for name in score_names(record.config)[:1]]


def _is_comparable(best: RunRecord, run: RunRecord) -> bool:
    is_same_data = best.eval_fingerprint == run.eval_fingerprint
    return best.eval_loss is not None and is_same_data and _chosen_by(best) == _chosen_by(run)


def _rank(evaluation: Line, metrics: list[str]) -> tuple[float, float]:
    return merit(evaluation, metrics), merit(evaluation, [])


def point_to_best(folder: RunFolder) -> None:
    """Tells the user about `best/` if it is better than the result."""
    record = folder.record
    metrics = score_names(record.config)
    best = read_record(folder.best)
    if not best or not _is_comparable(best, record):
        return
    found, last = (each.as_json().get(criterion(metrics)) for each in (best, record))
    if last is None or merit(best.as_json(), metrics) <= merit(record.as_json(), metrics):
        return
    subject = f"{criterion(metrics)} was highest" if metrics else "The evaluation loss was lowest"
    values = f"{found:.4f}, against {last:.4f} at the end"
    if best.steps:
        log.info(f"{subject} after step {best.steps:,}: {values}. That result is in {folder.best}")
    else:
        log.warning(f"{subject} before training: {values}. That model is in {folder.best}")
