"""Skips steps whose loss or gradient is not finite, and adjusts the loss scale for fp16."""

import math
from collections import deque
from typing import Any

from fsdpqlora.errors import Diverged, UserError
from fsdpqlora.system.logging import log

# Skips are counted over a window, because a norm layer lets diverged weights give finite values on some examples.
RECENT_STEPS = 10
SKIPS_TO_REJECT = 3
SKIPS_TO_STOP = 5
FIRST_SCALE = 2.0**12
STEPS_BEFORE_GROWTH = 1000


class GradScaler:
    """Uses numbers that the step has already read, so it never waits for the device as torch's GradScaler does."""

    def __init__(self, scales_loss: bool) -> None:
        self._scales_loss = scales_loss
        self.loss_scale = FIRST_SCALE if scales_loss else 1.0
        self._recent_skips: deque[bool] = deque(maxlen=RECENT_STEPS)
        self._updates_in_a_row = 0
        self.updates = 0
        self.first_suspect_step: int | None = None  # the last update before the skipping began

    def admits(self, step: int, loss: float, gradient_norm: float) -> bool:
        if math.isfinite(loss) and math.isfinite(gradient_norm):
            self.updates += 1
            self._updates_in_a_row += 1
            self._recent_skips.append(False)
            if self._updates_in_a_row >= RECENT_STEPS:
                self.first_suspect_step = None
            if self._scales_loss and self._updates_in_a_row % STEPS_BEFORE_GROWTH == 0:
                self.loss_scale *= 2
            return True
        self._updates_in_a_row = 0
        if self.updates and self.first_suspect_step is None:
            self.first_suspect_step = step - 1
        if math.isfinite(loss) and self.loss_scale > 1:
            self.loss_scale /= 2
            log.warning(
                f"Step {step} is skipped: the gradient overflowed fp16. The loss scale is now {self.loss_scale:g}."
            )
            return False
        self._recent_skips.append(True)
        log.warning(f"Step {step} is skipped: its {'gradient' if math.isfinite(loss) else 'loss'} is not finite.")
        if sum(self._recent_skips) >= SKIPS_TO_STOP:
            raise Diverged(self.describe_skips(), self.likely_cause())
        return False

    def is_unstable(self) -> bool:
        return sum(self._recent_skips) >= SKIPS_TO_REJECT

    def describe_skips(self) -> str:
        return f"{sum(self._recent_skips)} of the last {len(self._recent_skips)} steps were not finite."

    def state(self) -> dict[str, Any]:
        return {
            "loss_scale": self.loss_scale,
            "scales_loss": self._scales_loss,
            "recent_skips": list(self._recent_skips),
            "first_suspect_step": self.first_suspect_step,
            "updates": self.updates,
            "updates_in_a_row": self._updates_in_a_row,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Restores the counts. Restores the scale only from fp16 to fp16, because `auto` depends on the GPU."""
        self.updates = state["updates"]
        self._updates_in_a_row = state["updates_in_a_row"]
        self._recent_skips.extend(state["recent_skips"])
        self.first_suspect_step = state["first_suspect_step"]
        if self._scales_loss and state["scales_loss"]:
            self.loss_scale = state["loss_scale"]

    def check_something_was_learned(self) -> None:
        if not self.updates:
            raise UserError("Every step was skipped, so nothing was learned.", self.likely_cause())

    def likely_cause(self) -> str:
        if self._scales_loss:
            or_diverged = " Or training has diverged: lower --lr." if self.updates else ""
            return f"The model probably overflows fp16: use --precision bf16 or fp32.{or_diverged}"
        if self.updates:
            return "Training has probably diverged: lower --lr, or clip with --grad_norm."
        return "No update was made yet, so the model's or the adapter's files probably hold a NaN or an infinity."
