"""Prints a run's messages on rank 0. Notes go to standard output and warnings to standard error."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tqdm import tqdm

from fsdpqlora.errors import counted
from fsdpqlora.system.signals import unless_closed

log = logging.getLogger("fsdpqlora")
ONCE = {"once": True}  # pass as `extra` to print a note only once
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def visible(text: str) -> str:
    """Escapes control characters, so that a terminal does not interpret them."""
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class _Handler(logging.Handler):
    """Prints each warning once, because the model is built several times: for the plan, the dry run and training."""

    def __init__(self, keep_stdout_clean: bool) -> None:
        super().__init__()
        self._clean = keep_stdout_clean
        self._printed = set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        message = visible(self.format(record))
        if message in self._printed:
            return
        if is_warning or getattr(record, "once", False):
            self._printed.add(message)
        if is_warning:
            message = f"warning: {message}"
        stream = sys.stderr if is_warning or self._clean else sys.stdout
        encoding = stream.encoding or "utf-8"
        with unless_closed(stream):
            tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), file=stream)


@contextmanager
def console(is_main: bool, verbose: bool, keep_stdout_clean: bool = False) -> Iterator[None]:
    import transformers

    transformers.logging.set_verbosity(logging.WARNING if is_main and verbose else logging.ERROR)
    handler = _Handler(keep_stdout_clean)
    level = logging.DEBUG if verbose else logging.INFO
    log.setLevel(level if is_main else logging.ERROR)
    log.propagate = False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def quiet_below(level: int) -> Iterator[None]:
    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= level

    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)


def shortened(text: str, most: int) -> str:
    """Returns the text on one line, with its middle cut out if it is long."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-(most // 2) :]}"


def can_draw_bars() -> bool:
    return log.isEnabledFor(logging.INFO) and sys.stderr.isatty()


class Progress(AbstractContextManager["Progress"]):
    """Draws a progress bar on a terminal, and otherwise logs a line every 30 seconds."""

    def __init__(self, label: str | None, total: int | None) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._last_line = time.monotonic()
        shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}" if total else "{desc}: row {n:,}"
        draws_bar = label and can_draw_bars()
        self._bar = tqdm(desc=label, total=total, leave=False, disable=not draws_bar, bar_format=shape)

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        self._bar.update(amount)
        if self._label and self._bar.disable and time.monotonic() - self._last_line > 30:
            self._last_line = time.monotonic()
            done = f"{self._done / self._total:.0%}" if self._total else counted(self._done, "row")
            log.info(f"{self._label}: {done}")
