"""Turns the values of `--metric` and `--reward` into metrics, and finds the metrics that fit the expected answers."""

from collections.abc import Sequence

import regex  # type: ignore[import-untyped]

from fsdpqlora.config.metric_names import is_function, metric_name
from fsdpqlora.errors import UserError, counted
from fsdpqlora.extensions.importing import import_function, source_of
from fsdpqlora.extensions.user_code import Function
from fsdpqlora.metrics.base import Metric, Sample, part_of
from fsdpqlora.metrics.choice import Choice, are_classes
from fsdpqlora.metrics.function import FunctionMetric
from fsdpqlora.metrics.json_values import Json, are_json
from fsdpqlora.metrics.number import Number, are_numbers
from fsdpqlora.metrics.sql import Sql
from fsdpqlora.metrics.text import Chrf, ExactMatch, TokenF1
from fsdpqlora.system.logging import log

COMPARISONS = {kind.name: kind for kind in (ExactMatch, TokenF1, Number, Choice, Json, Chrf)}


def make_metric(
    spec: str,
    functions: dict[str, Function],
    database: str | None,
    match: regex.Pattern[str] | None = None,
    flag: str = "metric",
) -> Metric:
    """Imports a function's code, so `spec` must come from the user and not from a run's record."""
    if is_function(spec):
        function = functions.get(spec) or import_function(spec, flag)
        return FunctionMetric(metric_name(spec), function, source_of(function, spec), flag)
    if spec == "sql":
        assert database
        return Sql(match, database)
    return COMPARISONS[spec](match)  # type: ignore[abstract]


def prepare_named(metric: Metric, samples: Sequence[Sample], flag: str = "metric", fix: str | None = None) -> None:
    """Prepares a metric that the user asked for, and refuses it if it could score nothing."""
    if problem := metric.prepare(samples) if samples else "the data has no prompts":
        raise UserError(f"--{flag} {metric.name} can score nothing, because {problem}.", fix)
    if isinstance(metric, Number | Json):
        answered = [sample for sample in samples if sample.expected is not None]
        if left := sum(metric.expected_of(sample) is None for sample in answered):
            log.warning(
                f"{metric.name} gives no score to {counted(left, 'row')}, where no expected answer {metric.needs}."
            )


def fitting_names(samples: Sequence[Sample], match: regex.Pattern[str] | None) -> list[str]:
    parts = ((part_of(each.expected, match), each.prompt) for each in samples if each.expected is not None)
    if not (found := [(expected, prompt) for expected, prompt in parts if expected is not None]):
        return []
    expected, prompts = zip(*found, strict=True)
    if are_json(expected):
        return ["json"]
    return [
        name for name, fits in (("number", are_numbers(expected)), ("choice", are_classes(expected, prompts))) if fits
    ]
