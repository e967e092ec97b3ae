"""Trains on the rewards of answers that the model samples from its own shards."""

from fsdpqlora.objectives.grpo.objective import Grpo

__all__ = ["Grpo"]
