"""The ways in which a run ends early, and the pieces that their messages share."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can mend. The message names the cause and the fix; the command exits 2."""


class RankError(Exception):
    """A rank crashed or was killed. The message names it and its error; the command exits 1."""


class Stopped(KeyboardInterrupt):
    """A signal asked for it, and nothing is lost. The command exits 75."""


@contextmanager
def writing(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and "os error" not in str(error):  # as libraries in Rust say it
            raise
        raise UserError(f"{failure} ({getattr(error, 'strerror', None) or first_line(error)}).") from None


def suggestion(typed: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def some(names: Iterable[str], shown: int = 3) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:shown]) + (f" and {len(ordered) - shown} more" if len(ordered) > shown else "")


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
