"""Times a machine's links: from the host to each GPU, between the GPUs, and from the drive."""

import os
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from fsdpqlora.distributed.world import World
from fsdpqlora.kernels.autotune import time_call
from fsdpqlora.model.parallel.host_memory import HostMemory
from fsdpqlora.planning.hardware.gpus import NVLINK_GBPS, Links
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.logging import log
from fsdpqlora.weights.cache.file import ALIGNMENT, CacheFile, CacheFileWriter, aligned
from fsdpqlora.weights.cache.listing import weights_folder

TIMED_BYTES = 2**26  # large enough to hide the launch time. All timings take half a second on four PCIe lanes
TIMED_READS = 4


def with_links(machine: Machine, resumed: RunRecord | None, world: World) -> Machine:
    """Adds the links that a run plans with, which are the same on every rank. All ranks must call it.

    A resumed run keeps its recorded speeds. A new timing could choose another split, which rounds differently.
    """
    if not _can_time(machine, world.device):
        return machine
    if resumed and _ran_on(resumed, world.all_gather_object(world.device_name())[0], world.size):
        return _with_recorded_links(machine, resumed)
    links = time_links(world, machine.links)
    log.info(f"Measured {describe_links(links, world.size, world.local_size)}")
    return replace(machine, known_links=links)


def with_links_of_one_process(machine: Machine, resumed: RunRecord | None, device: torch.device) -> Machine:
    """Adds the links for `plan`, which starts no ranks. Over PCIe an all-gather reaches about half a copy's speed."""
    if not _can_time(machine, device):
        return machine
    module = torch.get_device_module(device)
    if resumed and _ran_on(resumed, module.get_device_name(device), machine.ranks):
        return _with_recorded_links(machine, resumed)
    speeds = []
    for index in range(machine.local_ranks):
        with suppress(RuntimeError), module.device(index):  # another program may have filled this GPU
            speeds.append(time_host_copy(torch.device(device.type, index)))
    host = min(speeds, default=machine.links.host_gbps)
    gather = NVLINK_GBPS if machine.links.gather_gbps == NVLINK_GBPS else host / 2
    return replace(machine, known_links=Links(gather, host))


def time_links(world: World, assumed: Links) -> Links:
    """Returns the slowest rank's speeds. A link that the mesh does not use keeps its `assumed` speed."""
    world.barrier()  # the ranks may share PCIe lanes, so they copy at the same time, as they do in a step
    own = {"host_gbps": time_host_copy(world.device)}
    for dimension, group in enumerate(world.mesh.get_all_groups()):
        if group.size() > 1:
            # The mesh's last dimension groups neighbouring ranks. The first dimension of a 2D mesh spans all ranks.
            span = group.size() if dimension == world.mesh.ndim - 1 else world.size
            own["gather_gbps" if span <= world.local_size else "network_gbps"] = _time_all_gather(group, world.device)
    world.reset_memory_stats()
    all_ranks = world.all_gather_object(own)
    slowest = {name: min(speeds[name] for speeds in all_ranks) for name in own}
    if "network_gbps" in slowest:  # an all-gather across machines also uses each machine's own links
        slowest.setdefault("gather_gbps", max(assumed.gather_gbps, slowest["network_gbps"]))
    return replace(assumed, **slowest)


def time_host_copy(device: torch.device, host: HostMemory | None = None) -> float:
    """Returns the GB/s of a copy from pinned host memory. A GPU must be the current device."""
    source = (host or HostMemory(device)).empty([TIMED_BYTES], torch.uint8)
    target = torch.empty_like(source, device=device)
    return _gbps(TIMED_BYTES, time_call(lambda: target.copy_(source, non_blocking=True), device, calls=3))


def time_drive() -> float | None:
    """Returns the GB/s at which the weight cache's drive reads, or None if it has no room for a trial file."""
    content = torch.randint(256, (TIMED_BYTES,), dtype=torch.uint8)  # a drive may compress zeros
    with suppress(OSError):
        weights_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=weights_folder(), prefix=".timing-") as file:
            writer = CacheFileWriter(file.file)  # type: ignore[arg-type]
            writer.add([TIMED_READS * TIMED_BYTES], [content] * TIMED_READS)
            writer.finish({})
            file.flush()
            os.fsync(file.fileno())
            trial = CacheFile(Path(file.name))
            buffer = aligned(torch.zeros(TIMED_BYTES + ALIGNMENT, dtype=torch.uint8))[:TIMED_BYTES].numpy()
            started = time.perf_counter()
            for index in range(TIMED_READS):
                trial.read_uncached(index * TIMED_BYTES, buffer)
            return _gbps(TIMED_READS * TIMED_BYTES, time.perf_counter() - started)
    return None


def describe_links(links: Links, ranks: int, local_ranks: int) -> str:
    speeds = [f"{links.host_gbps:g} GB/s from the host"]
    if local_ranks > 1:
        speeds.append(f"{links.gather_gbps:g} GB/s between GPUs")
    if ranks > local_ranks:
        speeds.append(f"{links.network_gbps:g} GB/s between machines")
    return " and ".join(speeds)


def _time_all_gather(group: dist.ProcessGroup, device: torch.device) -> float:
    """Returns the GB/s at which a rank receives the other ranks' parts."""
    own = torch.zeros(TIMED_BYTES // 4 // group.size(), dtype=torch.float32, device=device)
    parts = [torch.empty_like(own) for _ in range(group.size())]
    seconds = time_call(lambda: dist.all_gather(parts, own, group=group), device, calls=3)
    return _gbps(own.nbytes * (group.size() - 1), seconds)


def _gbps(size: int, seconds: float) -> float:
    return float(f"{size / seconds / 1e9:.3g}")


def _can_time(machine: Machine, device: torch.device) -> bool:
    """Returns whether the device is a GPU with room for the buffers. Without room, the plan reports the shortage."""
    return device.type != "cpu" and (machine.gpu_memory or 0) - machine.context > 4 * TIMED_BYTES


def _ran_on(record: RunRecord, device_name: str, ranks: int) -> bool:
    return (record.device_name, record.world_size) == (device_name, ranks)


def _with_recorded_links(machine: Machine, record: RunRecord) -> Machine:
    links = record.plan.get("links")  # a run that planned with assumed links has none
    return replace(machine, known_links=Links(**links) if links else None)
