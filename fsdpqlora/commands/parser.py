"""Reads a `Config` from the command line, and from the file that `--config` names."""

import argparse
import json
from collections.abc import Collection
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml
from fastcore.docments import docments

from fsdpqlora.config.flags import GROUPS, Config, Flags, flags_without_effect, result_flags, unused_scoring_flags
from fsdpqlora.config.metric_names import check_code_is_named, metric_names
from fsdpqlora.config.objectives import trains_on_prompts
from fsdpqlora.config.types import REPEATABLE, Names, Several, alternatives, convert_flag, describe
from fsdpqlora.errors import UserError, suggestion
from fsdpqlora.runs.migrations import is_run_json, migrate

TYPES: dict[str, Any] = {field.name: field.type for field in fields(Config)}
FLAGS = list(TYPES)
_help_texts = cache(docments)  # it parses the source of a flag group


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.", "See --help.")


class Option(NamedTuple):
    """Declares a flag that belongs to one command and is not part of `Config`."""

    type: Any
    default: Any  # `...` if it must be given
    help: str
    is_positional: bool = False


def parse_options(
    arguments: list[str], command: str, purpose: str, options: dict[str, Option], flags: Collection[str] = FLAGS
) -> tuple[Config, dict[str, Any]]:
    parser = _parser(command, purpose, options, flags)
    given, unknown = parser.parse_known_args([_with_underscores(argument) for argument in arguments])
    if unknown:
        name = unknown[0].split("=")[0]
        hint = suggestion(name, [f"--{flag}" for flag in [*flags, *options, "config"]])
        raise UserError(f"{name} is not a flag.{hint or ' See --help.'}")
    values = vars(given)
    if missing := [name for name, option in options.items() if option.default is ... and name not in values]:
        name = missing[0].upper() if options[missing[0]].is_positional else f"--{missing[0]}"
        raise UserError(f"{command} needs {name}{'' if name.startswith('-') else ', before its flags'}.", "See --help.")
    own = {name: convert_flag(name, values.pop(name, option.default), option.type) for name, option in options.items()}
    if "config" in values:
        values = _with_file(Path(values.pop("config")), values, trains=command == "train")
    return Config(**values), own


def _with_file(path: Path, explicit: dict[str, Any], trains: bool) -> dict[str, Any]:
    content = read_settings(path, "config")
    if not is_run_json(content):
        flags = _flags_in(content, path)
        return (
            _without_code(_converted(flags), explicit, path, trains) if is_a_record(path, content) else flags
        ) | explicit
    recorded = _without_code(_converted(_flags_in(migrate(content, path)["config"], path)), explicit, path, trains)
    if trains and content.get("custom_objective") and "objective" not in explicit:
        raise UserError(
            f"{path} is of a run on a loss from Python, which flags cannot name.",
            "Call train(config, objective=...), or pass --objective sft for the usual loss.",
        )
    recorded["overwrite"] = False  # otherwise, resuming a run from its run.json would delete the run
    explicit = _converted(explicit)
    # A run.json has its defaults filled in, so its settings would hash to a different folder than the run's.
    identity = result_flags(Flags.from_dict(recorded))
    is_same_run = all(recorded.get(flag) == explicit[flag] for flag in identity if flag in explicit)
    may_resume = is_same_run and not explicit.get("overwrite")
    if may_resume and path.name == "run.json" and path.with_name("checkpoints").is_dir():
        recorded["output_dir"] = str(path.parent)
    overruled = _overruled(recorded, explicit)
    return {flag: value for flag, value in recorded.items() if flag not in overruled} | explicit


def is_a_record(path: Path, content: dict[str, Any]) -> bool:
    """Returns whether the file may have come with a run, and so may be a stranger's."""
    return path.name.lower() == "run.json" or is_run_json(content)


def _without_code(recorded: dict[str, Any], explicit: dict[str, Any], path: Path, trains: bool) -> dict[str, Any]:
    """Keeps a record from turning code on. Only training imports a metric or a reward."""
    if "objective" in explicit and not trains_on_prompts(_converted(explicit)["objective"]):
        recorded = recorded | {"reward": None}  # a next stage with another objective has no use for it
    if trains:
        check_code_is_named(path, recorded, explicit)
    return {flag: value for flag, value in recorded.items() if flag != "trust_remote_code"}


def _overruled(recorded: dict[str, Any], explicit: dict[str, Any]) -> set[str]:
    """Returns the recorded flags that contradict the command line and must be dropped."""
    flags = recorded | explicit
    overruled = set(flags_without_effect(flags))
    if "num_epochs" in explicit:
        overruled.add("max_steps")
    if explicit.get("dataset", recorded["dataset"]) != recorded["dataset"]:  # new data has other columns
        overruled |= {"check_columns", *(["reasoning_column"] if recorded["reasoning_column"] == "any" else [])}
    if "metric" in explicit or trains_on_prompts(recorded["objective"]):
        overruled |= unused_scoring_flags(flags["metric"], Flags.from_dict(flags))
    if metric_names(flags["reward"]) != metric_names(recorded["reward"]):
        overruled.add("reward_weights")
    if "grad_norm" in explicit:
        overruled.add("apply_gradient_clipping")
    inherits_auto_batch = "batch_size" not in explicit and flags.get("batch_size") in ("auto", None)
    if inherits_auto_batch and explicit.get("gradient_accumulation_steps", 1) > 1:
        return overruled | {"batch_size", "rows_per_step"}
    has_explicit_batch = "batch_size" in explicit or flags.get("gradient_accumulation_steps", 1) > 1
    if has_explicit_batch and flags.get("batch_size") != "auto":  # the batch flags then determine the step size
        overruled.add("rows_per_step")
    return overruled


def _converted(values: dict[str, Any]) -> dict[str, Any]:
    return {flag: convert_flag(flag, value, TYPES[flag]) for flag, value in values.items()}


def _with_underscores(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if name.startswith("--") else argument


def _parser(command: str, purpose: str, options: dict[str, Option], flags: Collection[str]) -> argparse.ArgumentParser:
    positional = "".join(f"{name.upper()} " for name, option in options.items() if option.is_positional)
    usage = f"fsdpqlora {command} {positional}[--flag value ...]"
    if command == "train":
        usage = f"python train.py [--flag value ...], or: {usage}"
    parser = _Parser(
        usage=usage,
        description=f"{purpose}. A true/false flag without a value is true.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    if flags:
        parser.add_argument("--config", metavar="FILE", help="Read flags from YAML or run.json. The command line wins")
    for name, option in options.items():
        _add(parser, name, option)
    for group in GROUPS:
        section = parser.add_argument_group(group.__doc__)
        comments = _help_texts(group)
        for field in (field for field in fields(group) if field.name in flags):
            _add(section, field.name, Option(field.type, field.default, comments[field.name]))
    return parser


def _add(section: Any, name: str, option: Option) -> None:
    if option.is_positional:
        count = "*" if option.type in (Several, Several | None) else "?"
        section.add_argument(name, metavar=name.upper(), nargs=count, help=option.help)
        return
    shape: dict[str, Any] = {}
    if bool in alternatives(option.type):
        shape = {"nargs": "?", "const": True}
    elif Names in alternatives(option.type):
        shape = {"nargs": "+"}
    elif any(hint in alternatives(option.type) for hint in REPEATABLE):
        shape = {"nargs": "+", "action": "extend"}
    takes = describe(option.type) + ("" if option.default in (None, ...) else f"; default {option.default}")
    section.add_argument(f"--{name}", metavar="X", help=f"{option.help} ({takes})".replace("%", "%%"), **shape)


def read_settings(path: Path, flag: str) -> dict[str, Any]:
    try:
        # Given bytes, both parsers detect the encoding. JSON needs its own parser, because YAML rejects tabs.
        content = (json.loads if path.suffix.lower() == ".json" else yaml.safe_load)(path.read_bytes())
    except OSError as error:
        raise UserError(f"--{flag} {path} cannot be read: {error.strerror}.", "Check the path.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"--{flag} {path} is not valid: {' '.join(str(error).split())}.") from None
    if not isinstance(content, dict):
        raise UserError(f"--{flag} {path} holds no flags.", "Write one `flag: value` on each line.")
    return content


def _flags_in(content: dict[str, Any], path: Path) -> dict[str, Any]:
    values = {str(key).lstrip("-").replace("-", "_"): value for key, value in content.items()}
    for key in values:
        if key not in FLAGS:
            raise UserError(f"{key} in {path} is not a flag.{suggestion(key, FLAGS) or ' See --help.'}")
    return values
