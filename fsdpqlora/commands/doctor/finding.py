"""What one of `doctor`'s checks found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem"]  # with a problem, a run would fail
    detail: str
    fix: str | None = None


def warn_if(condition: bool, check: str, detail: str, fix: str) -> Finding:
    return Finding(check, "warning", detail, fix) if condition else Finding(check, "ok", detail)
