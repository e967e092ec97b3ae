"""Defines `World`: this rank's number, device and mesh, and the collectives that coordinate the ranks."""

import resource
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdpqlora.config.flags import Strategy
from fsdpqlora.errors import UserError, counted
from fsdpqlora.system.logging import log
from fsdpqlora.system.resources import GIB

T = TypeVar("T")
SLOW_ANSWER_SECONDS = 60
LONG_WAIT = timedelta(days=1)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int  # the number of ranks on this machine
    device: torch.device
    mesh: DeviceMesh
    # Ranks coordinate through this gloo group with a long timeout, because NCCL would time out during a 70B download.
    cpu_group: dist.ProcessGroup
    strategy: Strategy = "full_shard"  # the strategy that `mesh` was built for

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def replicas(self) -> int:
        """Returns how many ranks hold each shard."""
        return self.size // self.mesh.size(-1)

    def all_gather_object(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.cpu_group)
        return value if self.is_main else values[0]

    def barrier(self) -> None:
        self.all_gather_object(None)

    @contextmanager
    def together(self, kind: type[UserError] = UserError) -> Iterator[None]:
        """Waits for all ranks at the end of the block. A `UserError` on any rank is raised on every rank, as `kind`."""
        failure = None
        try:
            yield
        except UserError as error:
            failure = error.as_dict()
        if failures := [each for each in self.all_gather_object(failure) if each]:
            raise kind(**failures[0])

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Does the work on rank 0 alone, and gives every rank the result."""
        result: list[Any] = [None]
        with self.together():
            if self.is_main:
                result = [work()]
        dist.broadcast_object_list(result, src=0, group=self.cpu_group)
        return result[0]

    def scatter_from_main(self, work: Callable[[], Sequence[T]]) -> T:
        """Does the work on rank 0 alone, and gives each rank its own item of the result."""
        items = None
        own = list[Any]([None])
        with self.together():
            if self.is_main:
                items = list(work())
        dist.scatter_object_list(own, items, src=0, group=self.cpu_group)
        return own[0]

    def local_main_first(self, work: Callable[[], T]) -> T:
        """Does the work on one rank of each machine, then on the other ranks, which find the downloads cached."""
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
            log.warning(f"This machine has {gpus} GPUs and {counted(self.local_size, 'rank')}. Start one rank per GPU.")

    def empty_cache(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()

    def reset_memory_stats(self) -> None:
        """Releases the GPU's cached memory and resets its peak memory counter."""
        self.empty_cache()
        if self.device.type != "cpu":
            torch.get_device_module(self.device).reset_peak_memory_stats(self.device)

    def warm_up_collectives(self) -> None:
        """Runs each collective once to allocate its buffers, so that later readings of free memory account for them."""
        hint = "The GPUs have not answered each other for a minute. If they stay silent, run `fsdpqlora doctor`."
        timer = threading.Timer(SLOW_ANSWER_SECONDS, log.warning, [hint])
        timer.start()
        try:
            for group in (group for group in self.mesh.get_all_groups() if group.size() > 1):
                parts = list(torch.ones(group.size(), 2**18, device=self.device))
                dist.all_gather(parts, parts[0].clone(), group=group)
                dist.all_reduce(parts[0], group=group)
            torch.get_device_module(self.device).synchronize()
        finally:
            timer.cancel()

    def with_strategy(self, strategy: Strategy) -> "World":
        """Returns a world with this strategy's mesh. All ranks must call it, because it may create process groups."""
        shards = count_shards(strategy, self.size, self.local_size)
        if shards == self.mesh.size(-1):
            return replace(self, strategy=strategy)
        world = replace(self, strategy=strategy, mesh=make_mesh(shards, self.size, self.device))
        world.warm_up_collectives()
        return world

    def with_fake_process_group(self) -> "World":
        """Returns a world whose mesh has no-op collectives, so that no rank waits for a rank that has failed."""
        import torch.testing._internal.distributed.fake_pg  # noqa: F401 (it registers the backend)

        # Distinct names keep DTensor's cache from giving this mesh to the real run: mesh equality ignores the groups.
        shape = tuple(self.mesh.shape)
        names = tuple(f"fake {dimension}" for dimension in range(self.mesh.ndim))
        backends: Any = dict.fromkeys(range(len(shape)), "fake")
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names, backend_override=backends)
        return replace(self, mesh=mesh)

    def allocation_retries(self) -> int:
        """Returns how often a GPU's allocator has had to wait, and free its cache, to find room."""
        if self.device.type == "cpu":
            return 0
        return torch.get_device_module(self.device).memory_stats(self.device).get("num_alloc_retries", 0)

    def allowances_gib(self) -> dict[str, float]:
        """Returns the GPU memory used beyond this rank's tensors, under the names that the plan uses."""
        if self.device.type == "cpu":
            return {}
        module = torch.get_device_module(self.device)
        free, total = module.mem_get_info(self.device)
        pools = module.max_memory_reserved(self.device) - module.max_memory_allocated(self.device)
        context = total - free - module.memory_reserved(self.device)
        return {"allocator_pools": pools / GIB, "cuda_context": context / GIB}

    def peak_memory_gib(self) -> float:
        """Returns this rank's peak so far: allocated on its GPU, or resident on a CPU."""
        if self.device.type != "cpu":
            return torch.get_device_module(self.device).max_memory_allocated(self.device) / GIB
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (GIB if sys.platform == "darwin" else 2**20)


class OneProcess:
    """Stands in for the `World` in a command that starts no ranks."""

    is_main = True
    local_rank = 0
    together = nullcontext

    def run_on_main(self, work: Callable[[], T]) -> T:
        return work()

    local_main_first = run_on_main

    def all_gather_object(self, value: T) -> list[T]:
        return [value]


def count_shards(strategy: str, size: int, local_size: int) -> int:
    """Returns the number of ranks that each weight is sharded across."""
    if strategy == "ddp":
        return 1
    if not strategy.startswith("hybrid"):
        return size
    if size % local_size:
        raise uneven_ranks_error(strategy)
    return local_size


def uneven_ranks_error(strategy: str) -> UserError:
    return UserError(f"--sharding_strategy {strategy} needs equally many ranks on each machine.", "Use full_shard.")


def make_mesh(shards: int, size: int, device: torch.device) -> DeviceMesh:
    """Builds a mesh that shards along its last dimension, and replicates along the first if there are two."""
    if shards == size:
        return init_device_mesh(device.type, (size,))
    return init_device_mesh(device.type, (size // shards, shards), mesh_dim_names=("replicate", "shard"))
