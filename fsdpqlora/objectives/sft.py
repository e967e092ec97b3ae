"""Implements supervised fine-tuning: `loss = -mean(log p(target))` over all target tokens of a step."""

from torch import Tensor

from fsdpqlora.data.batch import MicroBatch
from fsdpqlora.data.loader import Step
from fsdpqlora.objectives.base import Loss, Objective


class Sft(Objective):
    weighs_targets_equally = True

    def loss(self, logprobs: Tensor, batch: MicroBatch[Tensor], step: Step) -> Loss:
        return Loss(-logprobs.sum(), {})

    def normalizer(self, step: Step) -> float:
        return step.target_tokens
