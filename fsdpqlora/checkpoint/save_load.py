"""Saves and finds a run's checkpoints. Each rank writes its own shards, and any number of ranks can read them."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from fsdpqlora.checkpoint.format import (
    OPTIMIZER_PREFIX,
    WEIGHTS_PREFIX,
    CheckpointReader,
    CheckpointWriter,
    DamagedCheckpoint,
    checksum,
    read_manifest,
    verify,
    write_manifest,
)
from fsdpqlora.checkpoint.optimizer_state import OptimizerState
from fsdpqlora.distributed.file_transfer import ranks_without_shared_disk, scratch_in, send_files
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import UserError, explaining_write_errors, first_line, short_list
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.subfolders import commit_folder, partial_folder, start_folder
from fsdpqlora.system.logging import log


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]  # the step, the position in the data and the loss scale

    def load(self, folder: RunFolder, optimizer: OptimizerState, world: World) -> None:
        with _on_every_machine(folder.checkpoint_path(self.state["step"]), folder, world) as path:
            with world.together():
                reader = CheckpointReader(path)
                shapes = {name: tuple(weight.shape) for name, weight in optimizer.weights.items()}
                if mismatched := {name for name, _ in shapes.items() ^ reader.shapes(WEIGHTS_PREFIX).items()}:
                    cause = f"{self.path} does not fit this model, in {short_list(mismatched)}."
                    raise UserError(cause, "Pass the model that the checkpoint was trained on.")
            optimizer.allocate(reader.shapes(OPTIMIZER_PREFIX))
            with _explaining(f"{self.path} cannot be read"):
                dcp.load(_state_dict(optimizer), storage_reader=reader, process_group=world.cpu_group)


def find_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """Returns the newest complete checkpoint. Newer damaged checkpoints are set aside, but never deleted."""
    damaged: dict[Path, DamagedCheckpoint] = {}
    for path in reversed(folder.checkpoints()):
        try:
            manifest = read_manifest(path)
            verify(path, manifest["files"].items())
        except DamagedCheckpoint as damage:
            damaged[path] = damage
            continue
        for bad, problem in damaged.items():
            log.warning(f"The checkpoint {bad} is damaged ({problem}). It is set aside, and {path.name} is used.")
        folder.set_aside(damaged)
        return Checkpoint(path, manifest["state"])
    if damaged:
        found = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
        raise UserError(f"Every checkpoint in {folder.path} is damaged ({found}).", "Pass --overwrite to start over.")
    return None


def save_checkpoint(
    folder: RunFolder, state: dict[str, Any], optimizer: OptimizerState, describe: Callable[[Path], None], world: World
) -> None:
    """Saves the state atomically, or raises `UserError` on all ranks. `describe` adds the files that `merge` needs."""
    path = folder.checkpoint_path(state["step"])
    partial = partial_folder(path)
    failure = f"The checkpoint of step {state['step']} cannot be written"
    try:
        with world.together(), explaining_write_errors(failure):
            if world.is_main:
                if os.path.lexists(path):
                    raise UserError(f"{failure}: {path} is someone else's.")
                describe(start_folder(path))
        own = _write_shards(_state_dict(optimizer), partial, folder, failure, world)
        checksums = {name: value for part in world.all_gather_object(own) for name, value in part.items()}
        with world.together(), explaining_write_errors(failure):
            if world.is_main:
                small = (file for file in partial.rglob("*") if file.is_file() and file.name not in checksums)
                checksums |= {str(file.relative_to(partial)): checksum(file) for file in small}
                write_manifest(partial, state, checksums)
                commit_folder(path)
    except UserError:
        world.run_on_main(lambda: shutil.rmtree(partial, ignore_errors=True))
        raise


def _write_shards(
    state_dict: dict[str, Tensor], partial: Path, folder: RunFolder, failure: str, world: World
) -> dict[str, str]:
    """Writes this rank's files into rank 0's partial folder, and returns their checksums."""
    remote_ranks = ranks_without_shared_disk(folder.path, world)
    destination = scratch_in(folder.path, f"rank-{world.rank}") if world.rank in remote_ranks else partial
    try:
        with _explaining(failure):
            dcp.save(state_dict, storage_writer=CheckpointWriter(destination), process_group=world.cpu_group)
        with world.together(), explaining_write_errors(failure):
            files = list(destination.glob(f"__{world.rank}_*"))
            send_files(files, [(rank, 0) for rank in remote_ranks], partial, world)
            return {file.name: checksum(file) for file in files}
    finally:
        if destination != partial:
            shutil.rmtree(destination, ignore_errors=True)


@contextmanager
def _on_every_machine(path: Path, folder: RunFolder, world: World) -> Iterator[Path]:
    """Yields a folder from which this rank can read rank 0's checkpoint."""
    remote_ranks = ranks_without_shared_disk(folder.path, world)
    local_ranks = world.all_gather_object(world.local_rank)
    leaders = [rank for rank in remote_ranks if not local_ranks[rank]]
    copy = scratch_in(folder.path, "checkpoint")
    if world.rank in leaders:
        shutil.rmtree(copy, ignore_errors=True)
    with world.together(), explaining_write_errors(f"The checkpoint cannot be copied to {copy}"):
        files = [*path.glob("*.distcp"), path / ".metadata"]
        send_files(files, [(0, leader) for leader in leaders], copy, world)
    yield copy if world.rank in remote_ranks else path
    if world.rank in leaders:
        shutil.rmtree(copy, ignore_errors=True)


def _state_dict(optimizer: OptimizerState) -> dict[str, Tensor]:
    groups = {WEIGHTS_PREFIX: optimizer.weights, OPTIMIZER_PREFIX: optimizer.tensors()}
    return {prefix + name: tensor.detach() for prefix, group in groups.items() for name, tensor in group.items()}


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:  # every rank gets this error, with each failed rank's cause
        cause = first_line(next(iter(error.failures.values()))[0])
        cause = "the disk is probably full" if "unexpected pos" in cause or "file write failed" in cause else cause
        raise UserError(f"{failure} ({cause}).") from None
