"""`fsdpqlora sft`: turns a command for TRL or transformers' Trainer into the equal `train` command."""

import shlex
import sys
from dataclasses import fields

from ...config import Config, is_given
from ...launchers import told
from ...signals import unless_closed
from .arguments import read_arguments
from .translate import translate

HELP = """\
usage: fsdpqlora sft [--flag value ...]

Takes the flags of TRL's SFT script and of transformers' Trainer, with their defaults, and those of `train` beside them.
It prints the equal `train` command and runs that. --config reads flags from TRL's YAML, --deepspeed from DeepSpeed's
JSON and --accelerate_config from accelerate's YAML. --dry_run only prints."""


def config_of(arguments: list[str]) -> Config | None:
    """None if there is nothing to run."""
    if {"-h", "--help"} & set(arguments):
        print(HELP)
        return None
    given = read_arguments(arguments)
    is_dry = given.switch("dry_run")
    config, notes = translate(given)
    if told("RANK") in ("", "0"):
        with unless_closed(sys.stdout):
            print(*(f"note: {note}" for note in notes), f"The equal command is:\n{command_for(config)}", sep="\n")
    return None if is_dry else config


def command_for(config: Config) -> str:
    values = {field.name: getattr(config, field.name) for field in fields(config) if is_given(config, field.name)}
    words = (f"--{name}={str(value).lower() if isinstance(value, bool) else value}" for name, value in values.items())
    return shlex.join(["fsdpqlora", "train", *words])
