"""Holds what the objectives on pairs have in common: `loss = mean over pairs + sft_weight * supervised loss`.

The supervised loss is the mean of `-log p` over the step's tokens of chosen answers, and for ORPO of their prompts.
"""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from fsdpqlora.data.batch import MicroBatch
from fsdpqlora.data.loader import Step
from fsdpqlora.objectives.base import Loss, Objective


class Answers(NamedTuple):
    """Holds one side of a micro-batch's pairs. Each tensor is [pairs]."""

    logprobs: Tensor  # summed over an answer's tokens
    lengths: Tensor
    ref_logprobs: Tensor  # zeros for an objective without a reference

    @property
    def log_ratios(self) -> Tensor:
        return self.logprobs - self.ref_logprobs

    @property
    def mean_logprobs(self) -> Tensor:
        return self.logprobs / self.lengths


class PairwiseObjective(Objective):
    @abstractmethod
    def pair_losses(self, chosen: Answers, rejected: Answers) -> Tensor: ...

    @abstractmethod
    def rewards(self, answers: Answers) -> Tensor: ...

    def loss(self, logprobs: Tensor, batch: MicroBatch[Tensor], step: Step) -> Loss:
        assert batch.answer_lengths is not None
        sums, of_prompts = sum_by_answer(logprobs, batch)
        reference = torch.zeros_like(sums) if batch.ref_logprobs is None else batch.ref_logprobs
        chosen = Answers(sums[0::2], batch.answer_lengths[0::2], reference[0::2])
        rejected = Answers(sums[1::2], batch.answer_lengths[1::2], reference[1::2])
        total = self.pair_losses(chosen, rejected).sum()
        good = self.rewards(chosen).detach()
        bad = self.rewards(rejected).detach()
        metrics = {
            "reward_accuracy": (good > bad).float().sum(),
            "reward_margin": (good - bad).sum(),
            "reward_chosen": good.sum(),
            "reward_rejected": bad.sum(),
            "logprob_chosen": chosen.logprobs.sum(),
            "logprob_rejected": rejected.logprobs.sum(),
        }
        if weight := self.settings["sft_weight"]:
            # The step divides every sum by its pairs, and this one is a mean over its tokens.
            metrics["sft_loss"] = -(chosen.logprobs.sum() + of_prompts) * (step.examples / step.sft_targets)
            total = total + weight * metrics["sft_loss"]
        return Loss(total, metrics)

    def normalizer(self, step: Step) -> float:
        return step.examples


def sum_by_answer(logprobs: Tensor, batch: MicroBatch[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns each answer's log-probability, as [answers], and the sum over any targets of prompts."""
    counts = [*batch.target_counts, len(logprobs) - sum(batch.target_counts)]
    sums = torch.stack([part.sum() for part in logprobs.split(counts)])
    return sums[:-1], sums[-1]
