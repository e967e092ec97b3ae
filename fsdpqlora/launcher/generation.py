"""Starts the ranks for a command that generates. The command's own process is rank 0, and the others follow it."""

import gc
import json
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from datetime import timedelta
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist

from fsdpqlora.config.flags import Device, MachineFlags
from fsdpqlora.distributed.devices import choose_device_type, count_ranks
from fsdpqlora.distributed.rendezvous import backend_for, join_world
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import RankError, UserError
from fsdpqlora.export.trained_run import RunSource, TrainedRun
from fsdpqlora.generation.generator import Generator
from fsdpqlora.generation.scheduling.scheduler import Scheduler
from fsdpqlora.inference import load_run
from fsdpqlora.launcher.processes import describe_exit, exit_with_parent, start_ranks
from fsdpqlora.planning.generation import Demand
from fsdpqlora.planning.hardware.machine import staying_within
from fsdpqlora.system.logging import console, visible
from fsdpqlora.system.resources import usable_cores
from fsdpqlora.training.preflight import is_out_of_memory

IDLE_TIMEOUT = timedelta(days=3650)  # a server's ranks wait this long for a request
GRACE_SECONDS = 10  # for rank 0 to notice by itself that a rank is gone. Inside NCCL, it may never


@dataclass(frozen=True)
class RankFlags:
    device: Device
    world_size: int
    sharding_strategy: Literal["auto", "full_shard", "ddp"]
    gpu_memory: float | None
    host_memory: float | None
    batch_size: int = 1

    @classmethod
    def take(cls, flags: dict[str, Any]) -> "RankFlags":
        """Removes these flags from a command's, and checks that the machine has the devices."""
        own = cls(**{field.name: flags.pop(field.name) for field in fields(cls) if field.name in flags})
        count_ranks(own.machine)
        return own

    @property
    def machine(self) -> MachineFlags:
        memory = {"gpu_memory": self.gpu_memory, "host_memory": self.host_memory}
        return MachineFlags(device=self.device, world_size=self.world_size, **memory)  # type: ignore[arg-type]


class Ranks:
    """Tells the other ranks what to do next: load a model, run a round with it, or exit."""

    def __init__(self, flags: RankFlags, world: World) -> None:
        self._flags = flags
        self._world = world
        self._loaded = ExitStack()
        self._generator: Generator | None = None

    def load(self, run: TrainedRun, context: int, sequences: int | None = None, image_tokens: int = 0) -> None:
        """Replaces the loaded model. Its KV cache has room for `context` tokens at least."""
        flags = self._flags
        demand = Demand(
            context, min(flags.batch_size, sequences or flags.batch_size), flags.sharding_strategy, image_tokens
        )
        self._world.broadcast((demand, run.source))
        self._load(demand, run.source, run)

    def generating(self, adapters: bool = True) -> AbstractContextManager[Scheduler]:
        assert self._generator
        self._world.broadcast(adapters)
        return self._generator.leading(adapters)

    def follow(self) -> None:
        while (order := self._world.broadcast(None)) is not None:
            if isinstance(order, tuple):
                self._load(*order)
            else:
                assert self._generator
                self._generator.follow(adapters=order)

    def unload(self) -> None:
        self._generator = None
        self._loaded.close()

    def _load(self, demand: Demand, source: RunSource, run: TrainedRun | None = None) -> None:
        world = self._world
        if self._generator:
            self.unload()
            gc.collect()  # a model has reference cycles, and the next model needs its memory
            world.reset_memory_stats()
        with world.together():
            run = run or TrainedRun.open(*source)
        self._generator, plan = load_run(run, demand, self._flags.machine, world)
        self._loaded.enter_context(staying_within(plan.machine, self._flags.machine, world.device))


@contextmanager
def generation_ranks(flags: RankFlags) -> Iterator[Ranks]:
    count = count_ranks(flags.machine)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fsdpqlora-")))
        followers = _Followers(flags, count, scratch, stack)
        try:
            with _joined(flags, 0, count, scratch) as world:
                ranks = Ranks(flags, world)
                stack.callback(ranks.unload)
                yield ranks
                followers.may_exit()
                world.broadcast(None)
        except RuntimeError as error:
            raise _out_of_memory(error, 0) or followers.failure(seconds=1) or error from None


@contextmanager
def open_scheduler(
    run: TrainedRun, flags: RankFlags, context: int, sequences: int | None = None, image_tokens: int = 0
) -> Iterator[Scheduler]:
    """Loads a run on all ranks, for one round."""
    with generation_ranks(flags) as ranks:
        ranks.load(run, context, sequences, image_tokens)
        with ranks.generating() as scheduler:
            yield scheduler


@contextmanager
def _joined(flags: RankFlags, rank: int, count: int, scratch: Path) -> Iterator[World]:
    store = dist.FileStore(str(scratch / "rendezvous"), count) if count > 1 else dist.HashStore()
    device_type = choose_device_type(flags.device)
    dist.init_process_group(backend_for(torch.device(device_type)), store=store, rank=rank, world_size=count)
    try:
        with join_world(replace(flags.machine, world_size=count), timeout=IDLE_TIMEOUT) as world:
            yield world
    except BaseException:
        # Closing NCCL's groups would wait for collectives that may never end.
        is_nccl = count > 1 and device_type != "cpu"
        with suppress(Exception):  # it must not hide the first error
            (dist.distributed_c10d._abort_process_group if is_nccl else dist.destroy_process_group)()
        raise
    dist.destroy_process_group()


def _out_of_memory(error: RuntimeError, rank: int) -> UserError | None:
    if not is_out_of_memory(error):
        return None
    fix = "Check that nothing else uses it, or pass a --gpu_memory 1 or 2 GiB below what is free on it."
    return UserError(f"The GPU of rank {rank} ran out of memory.", fix)


class _Followers:
    """Starts the ranks after the first, and ends this process if one of them fails while rank 0 waits for it."""

    def __init__(self, flags: RankFlags, count: int, scratch: Path, stack: ExitStack) -> None:
        self._scratch = scratch
        self._done = threading.Event()
        self._processes: list[Popen[bytes]] = []
        if count == 1:
            return
        if "OMP_NUM_THREADS" not in os.environ:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, usable_cores() // count))
        arguments = [str(scratch), json.dumps(asdict(flags))]
        # In a session of their own, the ranks miss the terminal's Ctrl-C, which only rank 0 should handle.
        options = {"stdin": PIPE, "stdout": DEVNULL, "start_new_session": True}
        self._processes = start_ranks(__name__, arguments, count, flags.machine, stack, {}, first=1, **options)
        stack.callback(self.may_exit)
        threading.Thread(target=self._watch, daemon=True).start()

    def may_exit(self) -> None:
        self._done.set()

    def failure(self, seconds: float = 0) -> Exception | None:
        """Returns why a rank has exited, if one has within `seconds`."""
        time.sleep(seconds if self._processes else 0)
        codes = {rank: code for rank, process in enumerate(self._processes, 1) if (code := process.poll()) is not None}
        for rank, code in sorted(codes.items(), key=lambda item: item[1]):  # a signal is the cause of any other exit
            if code >= 0 and (file := self._scratch / f"rank-{rank}").exists():
                report = file.read_text()
                return UserError(report) if code == 2 else RankError(f"rank {rank} failed:\n{report}")
            return RankError(describe_exit(rank, code))
        return None

    def _watch(self) -> None:
        while not self._done.wait(0.2):
            if (failure := self.failure()) and not self._done.wait(GRACE_SECONDS):
                print(visible(f"error: {failure}"), file=sys.stderr, flush=True)
                os._exit(2 if isinstance(failure, UserError) else 1)


def _follow(scratch: Path, flags: RankFlags) -> NoReturn:
    threading.Thread(target=exit_with_parent, daemon=True).start()
    for number in (signal.SIGTERM, signal.SIGINT):  # a scheduler signals every process of a job. Rank 0 ends this one
        signal.signal(number, signal.SIG_IGN)
    rank = int(os.environ["RANK"])
    try:
        with _joined(flags, rank, int(os.environ["WORLD_SIZE"]), scratch) as world, console(False, False):
            Ranks(flags, world).follow()
    except Exception as error:
        known = _out_of_memory(error, rank) if isinstance(error, RuntimeError) else error
        is_known = isinstance(known, UserError)
        with suppress(OSError):  # rank 0 may be gone, with its folder
            (scratch / f"rank-{rank}").write_text(str(known) if is_known else traceback.format_exc().rstrip())
        os._exit(2 if is_known else 1)
    os._exit(0)


if __name__ == "__main__":
    _follow(Path(sys.argv[1]), RankFlags(**json.loads(sys.argv[2])))
