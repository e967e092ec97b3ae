"""Draws `loss.png` when a run ends, however it ends."""

import io
from contextlib import ExitStack, suppress
from typing import Any

from fsdpqlora.runs.history import charted, series
from fsdpqlora.training.callbacks.base import Callback


class LossPlot(Callback):
    main_only = True

    def on_start(self) -> None:
        self._pending = self.state.resources.enter_context(ExitStack())
        self._pending.callback(self._plot)

    def on_end(self) -> None:
        self._pending.close()  # draws now, so that a later callback can upload the plot

    def _plot(self) -> None:
        history = self.state.history
        if not (steps := history.steps):
            return
        from matplotlib.figure import Figure

        scores = self.state.job.trainer.metrics if history.evaluations else []
        names = list(dict.fromkeys([*charted(steps), *scores]))
        height = 2 + 2 * len(names)
        figure = Figure(figsize=(7, height), dpi=120)
        margins = {"left": 0.12, "right": 0.98, "bottom": 0.5 / height, "top": 1 - 0.2 / height}
        panels: Any = figure.subplots(len(names), sharex=True, squeeze=False, gridspec_kw=margins)[:, 0]
        for name, axes in zip(names, panels, strict=True):
            axes.plot(*series(history.lines, name), "." if len(steps) == 1 else "-", linewidth=1, label="training")
            if history.evaluations:
                axes.plot(*series(history.lines, f"eval_{name}"), "o-" if name in scores else "o", label="evaluation")
            axes.set(ylabel=name.replace("_", " "))
        panels[-1].set(xlabel="step")
        panels[-1].locator_params(axis="x", integer=True)
        panels[0].legend()
        image = io.BytesIO()
        figure.savefig(image, format="png")
        with suppress(OSError):
            self.state.folder.write("loss.png", image.getvalue())
