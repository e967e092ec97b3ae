"""Reports a run's progress: to `metrics.jsonl`, the screen, wandb and `loss.png`."""

import json
import math
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .atomic import replacing
from .config import Config, evaluates
from .console import can_draw_bars, log
from .errors import Stopped
from .loop import StepResult
from .run_folder import result_files
from .tracking import Tracker

Line = dict[str, Any]


def read_history(folder: Path, steps: int) -> list[Line]:
    """The lines up to a checkpoint. Those after it will be made again."""
    lines = []
    with suppress(OSError):
        for text in (folder / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # a kill can cut the last one short
                if (line := json.loads(text))["step"] <= steps and "test_loss" not in line:
                    lines.append(line)
    return lines


def set_evaluations_aside(lines: list[Line]) -> list[Line]:
    """Those on other data, which the new ones cannot be compared with."""
    return [{"earlier_eval_loss" if key == "eval_loss" else key: line[key] for key in line} for line in lines]


class Metrics(ExitStack):
    """Every rank keeps the figures. Only the one that has a folder writes them anywhere."""

    def __init__(self, config: Config, steps: int, history: list[Line], folder: Path | None, wandb_id: str) -> None:
        super().__init__()
        self._steps, self._every, self._lines, self._folder = steps, config.logging_steps, history, folder
        self._results: list[StepResult] = []  # since this start
        self._tracker = self._bar = None
        if not folder:
            return
        with suppress(OSError):
            self.sync()
        self.callback(self._plot, folder / "loss.png")
        if config.log_to == "wandb":
            self._tracker = tracker = Tracker(config, folder, wandb_id)
            self.push(
                lambda kind, *_: tracker.finish(kind not in (None, Stopped), is_whole=not (kind and evaluates(config)))
            )
            for line in filter(self._is_shown, history):  # what a kill kept from it
                tracker.log(line)
        if config.log_to != "stdout" and can_draw_bars():
            shape, done = "step {n}/{total} |{bar}| {desc}", max((line["step"] for line in history), default=0)
            self._bar = self.enter_context(tqdm(total=steps, initial=done, bar_format=shape, dynamic_ncols=True))

    @property
    def evaluations(self) -> dict[int, float | None]:
        return {line["step"]: line["eval_loss"] for line in self._lines if "eval_loss" in line}

    def record_step(self, result: StepResult) -> None:
        self._results.append(result)
        if not self._record(asdict(result)):
            return
        recent = self._results[1:][-20:] or self._results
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
        self._record({"step": step, "eval_loss": loss})
        log.info(f"Evaluation loss {f'after step {step}' if step else 'before training'}: {loss:.4f}")

    def record_test(self, step: int, loss: float) -> None:
        self._record({"step": step, "test_loss": loss})
        log.info(f"Test loss: {loss:.4f}")

    def upload_result(self) -> None:
        if self._tracker and self._folder:
            self._tracker.upload(result_files(self._folder))

    def outcome(self) -> Line:
        """For `run.json`. The speed leaves out the first step, which pays for warming up."""
        steps = [line for line in self._lines if "loss" in line]
        timed = [StepResult(**line) for line in steps[1:] or steps]
        return {
            "tokens_per_second": sum(result.tokens for result in timed) / _seconds(timed) if timed else None,
            "loss": steps[-1]["loss"] if steps else None,
            "first_eval_loss": self.evaluations.get(0),
            "eval_loss": self.evaluations.get(steps[-1]["step"]) if steps else None,
            "test_loss": self._lines[-1].get("test_loss") if self._lines else None,
        }

    def sync(self) -> None:
        """Writes every line again and for good, which also mends what a full disk has left out."""
        assert self._folder
        with replacing(self._folder / "metrics.jsonl") as file:
            file.write_text("".join(json.dumps(line) + "\n" for line in self._lines))

    def _is_shown(self, line: Line) -> bool:
        return "loss" not in line or line["step"] % self._every == 0 or line["step"] == self._steps

    def _record(self, figures: Line) -> bool:
        line = {name: value if math.isfinite(value) else None for name, value in figures.items()}  # JSON has no NaN
        self._lines.append(line)
        if self._folder:
            with suppress(OSError), (self._folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(line), file=file)
        if self._tracker and self._is_shown(line):
            self._tracker.log(figures)
        return self._is_shown(line)

    def _plot(self, path: Path) -> None:
        if not (losses := {line["step"]: line["loss"] for line in self._lines if "loss" in line}):
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
        axes: Any = figure.subplots()
        axes.plot(list(losses), list(losses.values()), "." if len(losses) == 1 else "-", linewidth=1, label="training")
        if evaluations := self.evaluations:
            axes.plot(list(evaluations), list(evaluations.values()), "o", label="evaluation")
        axes.set(xlabel="step", ylabel="loss")
        axes.locator_params(axis="x", integer=True)
        axes.legend()
        with suppress(OSError):
            figure.savefig(path)


def _seconds(results: list[StepResult]) -> float:
    return sum(result.tokens / result.tokens_per_second for result in results)
