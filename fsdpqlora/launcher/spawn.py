"""Starts a run's ranks and watches them, or joins the ranks that another launcher started."""

import json
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import psutil

from fsdpqlora.config.flags import Config, MachineFlags, explicit_flags
from fsdpqlora.config.sections import DataConfig, ModelConfig, section
from fsdpqlora.distributed.cluster_env import adopt_launcher
from fsdpqlora.errors import RankError, Stopped, UserError
from fsdpqlora.launcher.processes import start_ranks
from fsdpqlora.runs.first_stage import with_first_stage
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.runs.resume import ResumeState
from fsdpqlora.system.process import importing_libraries
from fsdpqlora.system.signals import STOP_SIGNALS, handling_stop_signals

REPORT_BYTES = 2**15


def train(config: Config) -> dict[str, Any]:
    """Runs the training that `config` describes, and returns the contents of its `run.json`.

    Raises `UserError` for what the caller can fix, and `RankError` if a rank that this call started fails. On SIGTERM,
    SIGINT or SIGUSR1 it saves a checkpoint and raises `KeyboardInterrupt`; the same call then resumes.
    """
    from fsdpqlora.data.readers.in_memory import with_rows_in_files

    config = with_first_stage(with_rows_in_files(config))
    machine = section(MachineFlags, config)
    if not _is_in_a_group():
        adopt_launcher(machine)
    if _is_in_a_group() or {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        from fsdpqlora.launcher.worker import run_rank

        return run_rank(config)
    from fsdpqlora.data.readers.resolve import find_sources
    from fsdpqlora.weights.locate import ModelFiles

    # The ranks check these too, but only after they have spent seconds on imports.
    with ExitStack() as lock:
        folder = RunFolder(folder_of(config))
        folder.check_usable(ModelConfig.of(config), lock)
        resume = ResumeState.find(folder, config)
    flags = resume.with_its_settings(config) if resume else config
    find_sources(section(DataConfig, flags))
    model = ModelConfig.of(flags)
    ModelFiles.locate(resume.at_its_commit(model) if resume else model)
    if config.device == "cpu":  # which spares this process the import of torch
        return _run_ranks(config, max(1, config.world_size))
    with importing_libraries():
        from fsdpqlora.distributed.devices import count_ranks

    return _run_ranks(config, count_ranks(machine))


def _is_in_a_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_initialized()


def _run_ranks(config: Config, count: int) -> dict[str, Any]:
    signals: list[int] = []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fsdpqlora-")))
        (scratch / "config.json").write_text(json.dumps(explicit_flags(config)))
        reports = [scratch / f"rank-{rank}.json" for rank in range(count)]
        for report in reports:
            report.write_text(" " * REPORT_BYTES)  # now, as the disk may be full when a rank fails
        stack.enter_context(handling_stop_signals(partial(_on_signal, signals)))
        machine = section(MachineFlags, config)
        ranks = start_ranks("fsdpqlora.launcher.worker", [str(scratch)], count, machine, stack, {}, stdin=PIPE)
        status = "failed"
        try:
            return _wait(ranks, reports, signals)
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
        with suppress(OSError):  # not through `sys.stderr`, which the signal may have interrupted
            os.write(2, f"\nSaving and stopping.{hint}\n".encode())
    signals.append(number)


def _wait(ranks: list[Popen[bytes]], reports: list[Path], signals: list[int]) -> dict[str, Any]:
    is_passed_on = False
    while True:
        if signals and not is_passed_on:
            is_passed_on = True
            for process in ranks:
                process.send_signal(signal.SIGUSR1)
        codes = [process.poll() for process in ranks]
        if any(codes):
            raise _first_failure(ranks, reports)
        if None not in codes:
            return _read(reports[0])["result"]
        time.sleep(0.05)


def _read(report: Path) -> dict[str, Any]:
    try:
        return json.loads(report.read_text())
    except (OSError, ValueError):
        return {}


def _first_failure(ranks: list[Popen[bytes]], reports: list[Path]) -> BaseException:
    """Returns the earliest failure, which is the cause: when one rank dies, the others lose their connection and fail
    too.
    """
    time.sleep(0.5)  # a killed rank's sockets close before its exit status can be read
    if stall := _stall(ranks, reports):
        return stall
    for rank, (process, report) in enumerate(zip(ranks, reports, strict=True)):
        if (code := process.poll()) and not _read(report):
            if -code in STOP_SIGNALS:  # a rank handles these only while it has something to lose
                return Stopped("Stopped. No step is lost, and the same command resumes.")
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            hint = " That is usually the system running out of RAM." if code == -signal.SIGKILL else ""
            return RankError(f"rank {rank} {how}.{hint} The same command resumes from the last checkpoint.")
    outcomes: list[dict[str, Any]] = [_read(report) | {"rank": rank} for rank, report in enumerate(reports)]
    first = min((outcome for outcome in outcomes if "error" in outcome), key=lambda outcome: outcome["time"])
    if first["kind"] == "UserError":
        return UserError(**first["error"])
    if first["kind"] == "Stopped":
        return Stopped(first["error"])
    return RankError(f"rank {first['rank']} failed:\n{first['error']}")


def _stall(ranks: list[Popen[bytes]], reports: list[Path]) -> RankError | None:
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
