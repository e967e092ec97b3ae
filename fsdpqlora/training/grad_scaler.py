"""Keeps a loss or gradient that is not finite away from the weights, and steers fp16's loss scale."""

import math
from typing import Any

from .console import log
from .errors import UserError

MAX_SKIPS_IN_A_ROW = 5
FIRST_SCALE, STEPS_BEFORE_GROWTH = 2.0**12, 1000


class NonFiniteGuard:
    """Works on the numbers that the step has already read, so unlike `GradScaler` it adds no wait for the device."""

    def __init__(self, scales_loss: bool) -> None:
        self._scales_loss = scales_loss
        self.loss_scale = FIRST_SCALE if scales_loss else 1.0
        self._skips_in_a_row = self._updates_in_a_row = self.updates = 0

    def admits(self, step: int, loss: float, gradient_norm: float) -> bool:
        if math.isfinite(loss) and math.isfinite(gradient_norm):
            self.updates += 1
            self._updates_in_a_row += 1
            self._skips_in_a_row = 0
            if self._scales_loss and self._updates_in_a_row % STEPS_BEFORE_GROWTH == 0:
                self.loss_scale *= 2
            return True
        self._updates_in_a_row = 0
        if math.isfinite(loss) and self.loss_scale > 1:
            self.loss_scale /= 2
            log.warning(
                f"Step {step} is skipped: the gradient overflowed fp16. The loss scale is now {self.loss_scale:g}."
            )
            return False
        self._skips_in_a_row += 1
        log.warning(f"Step {step} is skipped: its {'gradient' if math.isfinite(loss) else 'loss'} is not finite.")
        if self._skips_in_a_row == MAX_SKIPS_IN_A_ROW:
            raise UserError(f"{MAX_SKIPS_IN_A_ROW} steps in a row were not finite. {self._likely_cause()}")
        return False

    def state(self) -> dict[str, float]:
        counts = {"updates": self.updates, "updates_in_a_row": self._updates_in_a_row}
        return {
            "loss_scale": self.loss_scale,
            "scales_loss": self._scales_loss,
            "skips_in_a_row": self._skips_in_a_row,
        } | counts

    def restore(self, state: dict[str, Any]) -> None:
        """On another card, `auto` may mean another precision."""
        self.updates, self._updates_in_a_row = state["updates"], state["updates_in_a_row"]
        self._skips_in_a_row = state["skips_in_a_row"]
        if self._scales_loss and state["scales_loss"]:
            self.loss_scale = state["loss_scale"]

    def check_something_was_learned(self) -> None:
        if not self.updates:
            raise UserError(f"Every step was skipped, so nothing was learned. {self._likely_cause()}")

    def _likely_cause(self) -> str:
        if self._scales_loss:
            return "The model probably overflows fp16: use --precision bf16 or fp32."
        if self.updates:
            return "Training has probably diverged: lower --lr, or clip with --grad_norm."
        return "As no update was made yet, the model's or the adapter's files probably hold a NaN or an infinity."
