"""Carries files between rank 0 and the ranks on machines that do not share its file system."""

import secrets
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .errors import writing
from .world import World

CHUNK = 2**26


def who_is_apart(folder: Path, world: World) -> list[int]:
    """The ranks that do not see what rank 0 writes into this folder of theirs."""
    if world.size == world.local_size:
        return []

    def leave_a_sign() -> str:
        with writing(f"{folder} cannot be written"):
            (sign := folder / f".{secrets.token_hex(8)}.sign.partial").touch()
        return sign.name

    sign = folder / world.from_main(leave_a_sign)
    seen = world.gather(sign.exists())
    if world.is_main:
        sign.unlink()
    return [rank for rank, sees in enumerate(seen) if not sees]


def scratch_in(folder: Path, purpose: str) -> Path:
    """This machine's own, even if a network file system was only slow to show the sign."""
    return folder / f".{socket.gethostname()}.{purpose}.partial"


def carry(files: Iterable[Path], source: int, target: int, folder: Path, world: World) -> OSError | None:
    """From one rank into another's folder. Others pass through. An error is returned, once all has been sent."""
    failure = None
    if world.rank == source:
        try:
            for path in files:
                with path.open("rb") as file:
                    while True:
                        dist.send_object_list([path.name, chunk := file.read(CHUNK)], target, world.host_group)
                        if len(chunk) < CHUNK:
                            break
        except OSError as error:
            failure = error
        dist.send_object_list([None, None], target, world.host_group)
    while world.rank == target:
        dist.recv_object_list(message := list[Any]([None, None]), source, world.host_group)
        if message[0] is None:
            break
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / message[0]).open("ab") as output:
                output.write(message[1])
        except OSError as error:
            failure = error
    return failure
