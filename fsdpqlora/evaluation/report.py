"""Writes an evaluation as one HTML page that needs no other file, and runs no script."""

import base64
import io
from itertools import cycle
from pathlib import Path
from typing import Any

from jinja2 import Environment

from fsdpqlora.evaluation.results import SCORES, Result, without_template_text
from fsdpqlora.system.logging import visible
from fsdpqlora.training.history import REWARDS, Line, read_history, series

MAX_ROWS = 1000  # a browser is slow to lay out a longer table
COLORS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf")


def report(results: list[Result], data_name: str, match: str | None) -> str:
    rows = list(zip(*(result.rows for result in results), strict=True))
    prompts = without_template_text([answers[-1].prompt for answers in rows])
    trained = {result.name: result.folder for result in results if result.folder}
    environment = Environment(autoescape=True, finalize=lambda value: visible(value) if type(value) is str else value)
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        data_name=data_name,
        match=match,
        titles=SCORES.values(),
        results=results,
        charts=_charts(list(map(_history, trained.values()))),
        legend=list(zip(trained, cycle(COLORS))),
        rows=list(zip(prompts, rows, strict=True))[:MAX_ROWS],
        row_count=len(rows),
    )


def _history(folder: Path) -> list[Line]:
    """Returns a run's logged metrics. For best/ or a checkpoint, they are read from the run's own folder."""
    folder = folder.resolve()
    if folder.parent.name == "checkpoints":
        folder = folder.parents[1]
    elif folder.name == "best" and not (folder / "metrics.jsonl").exists():
        folder = folder.parent
    return read_history(folder, steps=2**63)


def _charts(histories: list[list[Line]]) -> dict[str, str]:
    """Returns a base64 SVG chart for each metric that any run has.

    The legend is in the HTML, because matplotlib's warnings would print any character of a name that its font lacks.
    """
    from matplotlib.figure import Figure

    charts = {}
    for name in ("loss", *REWARDS):
        if not any(name in line for lines in histories for line in lines):
            continue
        figure = Figure(figsize=(6, 3.2), layout="constrained")
        axes: Any = figure.subplots()
        for lines, color in zip(histories, cycle(COLORS)):
            axes.plot(*series(lines, name), linewidth=1, color=color)
            axes.plot(*series(lines, f"eval_{name}"), "o", color=color)
        axes.set(xlabel="step", ylabel=name.replace("_", " "))
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
        charts[name.replace("_", " ")] = base64.b64encode(image.getvalue()).decode()
    return charts
