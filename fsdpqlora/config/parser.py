"""Reads a `Config` from the command line, and from the file that `--config` names."""

import argparse
import json
from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml
from fastcore.docments import docments

from .config import GROUPS, RESULT_FLAGS, Config
from .errors import UserError, suggestion
from .values import Names, alternatives, convert_flag, describe

FLAGS = [field.name for field in fields(Config)]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


class Option(NamedTuple):
    """A flag of one command's own, which is no setting of a run."""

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
        typed = unknown[0].split("=")[0]
        hint = suggestion(typed, [f"--{flag}" for flag in [*flags, *options, "config"]])
        raise UserError(f"{typed} is not a flag.{hint or ' See --help.'}")
    values = vars(given)
    if missing := [name for name, option in options.items() if option.default is ... and name not in values]:
        name = missing[0].upper() if options[missing[0]].is_positional else f"--{missing[0]}"
        raise UserError(f"{command} needs {name}. See --help.")
    own = {name: convert_flag(name, values.pop(name, option.default), option.type) for name, option in options.items()}
    from_file = _read_file(path := Path(values.pop("config"))) if "config" in values else {}
    config = Config(**from_file | values)
    # A record has its defaults filled in, and so would hash to another folder than its run's.
    is_a_runs_record = from_file and path.name == "run.json" and path.with_name("checkpoints").is_dir()
    if is_a_runs_record and "output_dir" not in values and _goes_on(config, Config(**from_file)):
        config = replace(config, output_dir=str(path.parent))
    return config, own


def _goes_on(config: Config, recorded: Config) -> bool:
    return not config.overwrite and all(getattr(config, flag) == getattr(recorded, flag) for flag in RESULT_FLAGS)


def _with_underscores(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if name.startswith("--") else argument


def _parser(command: str, purpose: str, options: dict[str, Option], flags: Collection[str]) -> argparse.ArgumentParser:
    positional = "".join(f"{name.upper()} " for name, option in options.items() if option.is_positional)
    parser = _Parser(
        usage="python train.py [--flag value ...], or: " * (command == "train")
        + f"fsdpqlora {command} {positional}[--flag value ...]",
        description=f"{purpose}. A true/false flag without a value is true.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    if flags:
        parser.add_argument(
            "--config", metavar="FILE", help="Read flags from YAML or a run.json. The command line wins"
        )
    for name, option in options.items():
        _add(parser, name, option)
    for group in GROUPS:
        section, comments = parser.add_argument_group(group.__doc__), docments(group)
        for field in (field for field in fields(group) if field.name in flags):
            _add(section, field.name, Option(field.type, field.default, comments[field.name]))
    return parser


def _add(section: Any, name: str, option: Option) -> None:
    if option.is_positional:
        section.add_argument(name, metavar=name.upper(), nargs="?", help=option.help)
        return
    shape: dict[str, Any] = {}
    if bool in alternatives(option.type):
        shape = {"nargs": "?", "const": True}
    elif Names in alternatives(option.type):
        shape = {"nargs": "+"}
    takes = describe(option.type) + ("" if option.default in (None, ...) else f"; default {option.default}")
    section.add_argument(f"--{name}", metavar="X", help=f"{option.help} ({takes})".replace("%", "%%"), **shape)


def read_settings(path: Path, flag: str) -> dict[str, Any]:
    try:
        # Bytes let both parsers detect the encoding. JSON is not left to YAML, which rejects tabs.
        content = (json.loads if path.suffix.lower() == ".json" else yaml.safe_load)(path.read_bytes())
    except OSError as error:
        raise UserError(f"--{flag} {path} cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"--{flag} {path} is not valid: {' '.join(str(error).split())}.") from None
    if not isinstance(content, dict):
        raise UserError(f"--{flag} {path} holds no flags. Write one `flag: value` on each line.")
    return content


def _read_file(path: Path) -> dict[str, Any]:
    content = read_settings(path, "config")
    if "format_version" in content and isinstance(content.get("config"), dict):
        content = content["config"] | {"overwrite": False}  # or going on with a run by its record would delete it
    values = {str(key).lstrip("-").replace("-", "_"): value for key, value in content.items()}
    for key in values:
        if key not in FLAGS:
            raise UserError(f"{key} in {path} is not a flag.{suggestion(key, FLAGS) or ' See --help.'}")
    return values
