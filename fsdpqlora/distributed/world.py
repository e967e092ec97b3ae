"""This rank's place among the others: its device, the mesh, and the ways in which ranks agree."""

import atexit
import os
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .config import Config
from .console import log
from .devices import claim_device
from .errors import UserError
from .launchers import choose_gloo_interface
from .limits import GIB
from .remedy import apply_remedy

T = TypeVar("T")
SLOW_ANSWER_SECONDS, LONG_WAIT = 60, timedelta(days=1)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int  # the ranks on this machine
    device: torch.device
    mesh: DeviceMesh
    # Gloo with a long timeout, for agreeing and waiting: NCCL gives up sooner than a 70B download ends.
    host_group: dist.ProcessGroup

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def replicas(self) -> int:
        """How many ranks hold each shard."""
        return self.size // self.mesh.size(-1)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def wait_for_all(self) -> None:
        self.gather(None)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all ranks at the end of the block. A `UserError` on any of them is raised on all."""
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
        if first := next(filter(None, self.gather(message)), None):
            raise UserError(first)

    def from_main(self, work: Callable[[], T]) -> T:
        """Does the work on rank 0 alone, and gives every rank the result."""
        result: list[Any] = [None]
        with self.together():
            if self.is_main:
                result = [work()]
        dist.broadcast_object_list(result, src=0, group=self.host_group)
        return result[0]

    def deal_from_main(self, work: Callable[[], Sequence[T]]) -> T:
        """Does the work on rank 0 alone, and gives each rank its own item of the result."""
        items, own = None, list[Any]([None])
        with self.together():
            if self.is_main:
                items = list(work())
        dist.scatter_object_list(own, items, src=0, group=self.host_group)
        return own[0]

    def leaders_first(self, work: Callable[[], T]) -> T:
        """Does the work on one rank of each machine, and then on the others, which find its downloads cached."""
        for leading in (True, False):
            with self.together():
                if (self.local_rank == 0) == leading:
                    result = work()
        return result

    def device_name(self) -> str:
        return "cpu" if self.device.type == "cpu" else torch.get_device_module(self.device).get_device_name(self.device)

    def warn_of_idle_gpus(self) -> None:
        if (
            self.device.type != "cpu"
            and (gpus := torch.get_device_module(self.device).device_count()) > self.local_size
        ):
            log.warning(
                f"This machine has {gpus} GPUs and {self.local_size} rank(s). Start a rank for each, to use all."
            )

    def forget_memory_use(self) -> None:
        """Hands a GPU's cached memory back, and starts its peak anew."""
        if self.device.type != "cpu":
            module = torch.get_device_module(self.device)
            module.empty_cache()
            module.reset_peak_memory_stats(self.device)

    def connect(self) -> None:
        """Has the GPUs' collectives take their buffers now, so that free memory is what the run will find."""
        hint = "The GPUs have not answered each other for a minute. If they stay silent, run `fsdpqlora doctor`."
        (timer := threading.Timer(SLOW_ANSWER_SECONDS, log.warning, [hint])).start()
        try:
            for group in (group for group in self.mesh.get_all_groups() if group.size() > 1):
                parts = list(torch.ones(group.size(), 2**18, device=self.device))
                dist.all_gather(parts, parts[0].clone(), group=group)
                dist.all_reduce(parts[0], group=group)
            torch.get_device_module(self.device).synchronize()
        finally:
            timer.cancel()

    def muted(self) -> "World":
        """With a mesh whose collectives move nothing, so that no rank waits for one that has failed."""
        import torch.testing._internal.distributed.fake_pg  # noqa: F401 (it registers the backend)

        # Meshes that differ only in their groups are equal, and DTensor's cache would hand this one to the real run.
        shape, names = tuple(self.mesh.shape), tuple(f"muted {dimension}" for dimension in range(self.mesh.ndim))
        backends: Any = dict.fromkeys(range(len(shape)), "fake")
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names, backend_override=backends)
        return replace(self, mesh=mesh)

    def peak_memory_gib(self) -> float:
        """This rank's peak so far: allocated on its GPU, or resident on a CPU."""
        if self.device.type != "cpu":
            return torch.get_device_module(self.device).max_memory_allocated(self.device) / GIB
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (GIB if sys.platform == "darwin" else 2**20)


@contextmanager
def join_world(config: Config) -> Iterator[World]:
    """Joins the process group that exists, or else the one that the launcher's variables describe."""
    ours = not dist.is_initialized()
    rank = int(os.environ["RANK"]) if ours else dist.get_rank()
    size = int(os.environ["WORLD_SIZE"]) if ours else dist.get_world_size()
    if config.world_size not in (-1, size):
        raise UserError(f"--world_size is {config.world_size}, but the launcher started {size} ranks. Leave it out.")
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    device = claim_device(config.device, local_rank)
    apply_remedy(device)
    if ours:
        _settle_meeting_place(config)
        choose_gloo_interface()
        backend = dist.get_default_backend_for_device(device)
        # Longer than a stall, which is told with stack traces.
        timeout = timedelta(seconds=max(1800, config.stall_seconds + 300)) if config.stall_seconds else LONG_WAIT
        dist.init_process_group(
            "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}", timeout=timeout
        )
    atexit.unregister(_let_gloo_finish)
    atexit.register(_let_gloo_finish)
    host_group = dist.new_group(backend="gloo", timeout=LONG_WAIT)
    assert isinstance(host_group, dist.ProcessGroup)
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    local_sizes = [local_size] * size
    dist.all_gather_object(local_sizes, local_size, group=host_group)
    if len(set(local_sizes)) > 1 and config.sharding_strategy.startswith("hybrid"):
        raise _uneven(config.sharding_strategy)
    mesh = _mesh(count_shards(config.sharding_strategy, size, local_size), size, device)
    world = World(rank, size, local_rank, local_size, device, mesh, host_group)
    yield world
    # Not after a failure: closing a group waits for collectives that may never end.
    world.wait_for_all()
    dist.destroy_process_group(None if ours else host_group)


def _let_gloo_finish() -> None:
    """Its threads drop a collective's tensors after it has returned. That takes the GIL, and aborts a process whose
    interpreter is shutting down. Neither a barrier nor closing the group waits for them."""
    time.sleep(0.25)


def count_shards(strategy: str, size: int, local_size: int) -> int:
    shards = 1 if strategy == "ddp" else local_size if strategy.startswith("hybrid") else size
    if size % shards:
        raise _uneven(strategy)
    return shards


def _uneven(strategy: str) -> UserError:
    return UserError(f"--sharding_strategy {strategy} needs equally many ranks on each machine. Use full_shard.")


def _mesh(shards: int, size: int, device: torch.device) -> DeviceMesh:
    """Weights are sharded along its last dimension, and replicated along the first if there are two."""
    if shards == size:
        return init_device_mesh(device.type, (size,))
    return init_device_mesh(device.type, (size // shards, shards), mesh_dim_names=("replicate", "shard"))


def _settle_meeting_place(config: Config) -> None:
    for variable, flag in (("MASTER_ADDR", config.master_addr), ("MASTER_PORT", config.master_port)):
        name = f"--{variable.lower()}"
        if flag is not None and os.environ.setdefault(variable, str(flag)) != str(flag):
            raise UserError(
                f"{name} is {flag}, but the launcher chose {os.environ[variable]}. Give it to the launcher."
            )
        if variable not in os.environ:
            raise UserError(f"RANK and WORLD_SIZE are set, but not {variable}. Give {name}.")
