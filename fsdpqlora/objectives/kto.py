"""Implements Kahneman-Tversky optimization. With x an answer's `log p - log p_ref`:

kl = max(0, the step's mean x of each prompt with another example's answer), without a gradient
a good answer costs  desirable_weight * (1 - sigmoid(beta * (x - kl)))
a bad answer costs   undesirable_weight * (1 - sigmoid(beta * (kl - x)))
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fsdpqlora.data.batch import Step
from fsdpqlora.data.document import Document, Side, first_target
from fsdpqlora.errors import UserError
from fsdpqlora.objectives.base import Loss, Tensor
from fsdpqlora.objectives.preference import AnswerBatch, PreferenceObjective, sum_by_answer
from fsdpqlora.system.logging import log

if TYPE_CHECKING:
    from fsdpqlora.config.sections import ObjectiveConfig
    from fsdpqlora.data.loader import Loader, StepRows
    from fsdpqlora.data.sampler import Sampler
    from fsdpqlora.data.stats import DataStats
    from fsdpqlora.model.runner import ModelRunner

MAX_IMBALANCE = 1.5  # a larger ratio between the counts of good and bad answers gets a warning
SPARE_SEARCH_LIMIT = 2**13  # the number of documents that `_find_spares` reads at most


@dataclass(frozen=True)
class KtoStep(Step):
    mismatched: list[Any] = field(default_factory=list)  # batches of each prompt with another example's answer
    kl: float = 0  # set by `prepare`


class _Example(NamedTuple):
    prompt: np.ndarray
    answer: np.ndarray


class Kto(PreferenceObjective):
    examples = "labelled"
    step_type = KtoStep
    defaults = {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0}
    adapter_lr = 2e-4
    min_rows_per_step = 4
    needs_reference = True
    same_answers_each_epoch = False  # each epoch pairs prompts with different mismatched answers

    def __init__(self, flags: ObjectiveConfig) -> None:
        super().__init__(flags)
        self._is_weighted = flags.desirable_weight is not None or flags.undesirable_weight is not None
        self._spares: dict[int, list[_Example]] = {}  # by the id of their sampler

    def loss(self, logprobs: Tensor, batch: AnswerBatch[Tensor], step: KtoStep) -> Loss:
        import torch

        beta = self.settings["beta"]
        is_good = batch.is_chosen
        sums, _ = sum_by_answer(logprobs, batch)
        log_ratios = sums - batch.ref_logprobs
        gains = beta * torch.where(is_good, log_ratios - step.kl, step.kl - log_ratios)
        weights = torch.where(is_good, self.settings["desirable_weight"], self.settings["undesirable_weight"])
        rewards = beta * log_ratios.detach()
        metrics = {
            "reward_accuracy": (gains > 0).float().sum(),
            "reward_chosen": torch.where(is_good, rewards, 0).sum(),
            "reward_rejected": torch.where(is_good, 0, rewards).sum(),
            "logprob_chosen": torch.where(is_good, sums, 0).sum(),
            "logprob_rejected": torch.where(is_good, 0, sums).sum(),
            "good_answers": is_good.float().sum(),
            "kl": torch.full_like(rewards, step.kl).sum(),
        }
        return Loss((weights * (1 - gains.sigmoid())).sum(), metrics)

    def means(self, sums: dict[str, float], normalizer: float) -> dict[str, float]:
        """Averages the chosen and the rejected metrics over their own answers. A side without answers gets 0."""
        means = super().means(sums, normalizer)
        del means["good_answers"]
        for name in ("reward", "logprob"):
            means[f"{name}_chosen"] = sums[f"{name}_chosen"] / max(1, sums["good_answers"])
            means[f"{name}_rejected"] = sums[f"{name}_rejected"] / max(1, normalizer - sums["good_answers"])
        return means | {"reward_margin": means["reward_chosen"] - means["reward_rejected"]}

    def prepare(self, runner: ModelRunner, step: KtoStep, check: Callable[[], None]) -> Step:
        reference = np.concatenate([batch.ref_logprobs for batch in step.mismatched]).tolist()
        own = sum(self.answer_logprobs(runner, step.mismatched, check, exact=False)) - sum(reference)
        return replace(step, kl=max(0.0, sum(runner.world.all_gather_object(own)) / step.examples))

    def extra_forward_passes(self, epochs: int) -> float:
        return super().extra_forward_passes(epochs) + 2  # the policy and the reference each score the mismatches

    def check_data(self, stats: DataStats) -> None:
        good, bad = stats.labels.get("good", 0), stats.labels.get("bad", 0)
        if max(good, bad) > MAX_IMBALANCE * min(good, bad) and not self._is_weighted:
            flag = "undesirable_weight" if good > bad else "desirable_weight"
            fix = f"--{flag} {max(good, bad) / min(good, bad):.3g} evens that out" if good and bad else "KTO needs both"
            log.warning(f"{good:,} answers are labelled good and {bad:,} bad. {fix}.")

    def check_step_size(self, rows_per_step: int, packing: bool) -> None:
        if rows_per_step == 1 and not packing:
            raise UserError(
                "KTO's baseline gives each prompt another example's answer, and a step has only one row.",
                "Pass --rows_per_step 4 or more.",
            )

    def split_step(self, loader: Loader, rows: StepRows) -> list[Any]:
        pairs = zip(
            super().split_step(loader, rows), super().split_step(loader, self._mismatch(loader, rows)), strict=True
        )
        return [KtoStep(**vars(step), mismatched=other.micro_batches) for step, other in pairs]

    def scored_batches(self, step: KtoStep) -> list[Any]:
        return [*step.micro_batches, *step.mismatched]

    def _mismatch(self, loader: Loader, step: StepRows) -> StepRows:
        """Gives each prompt the answer of the nearest earlier example with another prompt, wrapping around the step."""
        documents = [document for row in step.rows for document in row]
        examples = list(map(_split, documents))
        spares = []
        if all(np.array_equal(each.prompt, examples[0].prompt) for each in examples):
            key = id(loader.sampler)
            spares = self._spares[key] = self._spares.get(key) or _find_spares(loader.sampler)
        mismatched = []
        for index, own in enumerate(examples):
            nearest_first = (examples[index:] + examples[:index])[::-1]
            tokens = np.concatenate([own.prompt, _other_answer(own, nearest_first + spares)])[: loader.context_length]
            document = Document.from_sequences([tokens], [Side.REJECTED], documents[index].offset)
            mismatched.append(document._replace(images=documents[index].images))
        upcoming = iter(mismatched)
        return step._replace(rows=[[next(upcoming) for _ in row] for row in step.rows])


def _find_spares(sampler: Sampler) -> list[_Example]:
    """Returns two examples for the steps that have only one prompt, with different prompts if the data has any.

    The examples come from the start of the data instead of an earlier step, so a resumed run finds the same two.
    """
    examples = map(_split, islice(sampler.documents(), SPARE_SEARCH_LIMIT))
    first = second = next(examples)
    for other in examples:
        if not np.array_equal(other.prompt, first.prompt):
            return [first, other]
        if not np.array_equal(other.answer, first.answer):
            second = other
    return [first, second]


def _split(document: Document) -> _Example:
    tokens = document.sequences()[0].tokens
    prompt, answer = np.split(tokens, [first_target(tokens)])
    later_images = np.flatnonzero(answer[:, 0] < 0)  # an answer of several turns must not take these to another prompt
    return _Example(prompt, answer[: later_images[0]] if len(later_images) else answer)


def _other_answer(own: _Example, others: list[_Example]) -> np.ndarray:
    """Returns the first answer to another prompt, or else the first different answer to the same prompt."""
    to_other_prompts = (other for other in others if not np.array_equal(other.prompt, own.prompt))
    to_the_same = (other for other in others if not np.array_equal(other.answer, own.answer))
    return next(chain(to_other_prompts, to_the_same), own).answer
