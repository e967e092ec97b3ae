"""Transfers files between rank 0 and the ranks on machines that do not share its file system."""

import secrets
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fsdpqlora.distributed.world import World
from fsdpqlora.errors import explaining_write_errors

CHUNK = 2**26


def ranks_without_shared_disk(folder: Path, world: World) -> list[int]:
    """Returns the ranks that cannot see the files that rank 0 writes into `folder`."""
    if world.size == world.local_size:
        return []

    def leave_a_marker() -> str:
        marker = folder / f".{secrets.token_hex(8)}.marker.partial"
        with explaining_write_errors(f"{folder} cannot be written"):
            marker.touch()
        return marker.name

    marker = folder / world.run_on_main(leave_a_marker)
    seen = world.all_gather_object(marker.exists())
    if world.is_main:
        marker.unlink()
    return [rank for rank, sees in enumerate(seen) if not sees]


def scratch_in(folder: Path, purpose: str) -> Path:
    """Returns a scratch folder named after this host, in case a shared file system was just slow to show the marker."""
    return folder / f".{socket.gethostname()}.{purpose}.partial"


def send_files(files: list[Path], routes: list[tuple[int, int]], folder: Path, world: World) -> None:
    """For each (source, target) pair of ranks, copies the source's files into `folder` on the target.

    An error is raised only after the last transfer, so that no rank is left waiting for another.
    """
    errors = []
    for source, target in routes:
        if world.rank == source:
            errors.append(_send(files, target, world))
        elif world.rank == target:
            errors.append(_receive(source, folder, world))
    if error := next(filter(None, errors), None):
        raise error


def _send(files: Iterable[Path], target: int, world: World) -> OSError | None:
    failure = None
    try:
        for path in files:
            with path.open("rb") as file:
                while True:
                    chunk = file.read(CHUNK)
                    dist.send_object_list([path.name, chunk], target, world.cpu_group)
                    if len(chunk) < CHUNK:
                        break
    except OSError as error:
        failure = error
    dist.send_object_list([None, None], target, world.cpu_group)
    return failure


def _receive(source: int, folder: Path, world: World) -> OSError | None:
    failure = None
    while True:
        message: list[Any] = [None, None]
        dist.recv_object_list(message, source, world.cpu_group)
        name, chunk = message
        if name is None:
            return failure
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("ab") as output:
                output.write(chunk)
        except OSError as error:
            failure = error
