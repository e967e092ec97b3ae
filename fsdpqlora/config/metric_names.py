"""Reads the values of `--metric` and `--reward`, without loading any code."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fsdpqlora.config.types import listed
from fsdpqlora.errors import UserError, suggestion
from fsdpqlora.system.shell import shell_command

BUILT_IN = ("exact_match", "token_f1", "number", "choice", "json", "chrf", "sql")
CODE_FLAGS = ("reward", "metric")  # these can name a user's function
REWARD = "reward"  # the score that is the rewards' weighted sum. Each part of it is logged as `reward/NAME`
FROM_PYTHON = "<python>:"  # stands for the file of a function that was passed as an object
FUNCTION = re.compile(r"(.+):(\w+)|(\w+(?:\.\w+)*)\.(?!py$)(\w+)", re.S)
# A score shares its dictionary with these keys, in `eval --json`, answers.jsonl or metrics.jsonl.
TAKEN_NAMES = re.compile(
    r"""loss | stopped | rows? | models? | before | endpoint | answers? | report | prompt | expected | reasoning | step
    | trained_prompts | intervals | confusion | fingerprint | sft_loss | kl
    | (reward|logprob)_(accuracy|margin|chosen|rejected)""",
    re.X,
)


def metric_specs(flag: str | list[str] | None) -> list[str]:
    """Returns each metric once: a built-in's name, `file.py:name` or a dotted path."""
    values = (part for value in listed(flag) for part in ([value] if ":" in value else value.split(",")))
    specs = (value.strip().lower() if not is_function(value) else value.strip() for value in values)
    return [spec for spec in dict.fromkeys(specs) if spec not in ("none", "")]


def is_function(spec: str) -> bool:
    return bool(FUNCTION.fullmatch(spec.strip()))


def split_function(spec: str) -> tuple[str, str]:
    """Returns a function's file or module, and its name."""
    found = FUNCTION.fullmatch(spec)
    assert found
    return found[1] or found[3], found[2] or found[4]


def metric_name(spec: str) -> str:
    return split_function(spec)[1] if is_function(spec) else spec


def metric_names(flag: str | list[str] | None) -> list[str]:
    return list(map(metric_name, metric_specs(flag)))


def check_metrics(specs: list[str], database: str | None, flag: str = "metric") -> None:
    names = list(map(metric_name, specs))
    for spec, name in zip(specs, names, strict=True):
        if not is_function(spec) and spec not in BUILT_IN:
            known = f"It takes {', '.join(BUILT_IN)}, or a function as file.py:name or module.name."
            raise UserError(f"--{flag} cannot be {spec}.{suggestion(spec, BUILT_IN)}", known)
        is_reserved = flag == "metric" and (TAKEN_NAMES.fullmatch(name) or name in BUILT_IN)
        if is_function(spec) and (is_reserved or names.count(name) > 1):
            raise UserError(f"A function is reported under its name, and {name} is taken.", "Rename the function.")
    if "sql" in specs and not database:
        raise UserError(f"--{flag} sql needs a --database to run the queries on.", "Pass an SQLite file.")


def how_to_name(specs: Iterable[str], flag: str = "metric") -> str:
    """Returns the advice for running functions that only a run's record names."""
    specs = list(specs)
    if passed := [metric_name(spec) for spec in specs if spec.startswith(FROM_PYTHON)]:
        return f"Pass {' and '.join(passed)} in {flag}s=[...] from Python, or as --{flag} FILE.py:{passed[0]}"
    return f"If you trust that code, add: {shell_command([f'--{flag}', *specs])}"


def check_code_is_named(source: object, recorded: Mapping[str, Any], explicit: Collection[str]) -> None:
    """Refuses to take a function from a run's record, which may be a stranger's."""
    for flag in CODE_FLAGS:
        specs = metric_specs(recorded.get(flag))
        if flag not in explicit and (functions := " and ".join(filter(is_function, specs))):
            without = "Pass --metric none to go on without scores. " if flag == "metric" else ""
            raise UserError(
                f"{source} names {functions} as a {flag}, and code runs only if you name it yourself.",
                without + how_to_name(specs, flag),
            )
