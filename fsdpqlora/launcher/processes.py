"""Starts one process for each rank of this machine, with the variables that torchrun would set."""

import os
import signal
import socket
import sys
from contextlib import ExitStack
from subprocess import Popen
from typing import Any

from fsdpqlora.config.flags import MachineFlags
from fsdpqlora.errors import UserError
from fsdpqlora.system.resources import usable_cores


def start_ranks(
    module: str,
    arguments: list[str],
    count: int,
    config: MachineFlags,
    stack: ExitStack,
    variables: dict[str, str],
    first: int = 0,
    **pipes: Any,
) -> list[Popen[bytes]]:
    """Runs `python -m module` for each rank from `first` on. Closing `stack` kills them and frees the port.

    Each rank is a fresh interpreter, because CUDA does not survive a fork and `spawn` would rerun the caller's script.
    """
    environment = _shared_environment(config, count, stack) | variables
    command = [sys.executable, "-P", "-m", module, *arguments]
    processes = []
    for rank in range(first, count):
        process = Popen(command, env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, **pipes)
        stack.enter_context(process)
        stack.callback(process.kill)
        processes.append(process)
    return processes


def exit_with_parent() -> None:
    """Exits when standard input closes. It is a pipe from the launcher, so it closes even if the launcher is killed."""
    os.read(0, 1)
    os._exit(1)


def python_path() -> dict[str, str]:
    """Returns the variable with which a child process imports what this one would."""
    return {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}


def describe_exit(rank: int, code: int) -> str:
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    hint = " That is usually the system running out of RAM." if code == -signal.SIGKILL else ""
    return f"rank {rank} {how}.{hint}"


def _shared_environment(config: MachineFlags, count: int, stack: ExitStack) -> dict[str, str]:
    address = config.master_addr or "localhost"
    environment = os.environ | {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(_reserve_port(address, config.master_port, stack)),
        **python_path(),
    }
    if count > 1 or usable_cores() < (os.cpu_count() or 1):  # torch would use all of the host's cores
        environment.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
    return environment


def _reserve_port(address: str, port: int | None, stack: ExitStack) -> int:
    """Binds the port without listening, so that no other program gets it before rank 0 listens on it."""
    try:
        family, *_, socket_address = socket.getaddrinfo(address, port or 0, type=socket.SOCK_STREAM)[-1]
        reservation = stack.enter_context(socket.socket(family))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(socket_address)
        return reservation.getsockname()[1]
    except OSError as error:
        raise UserError(
            f"The rendezvous at {address}:{port or 'any port'} cannot be opened: {error.strerror}.",
            "Leave out --master_addr and --master_port to use a free port on this machine.",
        ) from None
