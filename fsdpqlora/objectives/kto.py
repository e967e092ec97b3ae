"""Implements Kahneman-Tversky optimization. With x an answer's `log p - log p_ref`:

kl = max(0, the step's mean x of each prompt with another row's answer), without a gradient
a good answer costs  desirable_weight * (1 - sigmoid(beta * (x - kl)))
a bad answer costs   undesirable_weight * (1 - sigmoid(beta * (kl - x)))
"""

import torch
from torch import Tensor

from fsdpqlora.data.batch import MicroBatch
from fsdpqlora.data.loader import Step
from fsdpqlora.objectives.base import Loss, Objective
from fsdpqlora.objectives.pairwise import sum_by_answer


class Kto(Objective):
    def loss(self, logprobs: Tensor, batch: MicroBatch[Tensor], step: Step) -> Loss:
        assert batch.is_chosen is not None and batch.ref_logprobs is not None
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

    def normalizer(self, step: Step) -> float:
        return step.examples

    def means(self, sums: dict[str, float], normalizer: float) -> dict[str, float]:
        """Takes each side's figures as means over its own answers, or as 0 if there are none."""
        means = super().means(sums, normalizer)
        del means["good_answers"]
        for name in ("reward", "logprob"):
            means[f"{name}_chosen"] = sums[f"{name}_chosen"] / max(1, sums["good_answers"])
            means[f"{name}_rejected"] = sums[f"{name}_rejected"] / max(1, normalizer - sums["good_answers"])
        return means | {"reward_margin": means["reward_chosen"] - means["reward_rejected"]}
