"""Offers `fsdpqlora eval` as a function."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from fsdpqlora.api.arguments import with_defaults
from fsdpqlora.commands.options import COMMANDS
from fsdpqlora.config.types import is_in_memory, listed
from fsdpqlora.extensions.user_code import Metrics, split_metrics
from fsdpqlora.launcher.child import Child

RunPath = str | os.PathLike[str]
OPTIONS = {name: option for name, option in COMMANDS["eval"].options.items() if name != "json"}


def evaluate(
    run: RunPath | Sequence[RunPath] | None, dataset: Any = None, *, metrics: Metrics = (), **options: Any
) -> dict[str, Any]:
    """Scores one run or several, writes the answers and the report, and returns what `eval --json` prints.

    `dataset` is what `Config` takes, and defaults to the run's evaluation data. `metrics` are values of `--metric` or
    functions. `options` are the other flags of `eval`, such as `before=True`.
    """
    if is_in_memory(dataset):
        from fsdpqlora.data.readers.in_memory import write_rows

        dataset = write_rows("dataset", dataset)
    specs, functions = split_metrics(metrics)
    given = with_defaults("evaluate", options | {"run_dir": run, "dataset": dataset}, OPTIONS)
    given["metric"] = [*listed(given["metric"]), *specs] or None
    with closing(Child("fsdpqlora.api.in_child:send_evaluation", functions, given)) as child:
        return child.receive()
