"""Gives the learning rate of each step."""

import math
from dataclasses import dataclass

from fsdpqlora.config.defaults import optimizer_settings
from fsdpqlora.config.flags import Config


@dataclass(frozen=True)
class Schedule:
    """Follows the same curves as transformers' schedules, so the first step of a warm-up has a rate of zero."""

    shape: str
    peak: float
    steps: int
    warmup: int
    floor: float

    @classmethod
    def from_config(cls, config: Config, steps: int) -> "Schedule":
        settings = optimizer_settings(config, steps)
        warmup = config.lr_warmup_steps
        if warmup is None:
            warmup = math.floor(round(settings["warmup_ratio"] * steps, 6))
        return cls(config.lr_scheduler, settings["lr"], steps, warmup, settings.get("min_lr_ratio", 0.0))

    def rate(self, steps_done: int) -> float:
        if steps_done < self.warmup:
            return self.peak * steps_done / self.warmup
        progress = (steps_done - self.warmup) / max(1, self.steps - self.warmup)
        left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[self.shape]
        return self.peak * (self.floor + (1 - self.floor) * left)
