"""Reads TRL's flags under their current names, from the command line and from the files that it names."""

import json
import os
from pathlib import Path
from typing import Any, Literal

from fsdpqlora.commands.parser import is_a_record, read_settings
from fsdpqlora.commands.trl.launcher_configs import from_accelerate, from_accelerate_launch, from_deepspeed, from_fsdp
from fsdpqlora.config.types import NonNegative, convert_flag
from fsdpqlora.errors import UserError

OLD_NAMES = {
    "model_name": "model_name_or_path",
    "max_seq_length": "max_length",
    "dataset_config_name": "dataset_config",
    "train_file": "dataset_name",
    "streaming": "dataset_streaming",
    "evaluation_strategy": "eval_strategy",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "torch_dtype": "dtype",
    "no_cuda": "use_cpu",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "token": "hub_token",
    "use_auth_token": "hub_token",
    "config_file": "accelerate_config",
}


class TrlArguments(dict[str, Any]):
    """Removes each flag when it is read, so that only unrecognized flags remain at the end."""

    def take(self, name: str, hint: Any = str, default: Any = None) -> Any:
        value = self.pop(name, None)
        return default if value in (None, "None", "", []) else convert_flag(name, value, hint)

    def switch(self, name: str, default: bool | None = False) -> Any:
        return self.take(name, bool, default)

    def count(self, name: str, default: int | None = None) -> Any:
        """Reads a whole number, which Trainer may take as a float."""
        number = self.take(name, NonNegative, default)
        if number is not None and number % 1:
            raise UserError(f"--{name} {number} is a fraction, which is not supported.", "Pass a whole number.")
        return number if number is None else int(number)

    def strategy(self, name: str, default: str, *more: str) -> str:
        if self.get(name) is False:  # YAML reads `no` as False
            self[name] = "no"
        return self.take(name, Literal[("no", "steps", "epoch", *more)], default)

    def interval(self, name: str, notes: list[str], default: int | None, if_fraction: int | str) -> Any:
        """Reads a number of steps. Trainer reads a value below 1 as a fraction of the run."""
        if (steps := self.take(name, NonNegative | Literal["epoch"], default)) == "epoch":
            return steps
        if steps and steps < 1:
            notes.append(f"--{name} {steps} is a share of the run, and becomes {if_fraction}.")
            return if_fraction
        return int(steps or 0) or None

    def mapping(self, name: str) -> dict[str, Any]:
        """Reads an object that is given as YAML, as JSON, or as the name of a file."""
        value = self.pop(name, None) or {}
        if isinstance(value, str):
            try:
                value = json.loads(value) if value.lstrip().startswith("{") else read_settings(Path(value), name)
            except ValueError as error:
                raise UserError(f"--{name} is not valid JSON ({error}).") from None
        if not isinstance(value, dict):
            raise UserError(f"--{name} must be a JSON object, or a file that holds one.")
        return value


def read_arguments(arguments: list[str], command: str) -> TrlArguments:
    """Reads all flags. The precedence is the command line, TRL's YAML, then DeepSpeed's and accelerate's files."""
    explicit = _renamed(_split(arguments))
    path = Path(str(explicit.get("config")))
    from_file = _renamed(explicit.mapping("config"))
    if is_a_record(path, from_file):  # it could turn code on
        raise UserError(f"--config {path} is a run's record, and not a file for TRL.", "Pass it to `fsdpqlora train`.")
    from_file.pop("do_train", None)  # TRL's files may say false, but its script trains anyway
    os.environ.update({name: str(value) for name, value in from_file.mapping("env").items()})
    given = TrlArguments(from_file | explicit)
    implied = from_accelerate_launch() | from_accelerate(given.take("accelerate_config"))
    if "deepspeed" in implied:
        given.setdefault("deepspeed", implied.pop("deepspeed"))
    deepspeed = from_deepspeed(given.mapping("deepspeed"))
    implied |= deepspeed | from_fsdp(given.pop("fsdp", None), given.mapping("fsdp_config"))
    if command == "grpo" and "rows_per_step" in implied:  # DeepSpeed's batch counts answers
        implied["generation_batch_size"] = implied.pop("rows_per_step")
    # As in Trainer, a scheduler or optimizer type in DeepSpeed's file overrides the flags.
    overrides = {name: deepspeed[name] for name in deepspeed.keys() & {"lr_scheduler_type", "optim"}}
    return TrlArguments(implied | given | overrides)


def _split(arguments: list[str]) -> dict[str, Any]:
    words: dict[str, list[str]] = {}
    values = None
    for argument in arguments:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            if name != "dataset" or name not in words:  # only --dataset may be repeated
                words[name] = []
            values = words[name]
            if equals:
                values.append(value)
        elif values is None:
            raise UserError(f"{argument} is not a flag.", "Pass only the flags that followed the script's name.")
        else:
            values.append(argument)
    return {name: values[0] if len(values) == 1 else values or True for name, values in words.items()}


def _renamed(flags: dict[str, Any]) -> TrlArguments:
    given = TrlArguments()
    for spelling, value in flags.items():
        name = spelling.replace("-", "_")
        if name.startswith("no_") and name not in ("no_cuda", "no_sync") and value is True:
            name = name.removeprefix("no_")
            value = False
        given[OLD_NAMES.get(name, name)] = value
    return given
