"""Reads a `Config` from the command line, and from the file that `--config` names."""

import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import yaml
from fastcore.docments import docments

from .config import GROUPS, Config
from .errors import UserError, suggestion
from .values import Names, alternatives, describe

FLAGS = [field.name for field in fields(Config)]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def parse_config(arguments: list[str]) -> Config:
    given, unknown = _parser().parse_known_args([_with_underscores(argument) for argument in arguments])
    if unknown:
        typed = unknown[0].split("=")[0]
        hint = suggestion(typed, [f"--{flag}" for flag in [*FLAGS, "config"]])
        raise UserError(f"{typed} is not a flag.{hint or ' See --help.'}")
    values = vars(given)
    from_file = _read_file(Path(values.pop("config"))) if "config" in values else {}
    return Config(**from_file | values)


def _with_underscores(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if name.startswith("--") else argument


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        usage="python train.py [--flag value ...], or: fsdpqlora train [--flag value ...]",
        description="Fine-tune a language model with FSDP and QLoRA. A true/false flag without a value is true.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", metavar="FILE", help="Read flags from YAML or a run.json. The command line wins")
    for flags in GROUPS:
        section, comments = parser.add_argument_group(flags.__doc__), docments(flags)
        for field in fields(flags):
            shape: dict[str, Any] = {}
            if bool in alternatives(field.type):
                shape = {"nargs": "?", "const": True}
            elif Names in alternatives(field.type):
                shape = {"nargs": "+"}
            takes = describe(field.type) + ("" if field.default is None else f"; default {field.default}")
            text = f"{comments[field.name]} ({takes})".replace("%", "%%")
            section.add_argument(f"--{field.name}", metavar="X", help=text, **shape)
    return parser


def _read_file(path: Path) -> dict[str, Any]:
    try:
        # Bytes let both parsers detect the encoding. JSON is not left to YAML, which rejects tabs.
        content = (json.loads if path.suffix.lower() == ".json" else yaml.safe_load)(path.read_bytes())
    except OSError as error:
        raise UserError(f"--config {path} cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"--config {path} is not valid: {' '.join(str(error).split())}.") from None
    if isinstance(content, dict) and "format_version" in content:
        content = content.get("config")
    if not isinstance(content, dict):
        raise UserError(f"--config {path} holds no flags. Write one `flag: value` on each line.")
    values = {str(key).lstrip("-").replace("-", "_"): value for key, value in content.items()}
    for key in values:
        if key not in FLAGS:
            raise UserError(f"{key} in {path} is not a flag.{suggestion(key, FLAGS) or ' See --help.'}")
    return values
