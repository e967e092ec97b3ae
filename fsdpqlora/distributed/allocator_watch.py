"""Warns of steps in which a GPU's allocator had to free its cache to find room."""

from fsdpqlora.distributed.world import World
from fsdpqlora.errors import counted
from fsdpqlora.system.logging import log


class AllocatorWatch:
    """Detects GPU memory pressure that arises after the dry run, such as from a desktop on the same GPU."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._retries = world.allocation_retries()
        self._slow_steps = 0
        self._warns_at = 1

    def after_step(self, step: int) -> None:
        """Warns after the 1st, 10th, 100th and so on of the steps that freed the cache. All ranks must call it."""
        before, self._retries = self._retries, self._world.allocation_retries()
        retried = self._world.all_gather_object(self._retries > before)
        if not any(retried):
            return
        self._slow_steps += 1
        if self._slow_steps == self._warns_at:
            self._warns_at *= 10
            log.warning(
                f"In step {step:,}, rank {retried.index(True)} was so short of GPU memory that it had to free its "
                f"cache. That has slowed {counted(self._slow_steps, 'step')} so far. If it goes on, close other "
                "programs on that GPU, or stop the run and resume it with a lower --gpu_memory."
            )
