"""Keeps a run's metrics on every rank, and on rank 0 in `metrics.jsonl`."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsdpqlora.config.metric_names import REWARD
from fsdpqlora.runs.folder import RunFolder

Line = dict[str, Any]
FILE = "metrics.jsonl"
REWARDS = ("reward_accuracy", "reward_margin")
ROLLOUT_METRICS = ("no_signal", "answer_tokens", "cut_off", "logprob_gap")


def read_history(folder: Path, steps: int) -> list[Line]:
    """Returns the lines up to a checkpoint's step. The resumed run writes the later lines again."""
    lines = []
    with suppress(OSError):
        for text in (folder / FILE).read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # a kill can cut the last line short
                line = json.loads(text)
                if line["step"] <= steps and "test_loss" not in line:
                    lines.append(line)
    return lines


def set_evaluations_aside(lines: list[Line], metrics: list[str] | None = None) -> list[Line]:
    """Renames all of the evaluations' values, or these metrics', because new ones cannot be compared with them."""

    def is_outdated(key: str) -> bool:
        return key.startswith("eval_") and (metrics is None or key.removeprefix("eval_").partition("/")[0] in metrics)

    return [{f"earlier_{key}" if is_outdated(key) else key: line[key] for key in line} for line in lines]


class History:
    def __init__(self, lines: list[Line], folder: RunFolder | None) -> None:
        self.lines = lines
        self._folder = folder
        with suppress(OSError):
            self.sync()

    @property
    def steps(self) -> list[Line]:
        return [line for line in self.lines if "loss" in line]

    @property
    def evaluations(self) -> dict[int, float | None]:
        return {line["step"]: line["eval_loss"] for line in self.lines if "eval_loss" in line}

    def evaluation_at(self, step: int) -> Line:
        """Returns what is known of a step. It has several lines if it was evaluated again, by more metrics."""
        return {key: line[key] for line in self.lines if line["step"] == step and "eval_loss" in line for key in line}

    def append(self, metrics: Line) -> None:
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        self.lines.append(line)
        if self._folder and FILE in self._folder.record.files:
            with suppress(OSError), (self._folder.path / FILE).open("a") as file:
                print(json.dumps(line), file=file)

    def sync(self) -> None:
        """Rewrites the whole file durably, which also restores lines that a full disk left out."""
        if self._folder:
            self._folder.write(FILE, "".join(json.dumps(line) + "\n" for line in self.lines).encode())

    def outcome(self, metrics: list[str]) -> Line:
        """Returns the fields of `RunRecord` that hold results. The speed leaves out the first step, which warms up."""
        steps = self.steps
        timed = steps[1:] or steps
        last = {key: line[key] for line in self.lines if line["step"] == self.lines[-1]["step"] for key in line}
        scores = {f"{split}_{name}" for split in ("eval", "test") for name in metrics}
        extra = {name: value for name, value in last.items() if name.endswith(REWARDS) and "earlier" not in name}
        extra |= {name: value for name, value in last.items() if name in (*scores, REWARD)}
        extra |= {f"first_{name}": value for name, value in self.evaluation_at(0).items() if name in scores}
        return {
            "tokens_per_second": sum(line["tokens"] for line in timed) / seconds_of(timed) if timed else None,
            "loss": steps[-1]["loss"] if steps else None,
            "first_eval_loss": self.evaluations.get(0),
            "eval_loss": self.evaluations.get(steps[-1]["step"]) if steps else None,
            "test_loss": last.get("test_loss"),
            "extra": extra,
        }


def criterion(metrics: list[str]) -> str:
    """Returns the key by which evaluations are compared."""
    return f"eval_{metrics[0]}" if metrics else "eval_loss"


def merit(evaluation: Line, metrics: list[str]) -> float:
    """Returns the criterion as a number of which more is better."""
    value = evaluation.get(criterion(metrics))
    if value is None or not math.isfinite(value):
        return -math.inf
    return value if metrics else -value


def seconds_of(steps: list[Line]) -> float:
    return sum(line["tokens"] / line["tokens_per_second"] for line in steps)


def charted(lines: list[Line]) -> list[str]:
    """Returns the metrics of training steps that are worth a chart. Under a reward, the loss says nothing."""
    names = list({name: None for line in lines if "loss" in line for name in line})
    if REWARD not in names:
        return [name for name in ("loss", *REWARDS) if name in names]
    parts = [name for name in names if name.startswith(f"{REWARD}/")]
    return [REWARD, *(parts if len(parts) > 1 else []), *(name for name in (*ROLLOUT_METRICS, "kl") if name in names)]


def series(lines: list[Line], name: str) -> tuple[list[int], list[float | None]]:
    """Returns the steps that have this metric, and its values."""
    lines = [line for line in lines if name in line]
    return [line["step"] for line in lines], [line[name] for line in lines]
