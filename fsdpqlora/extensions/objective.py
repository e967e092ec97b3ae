"""Defines the loss that users write."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Batch:
    """Describes a micro-batch's target tokens. They lie end to end, with no prompts or padding between them."""

    targets: Tensor  # [targets]: the token ids
    target_counts: list[int]  # of each sequence, so `logprobs.split(batch.target_counts)` separates the sequences


class Objective(ABC):
    """A step's loss is the sum of `loss` over all its micro-batches and ranks, divided by the sum of `normalizer`."""

    def setup(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Runs once on each rank, before any other method."""

    @abstractmethod
    def loss(self, logprobs: Tensor, batch: Batch) -> Tensor:
        """Maps the targets' log-probabilities [targets] to losses. Return one for each token or sequence, or a sum."""

    def normalizer(self, batch: Batch) -> Tensor | float:
        """Returns the micro-batch's part of the divisor. A tensor is summed."""
        return len(batch.targets)
