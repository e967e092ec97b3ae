"""Lists the commands, runs one, and gives the exit status for the way it ended."""

import io
import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

from fsdpqlora.commands.parser import FLAGS, TYPES, Option, parse_options
from fsdpqlora.config.flags import Config, Device
from fsdpqlora.config.types import Count, Fraction, JsonObject, Natural, NonNegative, Positive, Several, Share
from fsdpqlora.distributed.cluster_env import launcher_env
from fsdpqlora.errors import RankError, Stopped, UserError, suggestion
from fsdpqlora.launcher.spawn import train
from fsdpqlora.runs.first_stage import with_first_stage
from fsdpqlora.system.atomic import write_json
from fsdpqlora.system.logging import visible
from fsdpqlora.system.process import importing_libraries, set_process_defaults
from fsdpqlora.system.signals import handling_stop_signals, unless_closed
from fsdpqlora.system.version import VERSION

ERROR_FILE = "FSDPQLORA_ERROR_FILE"  # where a script wants a `UserError` as JSON


class Command(NamedTuple):
    purpose: str
    options: dict[str, Option]  # the keywords of its module's `main`, which also gets `config` if it takes flags
    flags: Collection[str] = FLAGS


JSON = {"json": Option(bool, False, "Print one JSON object, and nothing else, on standard output")}
OF_A_RUN = {
    "run_dir": Option(str, ..., "A run's folder, its best/, one of its checkpoints or its hub id", is_positional=True),
    "model_name": Option(str | None, None, "Where the base model is now, if it has moved"),
    "device": Option(Device, "auto", "auto is the GPUs, or the CPU if there are none"),
    "trust_remote_code": Option(bool, False, "Run Python code that comes with the model"),
}
PLAN = {
    "price": Option(Positive | None, None, "What the whole machine costs per hour, in any currency"),
    "pcie_lanes": Option(
        Literal[16, 8, 4] | None, None, "PCIe 4 lanes of the narrowest GPU slot. Unset: measured, or the GPU's usual"
    ),
}
MERGE = {
    "output_dir": Option(str | None, None, "The folder for the model. Unset: RUN-merged, RUN-gguf or RUN-nf4"),
    "gguf": Option(str | None, None, "Write one GGUF file of this type, such as q4_k_m, and a Modelfile for Ollama"),
    "quantize": Option(Literal["nf4"] | None, None, "Write a 4-bit model that transformers loads with bitsandbytes"),
    "base": Option(
        Literal["dequantized", "original"] | None,
        None,
        "The frozen weights as training saw them, or as the files have them. Unset: the first, but with --quantize",
    ),
    "dtype": Option(
        Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] | None, None, "Unset: the run's compute dtype"
    ),
    "overwrite": Option(bool, False, "Replace a model that was merged into that folder before"),
}
KWARGS = {
    "chat_template_kwargs": Option(JsonObject | None, None, "Variables for the chat template. Unset: as it was trained")
}
CHAT = KWARGS | {
    "system": Option(str | None, None, "A system prompt. Alpaca's and sql's formats have none, and take it as --input"),
    "max_new_tokens": Option(Count, 1024, "Where to cut an answer off"),
    "temperature": Option(NonNegative, 0, "0 always takes the likeliest token"),
    "top_p": Option(Share, 1, "Sample among the likeliest tokens that together have this probability"),
    "top_k": Option(Natural, 0, "Sample among so many of the likeliest tokens. 0: all"),
    "min_p": Option(Fraction, 0, "Sample among tokens that have this share of the likeliest one's probability"),
    "repetition_penalty": Option(Positive, 1, "Above 1 makes tokens that have been used less likely"),
    "seed": Option(Natural | None, None, "Fixes the samples"),
    "before": Option(bool, False, "Answer as the model did before the run"),
}
GENERATE = {
    "prompt": Option(str, ..., "What to ask. It is put into the run's own prompt format"),
    "input": Option(str | None, None, "What the run's rows had in their input column, or in sql's context"),
    **CHAT,
    "max_new_tokens": CHAT["max_new_tokens"]._replace(default=256),
}
READING = ["text_column", "prompt_column", "completion_column", "prompt_template", "completion_template"]
READING += ["chosen_column", "rejected_column", "candidate_columns", "winner_column", "winner_values", "label_column"]
READING += ["reasoning_column", "options_column", "filter", "ignore_columns", "check_columns", "column_names"]
READING += ["prompt_format", "encoding", "on_bad_rows"]
EVAL = {
    "run_dir": Option(Several, ..., "Runs' folders, their best/ or checkpoints, or hub ids", is_positional=True),
    "dataset": Option(
        Several | None, None, "The rows to ask, with answers or without. Unset: the run's evaluation set"
    ),
    "dataset_split": Option(str | None, None, "Unset: validation, test or train, whichever it has first"),
    "dataset_samples": Option(Count | None, None, "Ask only the first N rows"),
    **{flag: Option(TYPES[flag] | None, None, "As for train. Unset: as the run had it") for flag in READING},
    **KWARGS,
    "match": Option(str | None, None, "Compare only the last match of this regular expression, or its group"),
    "before": Option(bool, False, "Also ask the model as it was before the run"),
    "max_new_tokens": Option(
        Count | None, None, "Unset: twice the longest expected answer, at least 64, and with room for reasoning"
    ),
    "batch_size": Option(Count, 64, "The most prompts at once. It is halved if the GPU runs out of memory"),
    "output_dir": Option(str | None, None, "The folder for the answers and the report. Unset: RUN/eval-1 and so on"),
}
COMMANDS = {
    "train": Command("Fine-tune a model, or resume the run that the same flags started", {}),
    "plan": Command(
        "Say whether a run fits, how long it takes and what it costs. Takes the flags of train, and only config.json",
        JSON | PLAN,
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
    "dpo": Command("Train by the flags of TRL's DPO script", {}),
    "kto": Command("Train by the flags of TRL's KTO script", {}),
    "eval": Command("Score runs on held-out rows, and write their answers and a report", OF_A_RUN | EVAL | JSON, ()),
    "chat": Command("Talk with a run's result", OF_A_RUN | CHAT, ()),
    "generate": Command("Ask a run's result a question", OF_A_RUN | GENERATE | JSON, ()),
    "merge": Command("Write a run's result as a transformers model or a GGUF file", OF_A_RUN | MERGE, ()),
}


def main(arguments: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    set_process_defaults()
    try:
        _run(name, rest)
    except UserError as error:
        if launcher_env("LOCAL_RANK") not in ("", "0"):
            # torchrun ends this rank as soon as the first has said the same thing and exited.
            time.sleep(10)
        if path := os.environ.get(ERROR_FILE):
            with suppress(OSError):
                write_json(Path(path), error.as_dict())
        return _end(f"error: {error}", 2)
    except RankError as error:
        return _end(f"error: {error}", 1)
    except Stopped as stop:
        if launcher_env("RANK") not in ("", "0"):
            return os.EX_TEMPFAIL
        return _end(str(stop), os.EX_TEMPFAIL)
    except KeyboardInterrupt:
        return _end("Stopped at once.", 128 + signal.SIGINT)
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
    if name in ("sft", "dpo", "kto"):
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
    # Imported only now, so that a mistake or --help waits for nothing.
    with importing_libraries():
        module = import_module("fsdpqlora.commands.doctor.run" if name == "doctor" else f"fsdpqlora.commands.{name}")
    module.main(**options)


def _train(config: Config) -> None:
    # A rank that waits in a collective would never run the handler.
    with nullcontext() if launcher_env("RANK") else handling_stop_signals(_stop):
        train(config)


def _stop(number: int) -> NoReturn:
    raise Stopped("Stopped before the first step.")


def _end(message: str, status: int) -> int:
    with unless_closed(sys.stderr):
        print(visible(message), file=sys.stderr)
    return status
