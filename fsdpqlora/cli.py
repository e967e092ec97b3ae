"""The commands, and the exit status of each way they end."""

import os
import signal
import sys
import time
from typing import Literal

from .errors import RankError, UserError, suggestion
from .flags import Option, parse_config, parse_options
from .launch import train
from .values import Natural, Positive

COMMANDS = {
    "train": "Fine-tune a model",
    "plan": "Say whether a run fits, and with which settings. Takes the flags of train, and needs only config.json",
    "data": "Show the rows as the model will see them, with their targets marked. Takes the flags of train",
    "doctor": "Check this machine's GPUs, memory, disk, compiler and network",
}
PLAN_OPTIONS = {"json": Option(bool, False, "Print one JSON object, and nothing else, on standard output")}
DATA_OPTIONS = PLAN_OPTIONS | {"show": Option(Natural | Literal[-1], 3, "How many rows to show. -1: all")}
DOCTOR_OPTIONS = PLAN_OPTIONS | {
    "collective_seconds": Option(Positive, 30, "How long the GPUs get to answer each other")
}
DOCTOR_FLAGS = ("model_name", "revision", "random_weights", "world_size", "device", "output_dir")


def main(arguments: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print("usage: fsdpqlora COMMAND [--flag value ...], or: fsdpqlora COMMAND --help\n")
            print(*(f"  {name:<8} {purpose}" for name, purpose in COMMANDS.items()), sep="\n")
        elif command == "train":
            if "RANK" not in os.environ:  # a rank that waits in a collective would never run the handler
                signal.signal(signal.SIGTERM, _stop)
            train(parse_config(rest))
        elif command == "plan":
            config, options = parse_options(rest, command, COMMANDS[command], PLAN_OPTIONS)
            from .commands import plan  # only now, so that a mistake or --help waits for no import

            plan.main(config, options["json"])
        elif command == "data":
            config, options = parse_options(rest, command, COMMANDS[command], DATA_OPTIONS)
            from .commands import data

            data.main(config, options["json"], options["show"])
        elif command == "doctor":
            config, options = parse_options(rest, command, COMMANDS[command], DOCTOR_OPTIONS, DOCTOR_FLAGS)
            from .commands import doctor

            doctor.main(config, options["json"], options["collective_seconds"])
        else:
            raise UserError(f"{command} is not a command.{suggestion(command, COMMANDS) or ' See --help.'}")
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # torchrun ends this rank as soon as the first has said the same thing and exited.
            time.sleep(10)
        print(f"error: {error}", file=sys.stderr)
        return 2
    except RankError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print("Stopped.", file=sys.stderr)
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)
    return 0


def _stop(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)
