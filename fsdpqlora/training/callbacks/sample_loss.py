"""Finds weights that are ruined but finite, by their loss on a fixed sample of the training data.

The loss is the cross-entropy of the good answers under every objective. A preference loss would not do: a ruined model
can still rank its pairs.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from fsdpqlora.data.document import Document, Side
from fsdpqlora.data.sampler import Sampler, StreamingSampler

SAMPLE_EXAMPLES = 16
SAMPLE_TOKENS = 8192  # keeps the checkpoint after a signal quick
LOWEST_BASELINE = 0.5  # from a loss near 0, a noisy run's spikes reach about 1
STEPS_TO_RECOVER = 10


def fixed_sample(sampler: Sampler) -> list[Document]:
    """Returns the same sequences on every start of a run, whatever its length and its number of ranks."""
    sample = []
    tokens = 0
    for document in _candidates(sampler):
        for sequence in document.sequences():
            if sequence.side != Side.REJECTED:
                sample.append(Document(sequence.tokens, sequence.offset))
                tokens += len(sequence.tokens)
        if len(sample) >= SAMPLE_EXAMPLES or tokens >= SAMPLE_TOKENS:
            break
    return sample


def _candidates(sampler: Sampler) -> Iterator[Document]:
    """Yields twice the examples that are needed, because rejected answers are of no use. A file may be sorted."""
    if isinstance(sampler, StreamingSampler):
        yield from islice(sampler.documents(), 2 * SAMPLE_EXAMPLES)
        return
    count = min(2 * SAMPLE_EXAMPLES, sampler.rows)
    for number in (*range(0, count, 2), *range(1, count, 2)):
        yield next(sampler.epoch(0, number * sampler.rows // count))[0]


class SampleLoss:
    """Compares the weights' loss with a baseline: the loss at the start, or that of a worse, unchecked result.

    States that pass do not raise the baseline, or a run could be ruined a little at each checkpoint.
    """

    def __init__(self, measure: Callable[[], float], margin: float) -> None:
        """`measure` returns the sample's loss under the present weights. `margin` is the rise that is allowed."""
        self._measure = measure
        self._margin = margin
        self._losses: dict[int, float] = {}  # by step
        self._start = math.nan
        self._baseline = math.nan
        self._failing_since: int | None = None  # the first step of the present series of failed checks

    def begin(self, saved: dict[str, Any] | None) -> None:
        """Takes a checkpoint's `state`, if it has one. Call this before that checkpoint's weights are loaded."""
        self._start = saved["start"] if saved else self.loss(0)
        self._baseline = saved["baseline"] if saved else self._start

    def accept(self, step: int) -> None:
        """Makes the present weights the baseline if they are worse than the start."""
        self._baseline = max(self._baseline, self.loss(step))

    def loss(self, step: int) -> float:
        """Measures the present weights, which are those after `step`."""
        if step not in self._losses:
            self._losses[step] = self._measure()
        return self._losses[step]

    def cause(self, step: int) -> str | None:
        """Returns how the present weights are much worse than the baseline, if they are."""
        if not (loss := self.loss(step)) > self._limit(self._baseline):
            return None
        earlier = f" and {self._baseline:.3g} in the earlier result" if self._baseline > self._start else ""
        return (
            f"After step {step:,} the loss on a sample of the training data is {loss:.3g}, against {self._start:.3g} "
            f"before training{earlier}."
        )

    def has_not_recovered(self, step: int) -> bool:
        """Returns whether the checks have failed for so long that it is no spike. Call it for each checkpoint."""
        self._failing_since = (self._failing_since or step) if self.cause(step) else None
        return step - (self._failing_since or step) >= STEPS_TO_RECOVER

    def is_no_longer_finite(self, step: int) -> bool:
        return math.isfinite(self._start) and not math.isfinite(self.loss(step))

    def is_good(self, step: int, saved: dict[str, Any] | None) -> bool:
        """Returns whether that step's weights were measured, now or for their checkpoint, as close to the start."""
        loss = self._losses.get(step, saved["loss"] if saved else math.inf)
        return loss <= self._limit(self._start)

    def state(self, step: int) -> dict[str, float] | None:
        state = {"start": self._start, "baseline": self._baseline, "loss": self.loss(step)}
        return state if all(map(math.isfinite, state.values())) else None  # JSON has no NaN

    def _limit(self, baseline: float) -> float:
        return max(baseline, LOWEST_BASELINE) + self._margin
