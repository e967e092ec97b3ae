"""The commands, and the exit status of each way they end."""

import io
import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import nullcontext
from importlib import import_module
from typing import Literal, NamedTuple, NoReturn

from .config import Config, Device
from .errors import RankError, Stopped, UserError, suggestion
from .flags import FLAGS, Option, parse_options
from .imports import importing_libraries
from .launch import train
from .launchers import told
from .rank import own_the_process
from .signals import handling_stop_signals, unless_closed
from .values import Count, Natural, NonNegative, Positive


class Command(NamedTuple):
    purpose: str
    options: dict[str, Option]  # the keywords of its module's `main`, after the `Config` if it takes flags
    flags: Collection[str] = FLAGS


JSON = {"json": Option(bool, False, "Print one JSON object, and nothing else, on standard output")}
OF_A_RUN = {
    "run_dir": Option(str, ..., "A run's folder, its best/, one of its checkpoints or its hub id", is_positional=True),
    "model_name": Option(str | None, None, "Where the base model is now, if it has moved"),
    "device": Option(Device, "auto", "auto is the GPUs, or the CPU if there are none"),
    "trust_remote_code": Option(bool, False, "Run Python code that comes with the model"),
}
MERGE = {
    "output_dir": Option(str, ..., "The folder for the model"),
    "base": Option(
        Literal["dequantized", "original"],
        "dequantized",
        "The frozen weights as training saw them, or as the files have them",
    ),
    "dtype": Option(
        Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] | None, None, "Unset: the run's compute dtype"
    ),
    "overwrite": Option(bool, False, "Replace a model that was merged into that folder before"),
}
GENERATE = {
    "prompt": Option(str, ..., "What to ask. It is put into the run's own prompt format"),
    "system": Option(
        str | None, None, "A system prompt for a run on chats, or the input or context of an Alpaca or sql prompt"
    ),
    "max_new_tokens": Option(Count, 256, "Where to cut an answer off"),
    "temperature": Option(NonNegative, 0, "0 always takes the likeliest token"),
    "before": Option(bool, False, "Answer as the model did before the run"),
}
COMMANDS = {
    "train": Command("Fine-tune a model, or go on with the run that the same flags started", {}),
    "plan": Command(
        "Say whether a run fits, and with which settings. Takes the flags of train, and needs only config.json", JSON
    ),
    "data": Command(
        "Show the rows as the model will see them, with their targets marked. Takes the flags of train",
        JSON | {"show": Option(Natural | Literal[-1], 3, "How many rows to show. -1: all")},
    ),
    "doctor": Command(
        "Check this machine's GPUs, memory, disk, compiler and network",
        JSON | {"collective_seconds": Option(Positive, 30, "How long the GPUs get to answer each other")},
        ("model_name", "revision", "random_weights", "world_size", "device", "output_dir"),
    ),
    "sft": Command("Train by the flags of TRL's SFT script or of transformers' Trainer", {}),
    "merge": Command("Write a run's result as a plain transformers model", OF_A_RUN | MERGE, ()),
    "generate": Command("Ask a run's result a question", OF_A_RUN | GENERATE | JSON, ()),
}


def main(arguments: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    own_the_process()
    try:
        _run(name, rest)
    except UserError as error:
        if told("LOCAL_RANK") not in ("", "0"):
            # torchrun ends this rank as soon as the first has said the same thing and exited.
            time.sleep(10)
        return _end(f"error: {error}", 2)
    except RankError as error:
        return _end(f"error: {error}", 1)
    except Stopped as stop:
        return _end(str(stop) * (told("RANK") in ("", "0")), os.EX_TEMPFAIL)
    except KeyboardInterrupt:
        return _end("Stopped at once.", 128 + signal.SIGINT)
    except BrokenPipeError:  # as in `fsdpqlora data | head`
        with unless_closed(sys.stdout):
            raise
        return 128 + signal.SIGPIPE
    return 0


def _run(name: str, arguments: list[str]) -> None:
    if name in ("-h", "--help"):
        print("usage: fsdpqlora COMMAND [--flag value ...], or: fsdpqlora COMMAND --help\n")
        print(*(f"  {name:<10}{command.purpose}" for name, command in COMMANDS.items()), sep="\n")
        return
    if not (command := COMMANDS.get(name)):
        raise UserError(f"{name} is not a command.{suggestion(name, COMMANDS) or ' See --help.'}")
    if name == "sft":
        from .commands.sft import config_of

        if translated := config_of(arguments):
            _train(translated)
        return
    config, options = parse_options(arguments, name, command.purpose, command.options, command.flags)
    if name == "train":
        _train(config)
    else:  # imported only now, so that a mistake or --help waits for nothing
        options = {"as_json" if option == "json" else option: value for option, value in options.items()}
        with importing_libraries():
            module = import_module(f".commands.{name}", __package__)
        module.main(*[config] * bool(command.flags), **options)


def _train(config: Config) -> None:
    # A rank that waits in a collective would never run the handler.
    with nullcontext() if told("RANK") else handling_stop_signals(_stop):
        train(config)


def _stop(number: int) -> NoReturn:
    raise Stopped("Stopped before the first step.")


def _end(message: str, status: int) -> int:
    with unless_closed(sys.stderr):
        print(message, file=sys.stderr, end="\n" * bool(message))
    return status
