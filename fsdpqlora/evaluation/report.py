"""Writes an evaluation as one HTML page that needs no other file, and runs no script."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment

from fsdpqlora.evaluation.results import SCORES, Result, own_parts
from fsdpqlora.system.logging import visible
from fsdpqlora.training.reporting.metrics import REWARDS, Line, read_history, series

MAX_ROWS = 1000  # that a browser still lays out at once


def report(results: list[Result], data_name: str, match: str | None) -> str:
    rows = list(zip(*(result.rows for result in results), strict=True))
    prompts = own_parts([answers[-1].prompt for answers in rows])
    environment = Environment(autoescape=True, finalize=lambda value: visible(value) if type(value) is str else value)
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        data_name=data_name,
        match=match,
        titles=SCORES.values(),
        results=results,
        charts=_charts({result.name: _history(result.folder) for result in results if result.folder}),
        rows=list(zip(prompts, rows, strict=True))[:MAX_ROWS],
        row_count=len(rows),
    )


def _history(folder: Path) -> list[Line]:
    """Returns a run's figures. Those of its best/ or of a checkpoint are in the run's own folder."""
    folder = folder.resolve()
    if folder.parent.name == "checkpoints":
        folder = folder.parents[1]
    elif folder.name == "best" and not (folder / "metrics.jsonl").exists():
        folder = folder.parent
    return read_history(folder, steps=2**63)


def _charts(histories: dict[str, list[Line]]) -> dict[str, str]:
    """Returns an SVG image in base64 for each figure that any run has."""
    from matplotlib.figure import Figure

    charts = {}
    for name in ("loss", *REWARDS):
        if not any(name in line for lines in histories.values() for line in lines):
            continue
        figure = Figure(figsize=(6, 3.2), layout="constrained")
        axes: Any = figure.subplots()
        curves = []
        for lines in histories.values():
            (curve,) = axes.plot(*series(lines, name), linewidth=1)
            axes.plot(*series(lines, f"eval_{name}"), "o", color=curve.get_color())
            curves.append(curve)
        for text in axes.legend(curves, list(histories), frameon=False).get_texts():
            text.set_parse_math(False)
        axes.set(xlabel="step", ylabel=name.replace("_", " "))
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
        charts[name.replace("_", " ")] = base64.b64encode(image.getvalue()).decode()
    return charts
