"""Runs the requested command, and turns its outcome into an exit status."""

import io
import os
import signal
import sys
import time
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from fsdpqlora.commands.options import COMMANDS
from fsdpqlora.commands.parser import parse_options
from fsdpqlora.config.flags import Config
from fsdpqlora.distributed.cluster_env import launcher_env
from fsdpqlora.errors import RankError, Stopped, UserError, suggestion
from fsdpqlora.launcher.spawn import train
from fsdpqlora.runs.first_stage import with_first_stage
from fsdpqlora.system.atomic import write_json
from fsdpqlora.system.logging import visible
from fsdpqlora.system.process import importing_libraries, set_process_defaults
from fsdpqlora.system.signals import handling_stop_signals, unless_closed
from fsdpqlora.system.version import VERSION

ERROR_FILE = "FSDPQLORA_ERROR_FILE"  # this variable names a file to which a `UserError` is written as JSON


def main(arguments: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    set_process_defaults()
    try:
        _run(name, rest)
    except UserError as error:
        if launcher_env("LOCAL_RANK") not in ("", "0"):
            # Wait, so that the error appears once: torchrun kills this rank when rank 0 has printed it and exited.
            time.sleep(10)
        if path := os.environ.get(ERROR_FILE):
            with suppress(OSError):
                write_json(Path(path), error.as_dict())
        return _fail(f"error: {error}", 2)
    except RankError as error:
        return _fail(f"error: {error}", 1)
    except Stopped as stop:
        if launcher_env("RANK") not in ("", "0"):
            return os.EX_TEMPFAIL
        return _fail(str(stop), os.EX_TEMPFAIL)
    except KeyboardInterrupt:
        return _fail("Stopped at once.", 128 + signal.SIGINT)
    except BrokenPipeError:  # as in `fsdpqlora data | head`
        with unless_closed(sys.stdout):
            raise
        return 128 + signal.SIGPIPE
    return 0


def _run(name: str, arguments: list[str]) -> None:
    if name == "--version" or arguments == ["--version"]:
        print(f"fsdpqlora {VERSION}")
        return
    if name in ("-h", "--help"):
        print("usage: fsdpqlora COMMAND [--flag value ...], fsdpqlora COMMAND --help, or fsdpqlora --version\n")
        print(*(f"  {name:<10}{command.purpose}" for name, command in COMMANDS.items()), sep="\n")
        return
    if not (command := COMMANDS.get(name)):
        raise UserError(f"{name} is not a command.{suggestion(name, COMMANDS) or ' See --help.'}")
    if name in ("sft", "dpo", "kto", "grpo"):
        from fsdpqlora.commands.trl import config_of

        if translated := config_of(arguments, name):
            _train(translated)
        return
    config, options = parse_options(arguments, name, command.purpose, command.options, command.flags)
    if name == "train":
        _train(config)
        return
    options = {"as_json" if option == "json" else option: value for option, value in options.items()}
    if command.flags:
        options["config"] = with_first_stage(config)
    # The command is imported late, so that --help and flag errors do not wait for torch.
    with importing_libraries():
        module = import_module("fsdpqlora.commands.doctor.run" if name == "doctor" else f"fsdpqlora.commands.{name}")
    module.main(**options)


def _train(config: Config) -> None:
    # A rank installs no handler here, because Python cannot run a handler while the rank waits in a collective.
    with nullcontext() if launcher_env("RANK") else handling_stop_signals(_stop):
        train(config)


def _stop(number: int) -> NoReturn:
    raise Stopped("Stopped before the first step.")


def _fail(message: str, status: int) -> int:
    with unless_closed(sys.stderr):
        print(visible(message), file=sys.stderr)
    return status
