"""The rows that a plan is for, and the ways in which a step of them may be split."""

from dataclasses import dataclass

import numpy as np

from ..config import Config, is_given
from ..data.corpus import Streamed
from ..data.dataset import Data
from ..data.loader import most_tokens
from ..errors import UserError

MOST_ROWS = 2**20
MOST_GPUS = 8  # that advice looks at
EPOCHS_LOOKED_AT = 8  # a longer run is planned for its longest rows meeting


def count_steps(config: Config, rows: int, rows_per_step: int) -> int:
    return config.num_epochs * -(-rows // rows_per_step) if config.max_steps == -1 else config.max_steps


def batch_sizes(config: Config, rows_per_step: int, ranks: int) -> list[int]:
    """Those to choose among, the largest first."""
    each = -(-rows_per_step // ranks)
    if config.batch_size != "auto":
        return [min(config.batch_size, each)]
    if is_given(config, "gradient_accumulation_steps"):
        return [-(-each // config.gradient_accumulation_steps)]
    return [-(-each // 2**halvings) for halvings in range((each - 1).bit_length() + 1)]


@dataclass(frozen=True)
class Workload:
    rows_per_step: int
    passes: list[np.ndarray]  # the rows' lengths in their order, for each epoch and then for the evaluation
    mean_length: float

    @classmethod
    def of_full_rows(cls, length: int, rows_per_step: int) -> "Workload":
        if rows_per_step > MOST_ROWS:
            raise UserError(
                f"A step of {rows_per_step:,} rows cannot be planned. Lower --rows_per_step or --batch_size."
            )
        return cls(rows_per_step, [np.full(rows_per_step * MOST_GPUS, length)], length)

    @classmethod
    def of(cls, data: Data, rows_per_step: int) -> "Workload":
        config, training = data.encoder.config, data.training
        epochs = -(-count_steps(config, training.rows, rows_per_step) // -(-training.rows // rows_per_step))
        if isinstance(training, Streamed):  # whose later rows may not have been seen
            is_known = config.max_steps == -1 and not config.packing
            longest = training.summary.longest if is_known else data.encoder.context_length
            passes = cls.of_full_rows(longest, rows_per_step).passes
        elif epochs > EPOCHS_LOOKED_AT:
            passes = [np.full(training.rows, training.lengths(0).max())]
        else:
            passes = [training.lengths(epoch) for epoch in range(epochs)]
        passes += [rows.lengths(0) for rows in data.held_out.values()]
        return cls(rows_per_step, passes, training.tokens / training.rows)

    @property
    def longest(self) -> int:
        return max(2, *(int(lengths.max()) for lengths in self.passes))

    @property
    def rows_in_a_full_step(self) -> int:
        return min(self.rows_per_step, len(self.passes[0]))

    def most_tokens(self, batch_size: int, ranks: int) -> int:
        return max(most_tokens(each, batch_size, min(self.rows_per_step, len(each)), ranks) for each in self.passes)

    def cut_to(self, length: int) -> "Workload":
        passes = [np.minimum(lengths, length) for lengths in self.passes]
        return Workload(self.rows_per_step, passes, float(passes[0].mean()))
