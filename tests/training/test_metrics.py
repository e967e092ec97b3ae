"""The progress line, the plot and the figures in `run.json`."""

import os
import socket
import sys
from unittest.mock import MagicMock, patch

import pytest
import torch

import fsdpqlora
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.training.step import TrainStep
from tests.support.patches import spy
from tests.support.toys import ONE_STEP


def on_a_terminal(config):
    with patch.object(sys, "stderr", MagicMock(wraps=sys.stderr, isatty=lambda: True, encoding="utf-8")):
        return fsdpqlora.train(config)


@pytest.mark.parametrize(("log_to", "bar"), [("tqdm", True), ("stdout", False)])
def test_a_terminal_gets_a_bar_or_lines(train, log_to, bar):
    output = train(1, on_a_terminal, log_to=log_to, **ONE_STEP).output
    assert ("step 1/1 |" in output, "step 1/1  loss" in output) == (bar, not bar)


def watching_the_folder(config):
    from matplotlib.figure import Figure

    step, early = TrainStep.step, []

    def watched(*arguments):
        early.append(RunFolder(folder_of(config)).read().as_json())
        return step(*arguments)

    with patch.object(TrainStep, "step", watched), spy(Figure, "savefig") as save:
        record = fsdpqlora.train(config)
    plotted = [line.get_ydata(orig=False).tolist() for line in save.call_args.args[0].axes[0].lines]
    return record | {"at_the_start": early[0], "plotted": plotted, "pid": os.getpid()}


@pytest.mark.no_shortcuts
def test_the_record_and_the_plot(train, rows_file):
    run = train(1, watching_the_folder, eval_dataset=rows_file, eval_samples=1, **ONE_STEP | {"max_steps": 3})
    record, later = run.record, run.steps[1:]
    assert record["at_the_start"]["status"] == "running"
    assert record["at_the_start"]["ranks"] == [{"host": socket.gethostname(), "pid": record["pid"]}]
    assert torch.__version__.startswith(record["versions"]["torch"])
    seconds = sum(step["tokens"] / step["tokens_per_second"] for step in later)
    assert record["tokens_per_second"] == pytest.approx(sum(step["tokens"] for step in later) / seconds)
    assert record["plotted"] == [[step["loss"] for step in run.steps], run.evaluations]
