"""Detects weights that have diverged but are still finite, by their loss on a fixed sample of the training data.

The loss is the cross-entropy of the good answers under every objective. A preference loss would not do: a ruined model
can still rank its pairs.
"""

import math
from collections.abc import Callable
from typing import Any

from fsdpqlora.data.document import Document, Side
from fsdpqlora.data.sampler import Sampler, spread_documents

SAMPLE_EXAMPLES = 16
SAMPLE_TOKENS = 8192  # keeps the checkpoint after a signal quick
LOWEST_BASELINE = 0.5  # from a loss near 0, a noisy run's spikes reach about 1
STEPS_TO_RECOVER = 10


def fixed_sample(sampler: Sampler) -> list[Document]:
    """Returns the same sequences on every start of a run, whatever its length and its number of ranks."""
    sample = []
    tokens = 0
    for document in spread_documents(sampler, 2 * SAMPLE_EXAMPLES):  # twice, because rejected answers are dropped
        for sequence in document.sequences():
            if sequence.side != Side.REJECTED:
                sample.append(Document(sequence.tokens, sequence.offset, images=sequence.images))
                tokens += len(sequence.tokens)
        if len(sample) >= SAMPLE_EXAMPLES or tokens >= SAMPLE_TOKENS:
            break
    return sample


class SampleLoss:
    """Compares the weights' loss with a baseline: the initial loss, or an unchecked earlier result's higher loss.

    A passed check does not raise the baseline. Otherwise a run could be ruined a little at each checkpoint.
    """

    def __init__(self, measure: Callable[[], float], margin: float, saved: dict[str, Any] | None = None) -> None:
        """`measure` returns the current loss, which may rise by `margin`. `saved` is a checkpoint's `state`."""
        self._measure = measure
        self._margin = margin
        self._losses: dict[int, float] = {}  # by step
        self._start = saved["start"] if saved else self.loss(0)
        self._baseline = saved["baseline"] if saved else self._start
        self._failing_since: int | None = None  # the first step of the current series of failed checks

    def accept(self, step: int) -> None:
        """Raises the baseline to the current weights' loss, if their loss is higher."""
        self._baseline = max(self._baseline, self.loss(step))

    def loss(self, step: int) -> float:
        """Returns the sample's loss after `step`, which must be the current step."""
        if step not in self._losses:
            self._losses[step] = self._measure()
        return self._losses[step]

    def cause(self, step: int) -> str | None:
        """Returns a message if the current loss is far above the baseline, or else None."""
        if not (loss := self.loss(step)) > self._limit(self._baseline):
            return None
        earlier = f" and {self._baseline:.3g} in the earlier result" if self._baseline > self._start else ""
        return (
            f"After step {step:,} the loss on a sample of the training data is {loss:.3g}, against {self._start:.3g} "
            f"before training{earlier}."
        )

    def has_not_recovered(self, step: int) -> bool:
        """Returns whether the checks have failed for longer than a spike lasts. Call this for each checkpoint."""
        self._failing_since = (self._failing_since or step) if self.cause(step) else None
        return step - (self._failing_since or step) >= STEPS_TO_RECOVER

    def is_no_longer_finite(self, step: int) -> bool:
        return math.isfinite(self._start) and not math.isfinite(self.loss(step))

    def is_good(self, step: int, saved: dict[str, Any] | None) -> bool:
        """Returns whether the step's loss, from this process or from `saved`, is close to the initial loss."""
        loss = self._losses.get(step, saved["loss"] if saved else math.inf)
        return loss <= self._limit(self._start)

    def state(self, step: int) -> dict[str, float] | None:
        state = {"start": self._start, "baseline": self._baseline, "loss": self.loss(step)}
        return state if all(map(math.isfinite, state.values())) else None  # JSON has no NaN

    def _limit(self, baseline: float) -> float:
        return max(baseline, LOWEST_BASELINE) + self._margin
