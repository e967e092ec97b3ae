"""Warns of steps in which a GPU's allocator had to free its cache to find room."""

from fsdpqlora.data.batch import Step
from fsdpqlora.errors import counted
from fsdpqlora.system.logging import log
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.step import Metrics


class AllocatorWatch(Callback):
    """Detects GPU memory pressure that arises after the dry run, such as from a desktop on the same GPU."""

    _slow_steps = 0
    _warns_at = 1  # and then at the 10th slow step, the 100th, and so on

    def on_train_begin(self) -> None:
        self._retries = self.state.world.allocation_retries()

    def on_step_end(self, step: Step, metrics: Metrics) -> None:
        before, self._retries = self._retries, self.state.world.allocation_retries()
        retried = self.state.world.all_gather_object(self._retries > before)
        if not any(retried):
            return
        self._slow_steps += 1
        if self._slow_steps == self._warns_at:
            self._warns_at *= 10
            log.warning(
                f"In step {self.state.step:,}, rank {retried.index(True)} was so short of GPU memory that it had to "
                f"free its cache. That has slowed {counted(self._slow_steps, 'step')} so far. If it goes on, close "
                "other programs on that GPU, or stop the run and resume it with a lower --gpu_memory."
            )
