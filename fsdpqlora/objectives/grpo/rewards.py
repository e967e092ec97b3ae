"""Rewards sampled answers by the weighted sum of `--reward`. Only rank 0 does this."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from fsdpqlora.config.metric_names import is_function, metric_specs
from fsdpqlora.config.sections import ObjectiveConfig
from fsdpqlora.data.dataset import TrainingData
from fsdpqlora.data.document import Document, hash64
from fsdpqlora.data.images.image import decode_with_images
from fsdpqlora.data.prompts.encoder import row_of
from fsdpqlora.data.sampler import StreamingSampler
from fsdpqlora.errors import short_list
from fsdpqlora.extensions.user_code import Function
from fsdpqlora.generation.prompts import Prompter
from fsdpqlora.generation.request import Completion
from fsdpqlora.generation.streaming import answer_fields
from fsdpqlora.metrics.base import Notes, Sample, Score, Scores
from fsdpqlora.metrics.selection import make_metric, prepare_named
from fsdpqlora.objectives.grpo.groups import Group
from fsdpqlora.system.logging import log

MAX_PREPARED = 2**14  # the training rows that the rewards see beforehand, as for `choice` to learn its classes


class Rewards:
    def __init__(
        self,
        config: ObjectiveConfig,
        database: str | None,
        functions: dict[str, Function],
        prompter: Prompter,
        ends: list[int],
    ) -> None:
        """Imports the functions that the flag names."""
        specs = metric_specs(config.reward)
        self._metrics = [make_metric(spec, functions, database, flag="reward") for spec in specs]
        self._weights = config.reward_weights or [1.0] * len(specs)
        self._has_only_metrics = not any(map(is_function, specs))
        self._prompter = prompter
        self._ends = ends
        code = [metric.fingerprint for metric in self._metrics]
        self.fingerprint = f"{hash64(ascii(code).encode()) % 2**64:016x}"

    def prepare(self, data: TrainingData) -> None:
        """Refuses a reward that could score no row, or that needs a column which the data lacks."""
        samples = list(map(self._unanswered, _seen_beforehand(data)))
        columns = short_list({column for sample in samples if sample.row for column in sample.row.columns}, 12)
        unanswered = sum(sample.expected is None for sample in samples)
        fix = f"Pass the answers' column as --completion_column. The rows have {columns}." if unanswered else None
        for metric in self._metrics:
            prepare_named(metric, samples, "reward", fix)
        if unanswered and self._has_only_metrics:
            log.warning(f"{unanswered:,} of {len(samples):,} prompts have no expected answer, so they get no reward.")

    def score(self, prompts: list[Document], completions: list[Completion], notes: Notes) -> list[Group]:
        """Takes `notes.group_size` consecutive completions for each prompt."""
        size = notes.group_size
        unanswered = list(map(self._unanswered, prompts))
        samples = [
            replace(unanswered[number // size], **answer_fields(self._prompter, completion, self._ends))
            for number, completion in enumerate(completions)
        ]
        notes = replace(notes, columns={})
        parts: Scores = {
            metric.name: [None if score is None else float(score) for score in metric.score(samples, notes)]
            for metric in self._metrics
        }
        rewards = list(map(self._weighted_sum, zip(*parts.values(), strict=True)))
        groups = []
        for own in (slice(first, first + size) for first in range(0, len(samples), size)):
            scores, extras = ({name: values[own] for name, values in each.items()} for each in (parts, notes.columns))
            groups.append(Group(completions[own], samples[own], rewards[own], scores, extras))
        return groups

    def _weighted_sum(self, parts: tuple[Score, ...]) -> Score:
        terms = [weight * part for weight, part in zip(self._weights, parts, strict=True) if part is not None]
        return math.fsum(terms) if terms else None

    def _unanswered(self, prompt: Document) -> Sample:
        row, expected = row_of(prompt)
        text = decode_with_images(self._prompter.tokenizer, prompt.tokens[:, 0].tolist())
        return Sample(text, expected, row, images=prompt.images)


def _seen_beforehand(data: TrainingData) -> Iterator[Document]:
    """Yields the held-out prompts, and training prompts that span a file, which may be sorted."""
    training = data.training
    stride = 1 if isinstance(training, StreamingSampler) else math.ceil(training.rows / MAX_PREPARED)
    yield from islice(training.documents(), 0, MAX_PREPARED * stride, stride)
    for held_out in data.held_out.values():
        yield from held_out.documents()
