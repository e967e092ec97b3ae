"""Starts a run's ranks and watches them, or joins the ranks that another launcher started."""

import json
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import psutil

from .config import Config
from .errors import RankError, Stopped, UserError
from .imports import importing_libraries
from .launchers import adopt_launcher
from .limits import usable_cores
from .resume import Earlier
from .run_folder import RunFolder
from .signals import STACKS, STOP_SIGNALS, handling_stop_signals

REPORT_BYTES = 2**15


def train(config: Config) -> dict[str, Any]:
    """Run the training that `config` describes, and return the contents of its `run.json`.

    Raises `UserError` for what the caller can mend, and `RankError` if a rank that this call started fails. On
    SIGTERM, SIGINT or SIGUSR1 it saves a checkpoint and raises `KeyboardInterrupt`; the same call then goes on.
    """
    if not _is_in_a_group():
        adopt_launcher(config)
    if _is_in_a_group() or {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        from .rank import run_rank

        return run_rank(config)
    from .data.sources import find_sources
    from .model.files import ModelFiles

    # The ranks check these too, but only after they have spent seconds on imports.
    find_sources(config)
    with ExitStack() as lock:
        (folder := RunFolder(config)).check_usable(config, lock)
        earlier = Earlier.find(folder, config)
    ModelFiles.locate(earlier.at_its_commit(config) if earlier else config)
    if config.device == "cpu":  # which spares this process the import of torch
        return _run_ranks(config, max(1, config.world_size))
    with importing_libraries():
        from .devices import count_ranks

    return _run_ranks(config, count_ranks(config))


def _is_in_a_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_initialized()


def rank_environment(config: Config, count: int, stack: ExitStack) -> dict[str, str]:
    """All but each rank's own number. The port stays reserved until the stack closes."""
    environment = os.environ | {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": config.master_addr or "localhost",
        "MASTER_PORT": str(_claim_port(config.master_addr or "localhost", config.master_port, stack)),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
    }
    if count > 1 or usable_cores() < (os.cpu_count() or 1):  # by itself, torch counts the host's cores
        environment.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
    return environment


def _run_ranks(config: Config, count: int) -> dict[str, Any]:
    """Each rank is a fresh interpreter: CUDA does not survive a fork, and `spawn` would rerun the caller's script."""
    with ExitStack() as stack:
        environment = rank_environment(config, count, stack)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fsdpqlora-")))
        (scratch / "config.json").write_text(json.dumps(asdict(config)))
        reports = [scratch / f"rank-{rank}.json" for rank in range(count)]
        ranks: list[Popen[bytes]] = []
        status = "failed"
        stack.enter_context(handling_stop_signals(partial(_note, signals := list[int]())))
        try:
            for rank, report in enumerate(reports):
                report.write_text(" " * REPORT_BYTES)
                command = [sys.executable, "-P", "-m", "fsdpqlora.rank", str(scratch / "config.json"), str(report)]
                place = {"RANK": str(rank), "LOCAL_RANK": str(rank), STACKS: str(report.with_suffix(".stacks"))}
                ranks.append(stack.enter_context(Popen(command, env=environment | place, stdin=PIPE)))
            return _wait(ranks, reports, signals)
        except KeyboardInterrupt:
            status = "stopped"
            raise
        finally:
            for process in ranks:
                process.kill()
                process.wait()
            RunFolder(config).end_if_running(status, {process.pid for process in ranks})


def _note(signals: list[int], number: int) -> None:
    if number == signal.SIGINT and number in signals:
        raise KeyboardInterrupt
    if not signals:
        with suppress(OSError):  # not through `sys.stderr`, which the signal may have interrupted
            os.write(2, b"\nSaving and stopping." + b" Ctrl-C again stops at once." * (number == signal.SIGINT) + b"\n")
    signals.append(number)


def _claim_port(address: str, port: int | None, stack: ExitStack) -> int:
    """Bound but not listening: rank 0 can then listen on it, and the system gives it to nobody else meanwhile."""
    try:
        family, *_, place = socket.getaddrinfo(address, port or 0, type=socket.SOCK_STREAM)[-1]
        claim = stack.enter_context(socket.socket(family))
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claim.bind(place)
        return claim.getsockname()[1]
    except OSError as error:
        raise UserError(
            f"The ranks cannot meet at {address}:{port or 'any port'}: {error.strerror}. "
            "Leave out --master_addr and --master_port to use a free port on this machine."
        ) from None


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
    """When one rank dies the others lose their connection and fail too, so the earliest failure is the cause."""
    time.sleep(0.5)  # a killed rank's sockets close before its exit status can be read
    if stall := _stall(ranks, reports):
        return stall
    for rank, (process, report) in enumerate(zip(ranks, reports, strict=True)):
        if (code := process.poll()) and not _read(report):
            if -code in STOP_SIGNALS:  # a rank handles these only while it has something to lose
                return Stopped("Stopped. No step is lost, and the same command goes on.")
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            hint = " That is usually the system running out of RAM." if code == -signal.SIGKILL else ""
            return RankError(f"rank {rank} {how}.{hint} The same command goes on from the last checkpoint.")
    outcomes: list[dict[str, Any]] = [_read(report) | {"rank": rank} for rank, report in enumerate(reports)]
    first = min((outcome for outcome in outcomes if "error" in outcome), key=lambda outcome: outcome["time"])
    if kind := {"UserError": UserError, "Stopped": Stopped}.get(first["kind"]):
        return kind(first["error"])
    return RankError(f"rank {first['rank']} failed:\n{first['error']}")


def _stall(ranks: list[Popen[bytes]], reports: list[Path]) -> RankError | None:
    files = [report.with_suffix(".stacks") for report in reports]
    stacks = [file.read_text(errors="replace").strip() if file.exists() else "" for file in files]
    if not any(stacks):
        return None
    lines = ["the run has stalled for --stall_seconds. The same command goes on from the last checkpoint."]
    for rank, (process, stack) in enumerate(zip(ranks, stacks, strict=True)):
        with suppress(psutil.Error):
            state = psutil.Process(process.pid).status() if process.poll() is None else "ended"
            lines.append(
                f"rank {rank}: {stack}" if stack else f"rank {rank} gave no stack trace. Its process is {state}."
            )
    return RankError("\n".join(lines))
