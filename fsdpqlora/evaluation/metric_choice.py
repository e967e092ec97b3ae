"""Chooses `eval`'s metrics: those that the user names, those that the runs were scored by, and those that fit."""

import unicodedata
from collections.abc import Sequence

import regex  # type: ignore[import-untyped]

from fsdpqlora.config.metric_names import BUILT_IN, check_metrics, how_to_name, is_function, metric_name, metric_specs
from fsdpqlora.config.types import listed
from fsdpqlora.errors import UserError, counted
from fsdpqlora.extensions.user_code import Function
from fsdpqlora.generation.prompts import check_utf8
from fsdpqlora.metrics.base import Metric, Sample, part_of
from fsdpqlora.metrics.selection import fitting_names, make_metric, prepare_named
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.logging import log, shortened

ALWAYS = ("exact_match", "token_f1")


class MetricChoice:
    def __init__(
        self, flag: str | list[str] | None, functions: dict[str, Function], database: str | None, match: str | None
    ) -> None:
        """Checks the flags and imports the functions that they name, which is quick."""
        self._match = _compiled(match)
        self._specs = metric_specs(flag)
        if database and "sql" not in self._specs:
            self._specs.append("sql")
        self._database = database
        self._adds_others = bool(self._specs) or not flag  # false for `--metric none`
        # A run's own database may stand in for the flag, so `sql` has to wait for the runs.
        ready = [spec for spec in self._specs if spec != "sql" or database]
        check_metrics(ready, database)
        self._named = {spec: make_metric(spec, functions, database, self._match) for spec in ready}

    @property
    def needs_rows(self) -> bool:
        return any(metric.needs_rows for metric in self._named.values())

    def choose(self, samples: Sequence[Sample], records: dict[str, RunRecord]) -> tuple[list[Metric], str]:
        """Returns the prepared metrics in the order of their columns, and the name of the main one."""
        self._check_expected_answers(samples)
        database = self._database or next(filter(None, (each.config.database for each in records.values())), None)
        check_metrics(self._specs, database)
        chosen = {}
        for spec in self._specs:
            metric = self._named.get(spec) or make_metric(spec, {}, database, self._match)
            prepare_named(metric, samples)
            chosen[metric.name] = metric
        others = [*self._recorded(records), *fitting_names(samples, self._match)] if self._adds_others else []
        for name in [name for name in dict.fromkeys(others) if name not in chosen]:
            try:
                check_metrics([name], database)
                metric = make_metric(name, {}, database, self._match)
                prepare_named(metric, samples)
                chosen[name] = metric
            except UserError as error:
                log.warning(f"The score {name} is left out. {error}")
        main = next(iter(chosen), ALWAYS[0])
        always = {name: make_metric(name, {}, None, self._match) for name in ALWAYS}
        return list((always | chosen).values()), main

    def _recorded(self, records: dict[str, RunRecord]) -> list[str]:
        """Returns the runs' built-in metrics. A function that only a record names is never imported."""
        named = set(map(metric_name, self._specs))
        found = []
        for run, record in records.items():
            specs = metric_specs([*listed(record.config.reward), *listed(record.config.metric)])
            found += [spec for spec in specs if spec in BUILT_IN]
            if skipped := [spec for spec in specs if is_function(spec) and metric_name(spec) not in named]:
                names = " and ".join(map(metric_name, skipped))
                log.warning(f"{run} was scored by {names}, which is code and is left out. {how_to_name(skipped)}")
        return found

    def _check_expected_answers(self, samples: Sequence[Sample]) -> None:
        expected = [sample.expected for sample in samples if sample.expected is not None]
        if (unanswered := len(samples) - len(expected)) and not self.needs_rows:
            log.info(f"{unanswered:,} of the prompts have no expected answer, and are answered without a score")
        unmatched = [text for text in expected if part_of(text, self._match) is None]
        if self._match and len(unmatched) == len(expected):
            example = f", such as {shortened(unmatched[0], 150)!r}" if unmatched else ""
            raise UserError(f"--match is found in no expected answer{example}.", "Correct it, or leave it out.")
        if unmatched:
            log.warning(f"--match is not found in {counted(len(unmatched), 'expected answer')}, which get no score.")


def _compiled(match: str | None) -> regex.Pattern[str] | None:
    check_utf8("--match", match)
    try:
        return regex.compile(unicodedata.normalize("NFC", match)) if match else None
    except regex.error as error:
        raise UserError(f"--match is not a regular expression ({error}).") from None
