"""Defines what an objective must provide."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from fsdpqlora.config.defaults import objective_settings
from fsdpqlora.config.flags import Config
from fsdpqlora.data.batch import MicroBatch
from fsdpqlora.data.loader import Step
from fsdpqlora.model.causal_lm import CausalLM


class Loss(NamedTuple):
    """Holds sums over one micro-batch. The step adds them up over micro-batches and ranks, and then divides."""

    total: Tensor
    metrics: dict[str, Tensor]  # every micro-batch has the same keys, even one without targets


class Objective(ABC):
    """Owns the loss, its normalizer and its metrics. As it returns sums, a step does not depend on how it is split."""

    # True promises that the loss has the same gradient for every target. A trainable head then saves a matmul.
    weighs_targets_equally = False

    def __init__(self, config: Config) -> None:
        self.settings = objective_settings(config)

    @abstractmethod
    def loss(self, logprobs: Tensor, batch: MicroBatch[Tensor], step: Step) -> Loss:
        """Takes `logprobs` of shape [targets], which `batch.target_counts` splits."""

    @abstractmethod
    def normalizer(self, step: Step) -> float:
        """Returns what the sums of a whole step, over all ranks, are divided by."""

    def means(self, sums: dict[str, float], normalizer: float) -> dict[str, float]:
        """Turns the sums of a step, or of an evaluation, into the figures that are reported."""
        return {name: value / normalizer for name, value in sums.items()}

    def logprobs(self, model: CausalLM, batch: MicroBatch[Tensor]) -> Tensor:
        return model(batch, uniform_grad=self.weighs_targets_equally)
