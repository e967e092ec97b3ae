"""Lets the ranks agree to stop on a signal, and ends a rank that has stalled."""

import faulthandler
import os
import signal
import sys
from contextlib import ExitStack

import torch
import torch.distributed as dist

from fsdpqlora.distributed.world import World
from fsdpqlora.errors import Stopped
from fsdpqlora.system.signals import STACKS, handling_stop_signals


class Watchdog(ExitStack):
    def __init__(self, stall_seconds: float, world: World) -> None:
        super().__init__()
        self._seconds = stall_seconds
        self._world = world
        self._has_signal = False
        self._stacks = self.enter_context(open(os.environ[STACKS], "w")) if STACKS in os.environ else sys.__stderr__  # noqa: SIM115
        self.enter_context(handling_stop_signals(self._on_signal))
        self.callback(self.pause)
        world.barrier()  # after this barrier, every rank has its signal handler

    def check(self) -> None:
        """Raises `Stopped` on every rank if any rank has received a signal."""
        if self.any_rank(self._has_signal):
            raise Stopped

    def any_rank(self, flag: bool) -> bool:
        self.feed()
        flags = torch.tensor([int(flag)])
        dist.all_reduce(flags, group=self._world.cpu_group)
        return bool(flags)

    def feed(self) -> None:
        """Restarts the timer, which is a thread outside Python and so fires even if a rank is blocked on its GPU."""
        if self._seconds and self._stacks:
            faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._stacks)

    def pause(self) -> None:
        """Stops the timer until the next check."""
        if self._seconds:
            faulthandler.cancel_dump_traceback_later()

    def _on_signal(self, number: int) -> None:
        self._has_signal = True
        if number == signal.SIGINT and STACKS not in os.environ:  # the built-in launcher handles a second Ctrl-C
            signal.signal(number, signal.SIG_DFL)
