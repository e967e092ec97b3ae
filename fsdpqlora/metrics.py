"""Reports a run's progress: to `metrics.jsonl`, the screen, wandb and `loss.png`."""

import json
import math
import os
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .config import Config
from .console import can_draw_bars, log
from .errors import first_line
from .loop import StepResult


class Metrics(ExitStack):
    """Every rank keeps the figures. Only the one that has a folder writes them anywhere."""

    def __init__(self, config: Config, steps: int, folder: Path | None) -> None:
        super().__init__()
        self._steps, self._every = steps, config.logging_steps
        self._results: list[StepResult] = []
        self.evaluations: dict[int, float] = {}
        self._file = self._wandb = self._bar = None
        if folder:
            self._file = self.enter_context((folder / "metrics.jsonl").open("w"))
            self.callback(self._plot, folder / "loss.png")
            if config.log_to == "wandb" and (run := _start_wandb(config, folder)):
                self._wandb = self.enter_context(run)
            if config.log_to != "stdout" and can_draw_bars():
                shape = "step {n}/{total} |{bar}| {desc}"
                self._bar = self.enter_context(tqdm(total=steps, bar_format=shape, dynamic_ncols=True))

    def record_step(self, result: StepResult) -> None:
        self._results.append(result)
        shown = result.step % self._every == 0 or result.step == self._steps
        self._record(asdict(result), shown)
        if not shown:
            return
        recent = self._timed()[-20:]
        seconds_left = (self._steps - result.step) * _seconds(recent) / len(recent)
        line = (
            f"loss {result.loss:.4f}  lr {result.lr:.2e}  {result.tokens_per_second:,.0f} tokens/s  "
            f"{result.peak_memory_gib:.1f} GiB  {tqdm.format_interval(seconds_left)} left"
        )
        if self._bar is None:
            log.info(f"step {result.step}/{self._steps}  {line}")
        else:
            self._bar.n = result.step
            self._bar.set_description_str(line)

    def record_evaluation(self, step: int, loss: float) -> None:
        self.evaluations[step] = loss
        self._record({"step": step, "eval_loss": loss}, shown=True)
        log.info(f"Evaluation loss {f'after step {step}' if step else 'before training'}: {loss:.4f}")

    def tokens_per_second(self) -> float:
        return sum(result.tokens for result in self._timed()) / _seconds(self._timed())

    def _timed(self) -> list[StepResult]:
        return self._results[1:] or self._results  # the first step pays for warming up

    def _record(self, figures: dict[str, Any], shown: bool) -> None:
        if self._file:
            # JSON has no NaN.
            line = json.dumps({name: value if math.isfinite(value) else None for name, value in figures.items()})
            print(line, file=self._file, flush=True)
        if self._wandb and shown:
            self._wandb.log(figures, step=figures["step"])

    def _plot(self, path: Path) -> None:
        if not self._results:
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
        axes = figure.subplots()
        steps, losses = [result.step for result in self._results], [result.loss for result in self._results]
        axes.plot(steps, losses, "." if len(steps) == 1 else "-", linewidth=1, label="training")
        if self.evaluations:
            axes.plot(list(self.evaluations), list(self.evaluations.values()), "o", label="evaluation")
        axes.set(xlabel="step", ylabel="loss")
        axes.locator_params(axis="x", integer=True)
        axes.legend()
        figure.savefig(path)


def _seconds(results: list[StepResult]) -> float:
    return sum(result.tokens / result.tokens_per_second for result in results)


def _start_wandb(config: Config, folder: Path) -> Any:
    try:
        import wandb

        return wandb.init(
            project=config.project_name or os.environ.get("WANDB_PROJECT") or "fsdp_qlora",
            name=config.name,
            group=config.group,
            entity=config.entity,
            config=asdict(config),
            dir=os.environ.get("WANDB_DIR") or folder,
        )
    except Exception as error:  # no key, no network, no such entity: none is worth the run
        log.warning(f"Going on without wandb ({first_line(error)}). Run `wandb login`, or set WANDB_MODE=offline.")
        return None
