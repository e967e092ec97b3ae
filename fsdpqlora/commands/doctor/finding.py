"""Describes what one of `doctor`'s checks found."""

from typing import Literal, NamedTuple

from fsdpqlora.errors import UserError


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem"]  # "problem" means that a run would fail
    detail: str
    fix: str | None = None
    is_transient: bool = False  # see `UserError`


def warn_if(condition: bool, check: str, detail: str, fix: str) -> Finding:
    return Finding(check, "warning", detail, fix) if condition else Finding(check, "ok", detail)


def problem_from(check: str, error: UserError) -> Finding:
    return Finding(check, "problem", error.cause.removesuffix("."), error.fix, error.is_transient)
