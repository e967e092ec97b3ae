"""Handles the signals that ask a run to save and stop, and output to a closed terminal or pipe."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STACKS = "FSDPQLORA_STACKS"  # the built-in launcher sets this variable to the file for a stalled rank's stack traces


@contextmanager
def handling_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Calls `handler` on `STOP_SIGNALS`, if this is the main thread. SIGHUP is ignored, in child processes too."""
    handlers = dict.fromkeys(STOP_SIGNALS, lambda number, frame: handler(number)) | {signal.SIGHUP: signal.SIG_IGN}
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, new) for number, new in handlers.items() if is_main}  # type: ignore[arg-type]
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


@contextmanager
def unless_closed(stream: TextIO) -> Iterator[None]:
    """Drops all later output if nobody reads the stream any more."""
    try:
        yield
        stream.flush()
    except OSError:
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
