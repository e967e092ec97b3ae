"""Keeps in `best/` the weights with the highest first `--metric`. Without one, or among ties, the lowest loss wins."""

import math
from dataclasses import replace

from fsdpqlora.config.metric_names import metric_names
from fsdpqlora.errors import UserError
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
            state.exporter.save_best(record)
        except UserError as error:
            log.warning(f"{error} The run continues.")

    def _is_best(self, evaluation: Line) -> bool:
        state = self.state
        metrics = state.job.trainer.metrics
        if not evaluation["eval_loss"] < math.inf:
            return False
        best = read_record(state.folder.best)
        if best and _is_comparable(best, state.job.summary.eval_fingerprint, metrics):
            return _rank(evaluation, metrics) > _rank(best.as_json(), metrics)
        # A best result by other data or metrics may be the only copy of its weights. Only new steps replace it.
        first_step = state.checkpoint.state["step"] if state.checkpoint else 0
        return not best or state.step > first_step


def _is_comparable(best: RunRecord, eval_fingerprint: str | None, metrics: list[str]) -> bool:
    has_the_metric = set(metrics[:1]) <= set(metric_names(best.config.metric))
    return best.eval_loss is not None and best.eval_fingerprint == eval_fingerprint and has_the_metric


def _rank(evaluation: Line, metrics: list[str]) -> tuple[float, float]:
    return merit(evaluation, metrics), merit(evaluation, [])


def point_to_best(folder: RunFolder) -> None:
    """Tells the user about `best/` if it is better than the result."""
    record = folder.record
    metrics = metric_names(record.config.metric)
    best = read_record(folder.best)
    if not best or not _is_comparable(best, record.eval_fingerprint, metrics):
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
