"""Implements supervised fine-tuning: `loss = -mean(log p(target))` over all target tokens of a step."""

from typing import TYPE_CHECKING, Any

from fsdpqlora.objectives.base import Loss, Objective

if TYPE_CHECKING:
    from torch import Tensor


class Sft(Objective):
    def loss(self, logprobs: "Tensor", batch: Any, step: Any) -> Loss:
        return Loss(-logprobs.sum(), {})

    def normalizer(self, step: Any) -> float:
        return step.target_tokens

    @property
    def weighs_targets_equally(self) -> bool:
        return type(self).loss is Sft.loss  # a subclass with its own loss may weigh the targets
