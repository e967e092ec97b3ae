"""Sums up scores: their mean, and how far it may be from the mean over all rows of their kind."""

import math
import statistics
from collections.abc import Iterable, Sequence

Z = 1.96  # for 95% of a normal distribution
Interval = tuple[float, float]


def mean(scores: Iterable[float | None]) -> float | None:
    values = [score for score in scores if score is not None]
    return statistics.fmean(values) if values else None


def are_shares(scores: Iterable[float | None]) -> bool:
    return all(0 <= score <= 1 for score in scores if score is not None)


def interval(scores: Sequence[float | None]) -> Interval | None:
    """Returns the 95% interval of the mean. Scores that are all 0 or 1 get Wilson's, which holds for few rows too."""
    values = [score for score in scores if score is not None]
    if not values:
        return None
    if set(values) <= {0, 1}:
        count, share = len(values), statistics.fmean(values)
        middle = share + Z**2 / (2 * count)
        spread = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
        low, high = ((middle + sign * spread) / (1 + Z**2 / count) for sign in (-1, 1))
        return max(0.0, min(low, share)), min(1.0, max(high, share))
    found = ratio_interval(values, [1] * len(values))
    return (max(0.0, found[0]), min(1.0, found[1])) if found and are_shares(values) else found


def ratio_interval(sums: Sequence[float], counts: Sequence[int]) -> Interval | None:
    """Returns the 95% interval of `sum(sums) / sum(counts)`, where the rows are what is drawn at random."""
    if len(sums) < 2 or not sum(counts) or not math.isfinite(ratio := math.fsum(sums) / sum(counts)):
        return None
    residuals = [total - ratio * count for total, count in zip(sums, counts, strict=True)]
    error = statistics.stdev(residuals) / math.sqrt(len(sums)) / statistics.fmean(counts)
    spread = _student(len(sums) - 1) * error
    return ratio - spread, ratio + spread


def _student(degrees: int) -> float:
    """Returns the 97.5% quantile of Student's t. From 4 degrees of freedom on, a series gives it within 0.5%."""
    if degrees < 4:
        return (12.706, 4.303, 3.182)[degrees - 1]
    return Z + 2.372 / degrees + 2.823 / degrees**2 + 2.556 / degrees**3
