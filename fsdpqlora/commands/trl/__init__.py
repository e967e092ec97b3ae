"""`fsdpqlora sft`, `dpo`, `kto` and `grpo` turn a command for TRL or Trainer into the equivalent `train` command."""

import sys
from dataclasses import fields

from fsdpqlora.commands.trl.arguments import read_arguments
from fsdpqlora.commands.trl.translate import translate
from fsdpqlora.config.flags import Config, as_arguments, explicit_flags, is_non_default
from fsdpqlora.distributed.cluster_env import launcher_env
from fsdpqlora.system.shell import shell_command
from fsdpqlora.system.signals import unless_closed

HELP = """\
usage: fsdpqlora {command} [--flag value ...]

Takes the flags of TRL's {name} script and of transformers' Trainer, with their defaults, and those of `train` too.
It prints the equivalent `train` command and runs it. --config reads flags from TRL's YAML, --deepspeed from
DeepSpeed's JSON and --accelerate_config from accelerate's YAML. --dry_run only prints."""


def config_of(arguments: list[str], command: str = "sft") -> Config | None:
    """Returns the config, or None if there is nothing to run."""
    if {"-h", "--help"} & set(arguments):
        print(HELP.format(command=command, name=command.upper()))
        return None
    given = read_arguments(arguments, command)
    is_dry = given.switch("dry_run")
    config, notes = translate(given, command)
    if launcher_env("RANK") in ("", "0"):
        with unless_closed(sys.stdout):
            print(*(f"note: {note}" for note in notes), f"The equivalent command is:\n{command_for(config)}", sep="\n")
    return None if is_dry else config


def command_for(config: Config) -> str:
    values = {field.name: getattr(config, field.name) for field in fields(config) if is_non_default(config, field.name)}
    if "model_name" in explicit_flags(config):  # if omitted, it would default to the --init_adapter's base model
        values = {"model_name": config.model_name} | values
    return shell_command(["fsdpqlora", "train", *as_arguments(values)])
