"""Describes the data that a plan is for, and the ways to split a step. A row is an example, or a pack of examples."""

import math
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from fsdpqlora.config.defaults import default_rows_per_step
from fsdpqlora.config.flags import StepFlags, explicit_rows_per_step, is_non_default
from fsdpqlora.config.sections import PlanConfig
from fsdpqlora.data.batch import common_prefixes
from fsdpqlora.data.dataset import TrainingData
from fsdpqlora.data.loader import max_rows, max_tokens
from fsdpqlora.data.sampler import Sampler, StreamingSampler
from fsdpqlora.errors import UserError
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.objectives.base import Objective

MAX_ROWS = 2**20
MAX_GPUS = 8  # the most GPUs that the advice suggests
MAX_PLANNED_EPOCHS = 8  # a run with more epochs is planned as if its longest rows shared a step
SAMPLED_BATCHES = 8  # for finding a common prefix
SAMPLED_BATCH_SIZE = 16
MIN_COMMON_SHARE = 0.05  # a smaller share of the tokens is not worth the memory that sharing takes


def count_steps(config: StepFlags, rows: int, rows_per_step: int) -> int:
    return config.num_epochs * math.ceil(rows / rows_per_step) if config.max_steps == -1 else config.max_steps


def batch_sizes(config: PlanConfig, rows_per_step: int, ranks: int) -> list[int]:
    """Returns the batch sizes to choose among, the largest first."""
    each = math.ceil(rows_per_step / ranks)
    if config.batch_size != "auto":
        return [min(config.batch_size, each)]
    if is_non_default(config, "gradient_accumulation_steps"):
        return [math.ceil(each / config.gradient_accumulation_steps)]
    # 1, 2, 3, 4, 6, 8, 12 and so on micro-steps: each size costs a trace.
    counts = (factor * 2**power // 2 for power in range(each.bit_length() + 1) for factor in (2, 3))
    return sorted({math.ceil(each / count) for count in counts}, reverse=True)


class CommonPrefix(NamedTuple):
    """Describes the tokens that an example shares with another in its micro-batch, on average."""

    tokens: float
    share: float  # of all tokens

    @classmethod
    def of(cls, sampler: Sampler) -> "CommonPrefix | None":
        """Measures the first examples. Returns None if they have too little in common."""
        is_stream = isinstance(sampler, StreamingSampler)
        documents = sampler.documents() if is_stream else chain.from_iterable(sampler.epoch(0))
        sample = list(islice(documents, SAMPLED_BATCHES * SAMPLED_BATCH_SIZE))
        starts = [document.sequences()[0].tokens[:, 0] for document in sample]
        batches = [starts[first:][:SAMPLED_BATCH_SIZE] for first in range(0, len(starts), SAMPLED_BATCH_SIZE)]
        shared = sum(length for batch in batches for *_, length in common_prefixes(batch))
        tokens = shared / max(1, len(starts) - len(batches))
        share = tokens * len(sample) / sum(len(document.tokens) for document in sample)
        return cls(tokens, min(1.0, share)) if share >= MIN_COMMON_SHARE else None


@dataclass(frozen=True)
class Workload:
    rows_per_step: int
    default_rows_per_step: int  # the step size without explicit flags
    passes: list[np.ndarray]  # the rows' lengths in their order, for each epoch and then for the evaluation
    mean_length: float
    longest: int  # the tokens in the longest sequence. A row may have several sequences
    documents_per_row: int = 1  # the maximum, where each sequence counts as a document
    shared: float = 0  # the share of the tokens that are in a prefix which another sequence has too
    extra_forward_passes: float = 0  # as the objective declares them
    common_prefix: CommonPrefix | None = None

    @classmethod
    def of_equal_rows(
        cls, config: StepFlags, objective: Objective, length: int, rows: int | None, explicit_rows: int | None
    ) -> "Workload":
        """Assumes that every sequence has `length` tokens, and that a pair's sequences share no prefix."""
        sequences = _sequences_per_row(objective)
        row = sequences * length
        default = _default_rows(config, objective, rows, row)
        rows_per_step = explicit_rows or default
        passes = [_equal_lengths(row, max(rows_per_step, default))]
        extra = objective.extra_forward_passes(config.num_epochs if config.max_steps == -1 else 1)
        return cls(rows_per_step, default, passes, row, max(2, length), sequences, 0, extra)

    @classmethod
    def of(cls, config: StepFlags, objective: Objective, data: TrainingData, explicit_rows: int | None) -> "Workload":
        training = data.training
        mean_length = training.tokens / training.rows
        rows = training.rows if training.is_counted else None
        default = _default_rows(config, objective, rows, mean_length)
        rows_per_step = explicit_rows or default
        steps_per_epoch = math.ceil(training.rows / rows_per_step)
        epochs = math.ceil(count_steps(config, training.rows, rows_per_step) / steps_per_epoch)
        all_stats = [training.stats, *(rows.stats for rows in data.held_out.values())]
        longest = max(2, *(stats.longest_sequence for stats in all_stats))
        sequences = max(stats.most_sequences for stats in all_stats)
        if isinstance(training, StreamingSampler):  # a stream's later rows may not have been read yet
            row = training.stats.longest
            if config.max_steps != -1 or data.encoder.config.packing:
                longest = max(2, data.encoder.context_length)
                row = max(row, _sequences_per_row(objective) * data.encoder.context_length)
            passes = [_equal_lengths(row, max(rows_per_step, default))]
        elif epochs > MAX_PLANNED_EPOCHS:
            passes = [np.full(training.rows, training.lengths(0).max())]
        else:
            passes = [training.lengths(epoch) for epoch in range(epochs)]
        passes += [rows.lengths(0) for rows in data.held_out.values()]
        return cls(
            rows_per_step=rows_per_step,
            default_rows_per_step=default,
            passes=passes,
            mean_length=mean_length,
            longest=longest,
            documents_per_row=training.documents_per_row * sequences,
            shared=training.stats.shared_tokens / training.stats.tokens,
            extra_forward_passes=objective.extra_forward_passes(epochs if training.is_counted else 1),
            common_prefix=CommonPrefix.of(training),
        )

    @property
    def rows_in_a_full_step(self) -> int:
        return min(self.rows_per_step, len(self.passes[0]))

    @property
    def answers_per_row(self) -> int | None:
        """Returns how many answers are sampled for each row. If any are, a micro-batch's size counts those."""
        return None

    def batch_sizes(self, config: PlanConfig, ranks: int) -> list[int]:
        return batch_sizes(config, self.rows_in_a_full_step, ranks)

    def computed_tokens(self, rows: float, shares: bool, prefix: CommonPrefix | None = None) -> float:
        """Returns the tokens that the model computes for this many usual rows in one micro-batch."""
        tokens = self.mean_length * (1 - self.shared if shares else 1) * rows
        return tokens - max(0, prefix.share * self.mean_length * rows - prefix.tokens) if prefix else tokens

    def prefix_to_share(self, spec: ModelSpec, objective: Objective) -> CommonPrefix | None:
        """Returns the common prefix if a micro-batch may compute it once.

        Sharing must not make the result depend on how a step is split. Dropout gives each example its own mask, and
        INT8 would round the sum of the examples' gradients.
        """
        has_dropout = spec.config.lora_dropout or (spec.probe.has_dropout and objective.uses_model_dropout)
        may_share = spec.probe.shares_prefixes and not has_dropout and not spec.config.int8_matmul
        return self.common_prefix if may_share else None

    def shares_prefixes(self, spec: ModelSpec, objective: Objective) -> bool:
        """Returns whether any micro-batch may share tokens, within an example or between examples."""
        return bool(spec.probe.shares_prefixes and self.shared) or bool(self.prefix_to_share(spec, objective))

    def max_tokens(self, batch_size: int, ranks: int) -> int:
        return max(max_tokens(each, batch_size, min(self.rows_per_step, len(each)), ranks) for each in self.passes)

    def max_documents(self, tokens: int) -> int:
        """Returns the most documents that a micro-batch of up to `tokens` tokens can have."""
        rows = max(max_rows(each, tokens, min(self.rows_per_step, len(each))) for each in self.passes)
        return min(tokens, rows * self.documents_per_row)

    def cut_to(self, length: int, objective: Objective) -> "Workload":
        passes = [np.minimum(lengths, length * _sequences_per_row(objective)) for lengths in self.passes]
        return replace(self, passes=passes, mean_length=float(passes[0].mean()), longest=min(length, self.longest))

    def with_flags(self, config: StepFlags, ranks: int) -> "Workload":
        """Returns the same rows, in the steps that other flags or another number of ranks would make."""
        return replace(self, rows_per_step=explicit_rows_per_step(config, ranks) or self.default_rows_per_step)


def _default_rows(config: StepFlags, objective: Objective, rows: int | None, mean_length: float) -> int:
    return min(
        objective.max_rows_per_step, default_rows_per_step(config, rows, mean_length, objective.min_rows_per_step)
    )


def _sequences_per_row(objective: Objective) -> int:
    """Returns how many contexts an example may fill."""
    return 2 if objective.examples == "pairs" else 1


def _equal_lengths(length: int, rows_per_step: int) -> np.ndarray:
    if rows_per_step > MAX_ROWS:
        fix = "Lower --rows_per_step or --batch_size."
        raise UserError(f"A step of {rows_per_step:,} rows cannot be planned.", fix)
    return np.full(rows_per_step * MAX_GPUS, length)
