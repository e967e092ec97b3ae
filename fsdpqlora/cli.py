"""The commands, and the exit status of each way they end."""

import os
import signal
import sys
import time

from .errors import RankError, UserError, suggestion
from .flags import parse_config
from .launch import train

USAGE = """usage: fsdpqlora COMMAND [--flag value ...]

  train    Fine-tune a model. `fsdpqlora train --help` lists the flags
"""


def main(arguments: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print(USAGE, end="")
        elif command == "train":
            if "RANK" not in os.environ:  # a rank that waits in a collective would never run the handler
                signal.signal(signal.SIGTERM, _stop)
            train(parse_config(rest))
        else:
            raise UserError(f"{command} is not a command.{suggestion(command, ['train']) or ' See --help.'}")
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
