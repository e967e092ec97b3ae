"""What ranks agree on before each micro-step: whether to stop, and that none of them has stalled."""

import faulthandler
import os
import signal
import sys
from contextlib import ExitStack

import torch
import torch.distributed as dist

from .errors import Stopped
from .signals import STACKS, handling_stop_signals
from .world import World


class Watch(ExitStack):
    def __init__(self, stall_seconds: float, world: World) -> None:
        super().__init__()
        self._seconds, self._world, self._is_asked = stall_seconds, world, False
        self._stacks = self.enter_context(open(os.environ[STACKS], "w")) if STACKS in os.environ else sys.__stderr__  # noqa: SIM115
        self.enter_context(handling_stop_signals(self._note))
        self.callback(self.rest)
        world.wait_for_all()  # from here on, a signal to any rank finds its handler

    def check(self) -> None:
        """Raises `Stopped` on every rank if any has had a signal."""
        if self.any(self._is_asked):
            raise Stopped

    def any(self, flag: bool) -> bool:
        self.show_progress()
        flags = torch.tensor([int(flag)])
        dist.all_reduce(flags, group=self._world.host_group)
        return bool(flags)

    def show_progress(self) -> None:
        """The timer is a thread outside Python, so it fires even in a rank that is blocked on its GPU."""
        if self._seconds and self._stacks:
            faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._stacks)

    def rest(self) -> None:
        """Until the next check, a wait is no stall."""
        if self._seconds:
            faulthandler.cancel_dump_traceback_later()

    def _note(self, number: int) -> None:
        self._is_asked = True
        if number == signal.SIGINT and STACKS not in os.environ:  # our launcher sees to the second one itself
            signal.signal(number, signal.SIG_DFL)
