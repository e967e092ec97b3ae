"""Reports a run's progress: to `metrics.jsonl`, the screen, wandb, TensorBoard and `loss.png`."""

import io
import json
import math
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fsdpqlora.config.flags import Config, evaluates, logs_to
from fsdpqlora.errors import Stopped
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.system.logging import can_draw_bars, log
from fsdpqlora.training.reporting.tensorboard_logger import TensorBoardLogger
from fsdpqlora.training.reporting.wandb_logger import WandbLogger
from fsdpqlora.training.step import StepResult

Line = dict[str, Any]
REWARDS = ("reward_accuracy", "reward_margin")
NOT_ON_THE_SCREEN = ("_chosen", "_rejected")  # which has no room for each side's own figures


def read_history(folder: Path, steps: int) -> list[Line]:
    """Returns the lines up to a checkpoint. Those after it will be made again."""
    lines = []
    with suppress(OSError):
        for text in (folder / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # a kill can cut the last one short
                line = json.loads(text)
                if line["step"] <= steps and "test_loss" not in line:
                    lines.append(line)
    return lines


def set_evaluations_aside(lines: list[Line]) -> list[Line]:
    """Renames the evaluations on other data, which the new ones cannot be compared with."""
    return [{f"earlier_{key}" if key.startswith("eval_") else key: line[key] for key in line} for line in lines]


class MetricsLogger(ExitStack):
    """Keeps the figures on every rank. Only the one that has a folder writes them anywhere."""

    def __init__(self, config: Config, steps: int, history: list[Line], folder: RunFolder | None) -> None:
        super().__init__()
        self._steps = steps
        self._every = config.logging_steps
        self._lines = history
        self._folder = folder
        self._results: list[Line] = []  # since this start
        self._wandb = None
        self._tensorboard = None
        self._bar = None
        if not folder:
            return
        with suppress(OSError):
            self.sync()
        self.callback(self.plot)
        if logs_to(config, "wandb"):
            wandb = WandbLogger(config, folder)
            self._wandb = wandb
            self.push(
                lambda kind, *_: wandb.finish(kind not in (None, Stopped), is_whole=not (kind and evaluates(config)))
            )
            for line in filter(self._is_shown, history):  # what a kill kept from it
                wandb.log(line)
        if logs_to(config, "tensorboard"):
            self._tensorboard = self.enter_context(closing(TensorBoardLogger(folder.path / "tensorboard")))
            for line in filter(self._is_shown, history):
                self._tensorboard.log(line)
        if not logs_to(config, "stdout") and can_draw_bars():
            shape = "step {n}/{total} |{bar}| {desc}"
            done = max((line["step"] for line in history), default=0)
            self._bar = self.enter_context(tqdm(total=steps, initial=done, bar_format=shape, dynamic_ncols=True))

    @property
    def evaluations(self) -> dict[int, float | None]:
        return {line["step"]: line["eval_loss"] for line in self._lines if "eval_loss" in line}

    def record_step(self, result: StepResult) -> None:
        figures = asdict(result)
        metrics = figures.pop("metrics")
        self._results.append(figures)
        if not self._record(figures | metrics):
            return
        recent = self._results[1:][-20:] or self._results
        seconds_left = (self._steps - result.step) * _seconds(recent) / len(recent)
        line = (
            f"loss {result.loss:.4f}  lr {result.lr:.2e}  {result.tokens_per_second:,.0f} tokens/s  "
            f"{result.peak_memory_gib:.1f} GiB  {tqdm.format_interval(seconds_left)} left"
        )
        line += _shown(metrics)
        if self._bar is None:
            log.info(f"step {result.step}/{self._steps}  {line}")
        else:
            self._bar.n = result.step
            self._bar.set_description_str(line)

    def record_evaluation(self, step: int, figures: dict[str, float]) -> None:
        self._record({"step": step} | {f"eval_{name}": value for name, value in figures.items()})
        when = f"after step {step}" if step else "before training"
        log.info(f"Evaluation loss {when}: {figures['loss']:.4f}{_shown(figures)}")

    def record_test(self, step: int, figures: dict[str, float]) -> None:
        self._record({"step": step} | {f"test_{name}": value for name, value in figures.items()})
        log.info(f"Test loss: {figures['loss']:.4f}{_shown(figures)}")

    def upload(self, result: Path) -> None:
        if self._wandb:
            self._wandb.upload(result)

    def outcome(self) -> Line:
        """Returns the figures for `run.json`. The speed leaves out the first step, which pays for warming up."""
        steps = [line for line in self._lines if "loss" in line]
        timed = steps[1:] or steps
        last = {
            key: value for line in self._lines if line["step"] == self._lines[-1]["step"] for key, value in line.items()
        }
        return {name: value for name, value in last.items() if name.endswith(REWARDS) and "earlier" not in name} | {
            "tokens_per_second": sum(line["tokens"] for line in timed) / _seconds(timed) if timed else None,
            "loss": steps[-1]["loss"] if steps else None,
            "first_eval_loss": self.evaluations.get(0),
            "eval_loss": self.evaluations.get(steps[-1]["step"]) if steps else None,
            "test_loss": self._lines[-1].get("test_loss") if self._lines else None,
        }

    def sync(self) -> None:
        """Writes every line again and for good, which also fixes what a full disk has left out."""
        assert self._folder
        self._folder.write("metrics.jsonl", "".join(json.dumps(line) + "\n" for line in self._lines).encode())

    def _is_shown(self, line: Line) -> bool:
        return "loss" not in line or line["step"] % self._every == 0 or line["step"] == self._steps

    def _record(self, figures: Line) -> bool:
        line = {name: value if math.isfinite(value) else None for name, value in figures.items()}  # JSON has no NaN
        self._lines.append(line)
        if self._folder and "metrics.jsonl" in self._folder.record["files"]:
            with suppress(OSError), (self._folder.path / "metrics.jsonl").open("a") as file:
                print(json.dumps(line), file=file)
        if self._wandb and self._is_shown(line):
            self._wandb.log(figures)
        if self._tensorboard and self._is_shown(line):
            self._tensorboard.log(line)
        return self._is_shown(line)

    def plot(self) -> None:
        steps = [line for line in self._lines if "loss" in line]
        if not steps or not self._folder:
            return
        from matplotlib.figure import Figure

        names = [name for name in ("loss", *REWARDS) if name in steps[0]]
        height = 2 + 2 * len(names)
        figure = Figure(figsize=(7, height), dpi=120)
        margins = {"left": 0.12, "right": 0.98, "bottom": 0.5 / height, "top": 1 - 0.2 / height}
        panels: Any = figure.subplots(len(names), sharex=True, squeeze=False, gridspec_kw=margins)[:, 0]
        for name, axes in zip(names, panels, strict=True):
            axes.plot(*series(self._lines, name), "." if len(steps) == 1 else "-", linewidth=1, label="training")
            if self.evaluations:
                axes.plot(*series(self._lines, f"eval_{name}"), "o", label="evaluation")
            axes.set(ylabel=name.replace("_", " "))
        panels[-1].set(xlabel="step")
        panels[-1].locator_params(axis="x", integer=True)
        panels[0].legend()
        image = io.BytesIO()
        figure.savefig(image, format="png")
        with suppress(OSError):
            self._folder.write("loss.png", image.getvalue())


def series(lines: list[Line], name: str) -> tuple[list[int], list[float | None]]:
    """Returns the steps that have this figure, and its values."""
    lines = [line for line in lines if name in line]
    return [line["step"] for line in lines], [line[name] for line in lines]


def _shown(metrics: dict[str, float]) -> str:
    names = (name for name in metrics if name != "loss" and not name.endswith(NOT_ON_THE_SCREEN))
    return "".join(f"  {name} {metrics[name]:.4g}" for name in names)


def _seconds(steps: list[Line]) -> float:
    return sum(line["tokens"] / line["tokens_per_second"] for line in steps)
