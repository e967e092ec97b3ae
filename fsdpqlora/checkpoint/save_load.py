"""Saves and finds a run's checkpoints. Each rank writes its own shards, and any number of ranks can read them."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from .atomic import commit_folder, partial_folder, remove_folder, start_folder
from .console import log
from .errors import UserError, first_line, some, writing
from .model.checkpoint_format import (
    OPTIMIZER,
    WEIGHTS,
    Damaged,
    Reader,
    Writer,
    checksum,
    read_manifest,
    verify,
    write_manifest,
)
from .optim import OptimizerState
from .relay import carry, scratch_in, who_is_apart
from .run_folder import RunFolder
from .world import World


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]  # the step, the position in the data and the loss scale

    def load(self, folder: RunFolder, weights: dict[str, Tensor], optimizer: OptimizerState, world: World) -> None:
        with _on_every_machine(folder.checkpoint_path(self.state["step"]), folder, world) as path:
            with world.together():
                reader, shapes = Reader(path), {name: tuple(weight.shape) for name, weight in weights.items()}
                if odd := {name for name, _ in shapes.items() ^ reader.shapes(WEIGHTS).items()}:
                    raise UserError(
                        f"{self.path} does not fit this model, in {some(odd)}. Give the one it was made on."
                    )
            optimizer.allocate(reader.shapes(OPTIMIZER))
            with _explaining(f"{self.path} cannot be read"):
                dcp.load(_entries(weights, optimizer), storage_reader=reader, process_group=world.host_group)


def find_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest that is whole. Damaged ones after it are set aside, but never deleted."""
    damaged: dict[Path, Damaged] = {}
    for path in reversed(folder.checkpoints()):
        try:
            verify(path, (manifest := read_manifest(path))["files"].items())
        except Damaged as damage:
            damaged[path] = damage
            continue
        for bad, problem in damaged.items():
            log.warning(f"The checkpoint {bad} is damaged ({problem}). It is set aside, and {path.name} is used.")
        folder.set_aside(damaged)
        return Checkpoint(path, manifest["state"])
    if damaged:
        found = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
        raise UserError(f"Every checkpoint in {folder.path} is damaged ({found}). Give --overwrite to start afresh.")
    return None


def save_checkpoint(
    folder: RunFolder,
    state: dict[str, Any],
    weights: dict[str, Tensor],
    optimizer: OptimizerState,
    describe: Callable[[Path], None],
    keep: int,
    world: World,
) -> None:
    """`describe` adds what `merge` and `generate` need. A failure raises `UserError` on all ranks."""
    path = folder.checkpoint_path(state["step"])
    partial, failure = partial_folder(path), f"The checkpoint of step {state['step']} cannot be written"
    try:
        with world.together(), writing(failure):
            if world.is_main:
                describe(start_folder(path))
        own = _write_shards(_entries(weights, optimizer), partial, folder, failure, world)
        checksums = {name: value for part in world.gather(own) for name, value in part.items()}
        with world.together(), writing(failure):
            if world.is_main:
                small = (file for file in partial.rglob("*") if file.is_file() and file.name not in checksums)
                write_manifest(
                    partial, state, checksums | {str(file.relative_to(partial)): checksum(file) for file in small}
                )
                commit_folder(path)
                for old in folder.checkpoints()[:-keep]:
                    remove_folder(old)
    except UserError:
        world.from_main(lambda: shutil.rmtree(partial, ignore_errors=True))
        raise


def _write_shards(
    entries: dict[str, Tensor], partial: Path, folder: RunFolder, failure: str, world: World
) -> dict[str, str]:
    """Returns the checksums of this rank's files, which all end up with rank 0's."""
    apart = who_is_apart(folder.path, world)
    place = scratch_in(folder.path, f"rank-{world.rank}") if world.rank in apart else partial
    try:
        with _explaining(failure):
            dcp.save(entries, storage_writer=Writer(place), process_group=world.host_group)
        with world.together(), writing(failure):
            files = list(place.glob(f"__{world.rank}_*"))
            for error in [carry(files, rank, 0, partial, world) for rank in apart]:
                if error:
                    raise error
            checksums = {file.name: checksum(file) for file in files}
        return checksums
    finally:
        if place != partial:
            shutil.rmtree(place, ignore_errors=True)


@contextmanager
def _on_every_machine(path: Path, folder: RunFolder, world: World) -> Iterator[Path]:
    """Where rank 0's checkpoint can be read from."""
    apart, local_ranks = who_is_apart(folder.path, world), world.gather(world.local_rank)
    leaders, copy = [rank for rank in apart if not local_ranks[rank]], scratch_in(folder.path, "checkpoint")
    if world.rank in leaders:
        shutil.rmtree(copy, ignore_errors=True)
    with world.together(), writing(f"The checkpoint cannot be copied to {copy}"):
        files = [*path.glob("*.distcp"), path / ".metadata"]
        for error in [carry(files, 0, leader, copy, world) for leader in leaders]:
            if error:
                raise error
    yield copy if world.rank in apart else path
    if world.rank in leaders:
        shutil.rmtree(copy, ignore_errors=True)


def _entries(weights: dict[str, Tensor], optimizer: OptimizerState) -> dict[str, Tensor]:
    groups = {WEIGHTS: weights, OPTIMIZER: optimizer.tensors()}
    return {prefix + name: tensor.detach() for prefix, group in groups.items() for name, tensor in group.items()}


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:  # which every rank gets, with the first rank's cause in it
        cause = first_line(next(iter(error.failures.values()))[0])
        cause = "the disk is probably full" if "unexpected pos" in cause or "file write failed" in cause else cause
        raise UserError(f"{failure} ({cause}).") from None
