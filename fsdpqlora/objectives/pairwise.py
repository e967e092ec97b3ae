"""Holds what the objectives on pairs have in common: `loss = mean over pairs + sft_weight * supervised loss`.

The supervised loss is the mean of `-log p` over the step's chosen answers' tokens. ORPO includes their prompts.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from fsdpqlora.data.batch import Step
from fsdpqlora.objectives.base import Loss, Tensor
from fsdpqlora.objectives.preference import AnswerBatch, PreferenceObjective, sum_by_answer

if TYPE_CHECKING:
    from fsdpqlora.data.loader import Loader, StepRows


@dataclass(frozen=True)
class PairStep(Step):
    sft_targets: int = 1  # the supervised loss is a mean over this many tokens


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


class PairwiseObjective(PreferenceObjective):
    examples = "pairs"
    step_type = PairStep

    @abstractmethod
    def pair_losses(self, chosen: Answers, rejected: Answers) -> Tensor: ...

    @abstractmethod
    def rewards(self, answers: Answers) -> Tensor: ...

    def loss(self, logprobs: Tensor, batch: AnswerBatch[Tensor], step: PairStep) -> Loss:
        sums, prompt_logprobs = sum_by_answer(logprobs, batch)
        chosen = Answers(sums[0::2], batch.answer_lengths[0::2], batch.ref_logprobs[0::2])
        rejected = Answers(sums[1::2], batch.answer_lengths[1::2], batch.ref_logprobs[1::2])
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
        if weight := self.settings.get("sft_weight"):
            # The step divides every sum by the number of pairs, so rescale this sum to a mean over tokens.
            metrics["sft_loss"] = -(chosen.logprobs.sum() + prompt_logprobs) * (step.examples / step.sft_targets)
            total = total + weight * metrics["sft_loss"]
        return Loss(total, metrics)

    def split_step(self, loader: Loader, rows: StepRows) -> list[Any]:
        steps = super().split_step(loader, rows)
        batches = [batch for step in steps for batch in step.micro_batches]
        targets = sum(len(each.targets) - int(each.answer_lengths[~each.is_chosen].sum()) for each in batches)
        return [PairStep(**vars(step), sft_targets=targets) for step in steps]


def logsigmoid(x: Tensor) -> Tensor:
    import torch

    return torch.nn.functional.logsigmoid(x)
