"""What a run prints. One rank speaks for all: notes go to standard output and warnings to standard error."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from .signals import unless_closed

log = logging.getLogger("fsdpqlora")
ONCE = {"once": True}  # as a note's `extra`


class _Handler(logging.Handler):
    """A model is built more than once, for its plan and its trial, so no warning is repeated."""

    def __init__(self, keep_stdout_clean: bool) -> None:
        super().__init__()
        self._clean, self._said = keep_stdout_clean, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        is_warning, message = record.levelno >= logging.WARNING, self.format(record)
        if message in self._said:
            return
        if is_warning or getattr(record, "once", False):
            self._said.add(message)
        stream = sys.stderr if is_warning or self._clean else sys.stdout
        encoding = stream.encoding or "utf-8"
        with unless_closed(stream):
            tqdm.write(
                "warning: " * is_warning + message.encode(encoding, "backslashreplace").decode(encoding), file=stream
            )


@contextmanager
def console(speaks: bool, verbose: bool, keep_stdout_clean: bool = False) -> Iterator[None]:
    import transformers

    transformers.logging.set_verbosity(logging.WARNING if speaks and verbose else logging.ERROR)
    handler = _Handler(keep_stdout_clean)
    log.setLevel(logging.ERROR if not speaks else logging.DEBUG if verbose else logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def can_draw_bars() -> bool:
    return log.isEnabledFor(logging.INFO) and sys.stderr.isatty()


class Progress:
    """A bar on a terminal; elsewhere a line every half minute, so that a log file shows signs of life too."""

    def __init__(self, label: str | None, total: int | None) -> None:
        self._label, self._total, self._done = label, total, 0
        self._last_line = time.monotonic()
        shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}" if total else "{desc}: {n:,} rows"
        self._bar = tqdm(
            desc=label, total=total, leave=False, disable=not (label and can_draw_bars()), bar_format=shape
        )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        self._bar.update(amount)
        if self._label and self._bar.disable and time.monotonic() - self._last_line > 30:
            self._last_line = time.monotonic()
            log.info(
                f"{self._label}: " + (f"{self._done / self._total:.0%}" if self._total else f"{self._done:,} rows")
            )
