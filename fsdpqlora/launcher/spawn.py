"""Starts a run's ranks and watches them, or joins the ranks that another launcher started."""

import json
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import psutil

from fsdpqlora.config.flags import Config, MachineFlags, check_scoring_flags, explicit_flags, with_flags
from fsdpqlora.config.metric_names import CODE_FLAGS, metric_specs
from fsdpqlora.config.sections import DataConfig, ModelConfig, section
from fsdpqlora.config.types import listed
from fsdpqlora.distributed.cluster_env import adopt_launcher
from fsdpqlora.errors import RankError, Stopped, UserError
from fsdpqlora.extensions.callback import Callback
from fsdpqlora.extensions.importing import check_files
from fsdpqlora.extensions.objective import Objective
from fsdpqlora.extensions.user_code import NO_CODE, Metrics, UserCode, pack, split_metrics
from fsdpqlora.launcher.output import UNBUFFERED, output_pipes
from fsdpqlora.launcher.processes import describe_exit, start_ranks
from fsdpqlora.runs.first_stage import with_first_stage
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.runs.resume import ResumeState
from fsdpqlora.system.files import read_json_or_empty
from fsdpqlora.system.process import importing_libraries
from fsdpqlora.system.signals import STOP_SIGNALS, handling_stop_signals

REPORT_BYTES = 2**15


class Run(dict[str, Any]):
    """Holds the contents of a `run.json`. It also serves as the path of the run's folder."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)


def train(
    config: Config,
    *,
    callbacks: Iterable[Callback] = (),
    objective: Objective | None = None,
    metrics: Metrics = (),
    rewards: Metrics = (),
) -> Run:
    """Runs the training that `config` describes, and returns the contents of its `run.json`.

    `metrics` and `rewards` are values of `--metric` and `--reward`, or functions, and follow those in `config`. Each
    rank gets its own copy of the callbacks and the objective. After a finished run, the callbacks here have the
    attributes of rank 0's copies.

    Raises `UserError` for what the caller can fix, and `RankError` if a rank that this call started fails. On SIGTERM,
    SIGINT or SIGUSR1, it saves a checkpoint and raises `KeyboardInterrupt`; the same call then resumes.
    """
    from fsdpqlora.data.readers.in_memory import hold_rows, with_rows_in_files

    specs, functions = split_metrics(metrics)
    reward_specs, functions = split_metrics(rewards, functions)
    code = UserCode([callbacks] if isinstance(callbacks, Callback) else list(callbacks), objective, functions)
    config = with_rows_in_files(config)
    for flag, added in (("metric", specs), ("reward", reward_specs)):
        if added:
            config = with_flags(config, **{flag: [*listed(getattr(config, flag)), *added]})
    if objective and not config.output_dir:  # another loss makes another run
        config = with_flags(config, output_dir=f"{folder_of(with_first_stage(config))}-{type(objective).__name__}")
    config = with_first_stage(config)
    _held = hold_rows(config)
    run = Run(_launch(config, code))
    run.folder = folder_of(config).absolute()
    return run


def _launch(config: Config, code: UserCode) -> dict[str, Any]:
    machine = section(MachineFlags, config)
    if not _has_process_group():
        adopt_launcher(machine)
    if _has_process_group() or {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        from fsdpqlora.launcher.worker import run_rank

        return run_rank(config, code)
    from fsdpqlora.data.readers.resolve import find_sources
    from fsdpqlora.weights.locate import ModelFiles

    # Check the folder, data and model now. The ranks check them too, but only after seconds of imports.
    with ExitStack() as lock:
        folder = RunFolder(folder_of(config))
        folder.check_usable(ModelConfig.of(config), lock)
        resume = ResumeState.find(folder, config)
    flags = resume.with_saved_flags(config) if resume else config
    if resume:
        resume.check_code_is_named(config)
    check_scoring_flags(flags)
    for flag in CODE_FLAGS:
        check_files(metric_specs(getattr(flags, flag)), flag)
    find_sources(section(DataConfig, flags))
    model = ModelConfig.of(flags)
    ModelFiles.locate(resume.with_saved_commit(model) if resume else model)
    if config.device == "cpu":  # this process then need not import torch
        return _run_ranks(config, code, max(1, config.world_size))
    with importing_libraries():
        from fsdpqlora.distributed.devices import count_ranks

    return _run_ranks(config, code, count_ranks(machine))


def _has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_initialized()


def _run_ranks(config: Config, code: UserCode, count: int) -> dict[str, Any]:
    signals: list[int] = []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fsdpqlora-")))
        (scratch / "config.json").write_text(json.dumps(explicit_flags(config)))
        if code != NO_CODE:  # only this user can open the folder, and it is removed when the run ends
            (scratch / "code.pickle").write_bytes(pack(code))
        reports = [scratch / f"rank-{rank}.json" for rank in range(count)]
        for report in reports:
            report.write_text(" " * REPORT_BYTES)  # reserve space, because the disk may be full when a rank fails
        stack.enter_context(handling_stop_signals(partial(_on_signal, signals)))
        machine = section(MachineFlags, config)
        pipes = output_pipes(stack) | {"stdin": PIPE}
        ranks = start_ranks("fsdpqlora.launcher.worker", [str(scratch)], count, machine, stack, UNBUFFERED, **pipes)
        status = "failed"
        try:
            record = _wait(ranks, reports, signals)
            if code.callbacks:
                code.update_callbacks(pickle.loads((scratch / "callbacks.pickle").read_bytes()))
            return record
        except KeyboardInterrupt:
            status = "stopped"
            raise
        finally:
            for process in ranks:
                process.kill()
                process.wait()
            RunFolder(folder_of(config)).end_if_running(status, {process.pid for process in ranks})


def _on_signal(signals: list[int], number: int) -> None:
    if number == signal.SIGINT and number in signals:
        raise KeyboardInterrupt
    if not signals:
        hint = " Ctrl-C again stops at once." if number == signal.SIGINT else ""
        with suppress(OSError):  # the signal may have interrupted a write to `sys.stderr`, so bypass it
            os.write(2, f"\nSaving and stopping.{hint}\n".encode())
    signals.append(number)


def _wait(ranks: list[Popen[bytes]], reports: list[Path], signals: list[int]) -> dict[str, Any]:
    has_forwarded_signal = False
    while True:
        if signals and not has_forwarded_signal:
            has_forwarded_signal = True
            for process in ranks:
                process.send_signal(signal.SIGUSR1)
        codes = [process.poll() for process in ranks]
        if any(codes):
            raise _first_failure(ranks, reports)
        if None not in codes:
            return read_json_or_empty(reports[0])["result"]
        time.sleep(0.05)


def _first_failure(ranks: list[Popen[bytes]], reports: list[Path]) -> BaseException:
    """Returns the earliest failure. Later failures only follow from losing the connection to the failed rank."""
    time.sleep(0.5)  # a killed rank's sockets close before its exit status can be read
    if stall := _stall_error(ranks, reports):
        return stall
    for rank, (process, report) in enumerate(zip(ranks, reports, strict=True)):
        if (code := process.poll()) and not read_json_or_empty(report):
            if -code in STOP_SIGNALS:  # a rank catches these signals only while it has unsaved progress
                return Stopped("Stopped. No step is lost, and the same command resumes.")
            return RankError(f"{describe_exit(rank, code)} The same command resumes from the last checkpoint.")
    outcomes: list[dict[str, Any]] = [
        read_json_or_empty(report) | {"rank": rank} for rank, report in enumerate(reports)
    ]
    first = min((outcome for outcome in outcomes if "error" in outcome), key=lambda outcome: outcome["time"])
    if first["kind"] == "UserError":
        return UserError(**first["error"])
    if first["kind"] == "Stopped":
        return Stopped(first["error"])
    return RankError(f"rank {first['rank']} failed:\n{first['error']}")


def _stall_error(ranks: list[Popen[bytes]], reports: list[Path]) -> RankError | None:
    files = [report.with_suffix(".stacks") for report in reports]
    stacks = [file.read_text(errors="replace").strip() if file.exists() else "" for file in files]
    if not any(stacks):
        return None
    lines = ["the run has stalled for --stall_seconds. The same command resumes from the last checkpoint."]
    for rank, (process, stack) in enumerate(zip(ranks, stacks, strict=True)):
        with suppress(psutil.Error):
            state = psutil.Process(process.pid).status() if process.poll() is None else "ended"
            lines.append(
                f"rank {rank}: {stack}" if stack else f"rank {rank} gave no stack trace. Its process is {state}."
            )
    return RankError("\n".join(lines))
