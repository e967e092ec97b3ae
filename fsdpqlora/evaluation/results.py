"""Holds one model's answers and their scores."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fsdpqlora.data.readers.rows import shared_length
from fsdpqlora.errors import UserError
from fsdpqlora.evaluation.trained_prompts import TrainedPrompts
from fsdpqlora.metrics.base import Metric, Notes, Sample, Score, Scores
from fsdpqlora.metrics.choice import Choice
from fsdpqlora.metrics.summary import Interval, are_shares, interval, mean, ratio_interval
from fsdpqlora.runs.record import RunRecord

TITLES = {"loss": "Loss", "exact_match": "Exact match", "token_f1": "Token F1", "stopped": "Stopped"}


@dataclass
class Result:
    name: str
    samples: list[Sample]
    losses: Sequence[tuple[float, int]] = ()  # each sequence's sum, and its target tokens
    # The next three are None for a server, and for the model before training.
    folder: Path | None = None
    record: RunRecord | None = None
    trained_prompts: TrainedPrompts | None = None
    is_baseline: bool = False
    notes: Notes = field(default_factory=Notes)

    # `score` fills these in.
    scores: Scores = field(default_factory=dict)
    confusion: dict[str, dict[str, int]] | None = None

    def score(self, metrics: Sequence[Metric]) -> UserError | None:
        """Returns the first error of a metric. That metric then gives no scores, and the others still do."""
        errors = []
        for metric in metrics:
            try:
                self.scores[metric.name] = metric.score(self.samples, self.notes)
            except UserError as error:
                self.scores[metric.name] = [None] * len(self.samples)
                errors.append(error)
            if isinstance(metric, Choice):
                self.confusion = metric.confusion(self.samples)
        self.scores["stopped"] = [sample.stopped for sample in self.samples]
        return errors[0] if errors else None

    def trained_prompts_in_words(self) -> str:
        noun = "prompt" if self.samples else "text"
        return self.trained_prompts.in_words(self.name, noun) if self.trained_prompts else ""

    def means(self) -> dict[str, float | None]:
        """Returns each score's mean, or None for a score that no example has."""
        targets = sum(count for _, count in self.losses)
        loss = math.fsum(total for total, _ in self.losses) / targets if targets else math.nan
        means = {name: mean(scores) for name, scores in self.scores.items()}
        logged = {name: mean(values) for name, values in self.notes.values.items() if name not in means}
        return {"loss": loss if math.isfinite(loss) else None} | means | logged

    def intervals(self) -> dict[str, Interval | None]:
        loss = ratio_interval([total for total, _ in self.losses], [count for _, count in self.losses])
        intervals = {name: interval(scores) for name, scores in self.scores.items()}
        return {"loss": loss and (max(0.0, loss[0]), loss[1])} | intervals

    def lines(self) -> list[dict[str, Any]]:
        """Returns the lines of answers.jsonl."""
        columns = self.notes.columns | self.scores
        return [
            {"model": self.name, "row": number + 1}
            | {key: getattr(sample, key) for key in ("prompt", "expected", "answer", "reasoning", "stopped")}
            | ({"images": [image.name for image in sample.images]} if sample.images else {})
            | {name: values[number] for name, values in columns.items()}
            for number, sample in enumerate(self.samples)
        ]


@dataclass(frozen=True)
class Evaluation:
    """Holds all models' results on one dataset."""

    results: list[Result]
    main_metric: str  # decides what a miss is
    data_name: str
    match: str | None
    max_new_tokens: int
    folder: Path

    @cached_property
    def names(self) -> list[str]:
        return list({name: None for result in self.results for name in result.means()})

    @cached_property
    def shares(self) -> set[str]:
        """Returns the names of the scores that all lie between 0 and 1."""
        return {name for name in self.results[0].scores if all(are_shares(each.scores[name]) for each in self.results)}

    def shown(self, name: str, value: Score) -> str:
        """Formats a share as a percentage, and any other score as a number."""
        return "-" if value is None else format(value, ".1%" if name in self.shares else ".4f")

    def misses(self, result: Result) -> list[int]:
        """Returns the numbers of the samples below full marks, the worst first. Without shares, the best has those."""
        scores = {number: each for number, each in enumerate(result.scores[self.main_metric]) if each is not None}
        best = 1 if self.main_metric in self.shares else max(scores.values(), default=0)
        return sorted((number for number, score in scores.items() if score < best), key=scores.__getitem__)


def without_template_text(prompts: list[str]) -> list[str]:
    """Returns the prompts without the template's text: their common leading lines and their common closing markup."""
    if len(set(prompts)) < 2:
        return prompts
    start = _common_start(prompts).rfind("\n") + 1
    ending = _common_start([prompt[start:][::-1] for prompt in prompts])[::-1]
    markup = re.search(r"[<\[\n].*", ending, re.S)
    return [prompt[start:].removesuffix(markup[0] if markup else "") for prompt in prompts]


def _common_start(texts: list[str]) -> str:
    return min(texts)[: shared_length(min(texts), max(texts))]
