"""Defines the ways in which a run ends early, and helpers for their messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class UserError(Exception):
    """Reports a problem that the user can fix. The message is the `cause` and then the `fix`, and the command exits 2.

    An error that `is_transient`, such as a lost connection, may go away if the same command is run again.
    """

    def __init__(self, cause: str, fix: str | None = None, *, is_transient: bool = False) -> None:
        super().__init__(f"{cause} {fix}" if fix else cause)
        self.cause = cause
        self.fix = fix
        self.is_transient = is_transient

    def as_dict(self) -> dict[str, Any]:
        """Returns the arguments needed to rebuild this error in another process."""
        return {"cause": self.cause, "fix": self.fix, "is_transient": self.is_transient}


class Diverged(UserError):
    """The weights no longer give a finite loss, or give a much worse loss than before."""


class CodeFailed(UserError):
    """A user's callback, metric or loss has failed. All ranks know of it, so the run can still be saved."""


class RankError(Exception):
    """A rank crashed or was killed. The message names the rank and its error, and the command exits 1."""


class Stopped(KeyboardInterrupt):
    """A signal stopped the run, and no progress is lost. The command exits 75."""


@contextmanager
def explaining_write_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and "os error" not in str(error):  # Rust libraries' wording
            raise
        raise UserError(f"{failure} ({getattr(error, 'strerror', None) or first_line(error)}).") from None


def suggestion(misspelled: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(misspelled, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def short_list(names: Iterable[str], shown: int = 3) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:shown]) + (f" and {len(ordered) - shown} more" if len(ordered) > shown else "")


def counted(number: int, noun: str) -> str:
    """Returns `1 row` or `2,048 rows`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error message, for quoting inside a `UserError`."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
