"""Holds the rewarded answers to each prompt, and computes their advantages and statistics."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fsdpqlora.config.metric_names import REWARD
from fsdpqlora.generation.request import Completion
from fsdpqlora.metrics.base import Sample, Score, Scores
from fsdpqlora.metrics.summary import mean

EPSILON = 1e-4  # TRL adds it to a deviation


@dataclass(frozen=True)
class Group:
    """Each list has an item for each answer."""

    completions: list[Completion]
    samples: list[Sample]
    rewards: list[Score]  # None where no part applies
    parts: Scores  # before their weights
    extras: dict[str, list[Any]]  # from `log_extra`

    @property
    def scored(self) -> list[float]:
        return [reward for reward in self.rewards if reward is not None]

    @property
    def has_signal(self) -> bool:
        return len(set(self.scored)) > 1


class Measurement(NamedTuple):
    """Describes the rewards on a fixed set of prompts."""

    metrics: dict[str, float]
    lowest: float = math.nan
    error: float = math.nan  # the standard error of the mean reward, from sampling the answers


def advantages(groups: list[Group], scale_rewards: str) -> list[list[float]]:
    """Returns how much better each answer is than its group's mean. An answer without a reward gets 0."""
    in_the_step = [reward for group in groups for reward in group.scored]
    found = []
    for group in groups:
        if not group.has_signal:
            found.append([0.0] * len(group.rewards))
            continue
        center = statistics.fmean(group.scored)
        deviation = statistics.stdev(in_the_step if scale_rewards == "batch" else group.scored) + EPSILON
        scale = 1 if scale_rewards == "none" else deviation
        found.append([0.0 if reward is None else (reward - center) / scale for reward in group.rewards])
    return found


def measure(groups: list[Group], logged: dict[str, list[float]]) -> Measurement:
    """`logged` has the values that the rewards gave to `log_metric`."""
    samples = [sample for group in groups for sample in group.samples]
    rewards = [reward for group in groups for reward in group.scored]
    metrics = {REWARD: _mean(rewards)}
    for name in groups[0].parts:
        metrics[f"{REWARD}/{name}"] = _mean(score for group in groups for score in group.parts[name])
    metrics["no_signal"] = _mean(not group.has_signal for group in groups)
    metrics["answer_tokens"] = _mean(len(sample.tokens or ()) for sample in samples)
    metrics["cut_off"] = _mean(not sample.stopped for sample in samples)
    metrics |= {name: _mean(values) for name, values in logged.items() if name not in metrics}
    variances = (len(group.scored) * statistics.variance(group.scored) for group in groups if group.has_signal)
    return Measurement(metrics, min(rewards, default=math.nan), math.sqrt(sum(variances)) / max(1, len(rewards)))


def _mean(scores: Iterable[Score]) -> float:
    return math.nan if (found := mean(scores)) is None else found
