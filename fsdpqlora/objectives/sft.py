"""Implements supervised fine-tuning: `loss = -mean(log p(target))` over all target tokens of a step."""

from typing import Any

from fsdpqlora.objectives.base import Loss, Objective, Tensor


class Sft(Objective):
    def loss(self, logprobs: Tensor, batch: Any, step: Any) -> Loss:
        return Loss(-logprobs.sum(), {})

    def normalizer(self, step: Any) -> float:
        return step.target_tokens

    @property
    def weighs_targets_equally(self) -> bool:
        return type(self).loss is Sft.loss  # a subclass with its own loss may weigh the targets
