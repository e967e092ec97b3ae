"""What one of `doctor`'s checks found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem"]  # with a problem, a run would fail
    detail: str
    fix: str | None = None
