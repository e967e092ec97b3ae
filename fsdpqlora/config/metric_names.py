"""Reads the values of `--metric`, without loading any code."""

import re
from collections.abc import Iterable

from fsdpqlora.config.types import listed
from fsdpqlora.errors import UserError, suggestion
from fsdpqlora.system.shell import shell_command

BUILT_IN = ("exact_match", "token_f1", "number", "choice", "json", "chrf", "sql")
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


def check_metrics(specs: list[str], database: str | None) -> None:
    names = list(map(metric_name, specs))
    for spec, name in zip(specs, names, strict=True):
        if not is_function(spec) and spec not in BUILT_IN:
            known = f"It takes {', '.join(BUILT_IN)}, or a function as file.py:name or module.name."
            raise UserError(f"--metric cannot be {spec}.{suggestion(spec, BUILT_IN)}", known)
        if is_function(spec) and (TAKEN_NAMES.fullmatch(name) or name in BUILT_IN or names.count(name) > 1):
            raise UserError(f"A function is reported under its name, and {name} is taken.", "Rename the function.")
    if "sql" in specs and not database:
        raise UserError("--metric sql needs a --database to run the queries on.", "Pass an SQLite file.")


def unused_scoring_flags(flag: str | list[str] | None) -> set[str]:
    """Returns the flags that have no effect with these metrics."""
    specs = metric_specs(flag)
    return {name for name, is_used in (("database", "sql" in specs), ("max_new_tokens", specs)) if not is_used}


def how_to_name(specs: Iterable[str]) -> str:
    """Returns the advice for running functions that only a run's record names."""
    specs = list(specs)
    if passed := [metric_name(spec) for spec in specs if spec.startswith(FROM_PYTHON)]:
        return f"Pass {' and '.join(passed)} in metrics=[...] from Python, or as --metric FILE.py:{passed[0]}"
    return f"If you trust that code, add: {shell_command(['--metric', *specs])}"


def code_needs_naming(source: object, specs: list[str]) -> UserError:
    functions = " and ".join(filter(is_function, specs))
    return UserError(
        f"{source} names {functions} as a metric, and code runs only if you name it yourself.",
        f"Pass --metric none to go on without scores. {how_to_name(specs)}",
    )
