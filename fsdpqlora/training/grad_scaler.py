"""Keeps a loss or gradient that is not finite away from the weights, and steers fp16's loss scale."""

import math
from typing import Any

from fsdpqlora.errors import Diverged, UserError
from fsdpqlora.system.logging import log

# Behind a norm, ruined weights can still give a finite loss, and a finite gradient on some rows.
RECENT_STEPS = 10
SKIPS_TO_DISTRUST = 3
SKIPS_TO_STOP = 5
FIRST_SCALE = 2.0**12
STEPS_BEFORE_GROWTH = 1000


class GradScaler:
    """Works on the numbers that the step has already read, so unlike torch's it never waits for the device."""

    def __init__(self, scales_loss: bool) -> None:
        self._scales_loss = scales_loss
        self.loss_scale = FIRST_SCALE if scales_loss else 1.0
        self._skipped_steps: list[int] = []  # forgotten after `RECENT_STEPS` without one
        self._updates_in_a_row = 0
        self.updates = 0

    def admits(self, step: int, loss: float, gradient_norm: float) -> bool:
        if not self._recent_skips(step):
            self._skipped_steps.clear()
        if math.isfinite(loss) and math.isfinite(gradient_norm):
            self.updates += 1
            self._updates_in_a_row += 1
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
        self._skipped_steps.append(step)
        log.warning(f"Step {step} is skipped: its {'gradient' if math.isfinite(loss) else 'loss'} is not finite.")
        if self._recent_skips(step) >= SKIPS_TO_STOP:
            raise Diverged(self.describe_skips(step), self.likely_cause())
        return False

    def is_unstable(self, step: int) -> bool:
        return self._recent_skips(step) >= SKIPS_TO_DISTRUST

    def describe_skips(self, step: int) -> str:
        return f"{self._recent_skips(step)} of the last {min(step, RECENT_STEPS)} steps were not finite."

    def first_suspect_step(self) -> int | None:
        """Returns the step that made the weights with which the skipping began, or None if there is no skipping."""
        return self._skipped_steps[0] - 1 if self._skipped_steps else None

    def _recent_skips(self, step: int) -> int:
        return sum(skipped > step - RECENT_STEPS for skipped in self._skipped_steps)

    def state(self) -> dict[str, Any]:
        return {
            "loss_scale": self.loss_scale,
            "scales_loss": self._scales_loss,
            "skipped_steps": list(self._skipped_steps),
            "updates": self.updates,
            "updates_in_a_row": self._updates_in_a_row,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Restores the counts. The scale stays new unless both starts use fp16: on another GPU, `auto` may differ."""
        self.updates = state["updates"]
        self._updates_in_a_row = state["updates_in_a_row"]
        self._skipped_steps = list(state["skipped_steps"])
        if self._scales_loss and state["scales_loss"]:
            self.loss_scale = state["loss_scale"]

    def check_something_was_learned(self) -> None:
        if not self.updates:
            raise UserError("Every step was skipped, so nothing was learned.", self.likely_cause())

    def likely_cause(self) -> str:
        if self._scales_loss:
            return "The model probably overflows fp16: use --precision bf16 or fp32."
        if self.updates:
            return "Training has probably diverged: lower --lr, or clip with --grad_norm."
        return "As no update was made yet, the model's or the adapter's files probably hold a NaN or an infinity."
