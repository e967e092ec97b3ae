"""Measures what a run has to fit into: the machine as it is now, or as the flags describe it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from fsdpqlora.config.flags import Config
from fsdpqlora.distributed.world import World
from fsdpqlora.planning.gpus import GpuSpec, find_gpu, named_gpu
from fsdpqlora.system.resources import GIB, free_memory, own_memory

CONTEXT = int(0.75 * GIB)  # a GPU's context, with the code of its libraries and NCCL's buffers
LATER_CONTEXT = int(0.15 * GIB)  # the part of that which comes only with the first step


@dataclass(frozen=True)
class Machine:
    ranks: int
    local_ranks: int
    host_memory: int  # bytes for all the ranks of one machine
    gpu_memory: int | None  # bytes of each GPU, or None for a run on the CPU
    context: int = CONTEXT  # what of `gpu_memory` is not for tensors, with all that other programs hold
    gpu_spec: GpuSpec | None = None
    is_even: bool = True  # whether every machine has equally many ranks


def describes_a_gpu(config: Config) -> bool:
    return bool(config.gpu or config.gpu_memory)


def find_machine(config: Config, device: torch.device, ranks: int, local_ranks: int, held: int) -> Machine:
    """Measures this machine. `held` is the RAM that the run's processes have already, which the plan counts too."""
    return _as_described(_measure(config, device, ranks, local_ranks, held), config)


def _measure(config: Config, device: torch.device, ranks: int, local_ranks: int, held: int) -> Machine:
    host = int(config.host_memory * GIB) if config.host_memory else free_memory() + held
    machine = Machine(ranks, local_ranks, host, None)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        free, total = module.mem_get_info(device)
        context = max(CONTEXT, total - free - module.memory_reserved(device) + LATER_CONTEXT)
        machine = replace(machine, gpu_memory=total, context=context, gpu_spec=find_gpu(module.get_device_name(device)))
    return machine


def _as_described(machine: Machine, config: Config) -> Machine:
    if config.gpu:
        gpu_spec = named_gpu(config.gpu)
        machine = replace(machine, gpu_memory=int(gpu_spec.gib * GIB), context=CONTEXT, gpu_spec=gpu_spec)
    if config.gpu_memory:
        machine = replace(machine, gpu_memory=int(config.gpu_memory * GIB), context=CONTEXT)
    return machine


def agree_on_machine(config: Config, world: World) -> Machine:
    """Returns the tightest of all ranks' views. The flags can make a real GPU smaller, and not larger."""
    world.warm_up_collectives()
    held = min(world.all_gather_object(own_memory())) * world.local_size
    with world.together():
        measured = _measure(config, world.device, world.size, world.local_size, held)
        own = [_as_described(measured, config)]
        if measured.gpu_memory:
            own.append(measured)
    views = [view for each in world.all_gather_object(own) for view in each]
    tightest = min(views, key=lambda view: (view.gpu_memory or 0) - view.context)
    is_even = len({view.local_ranks for view in views}) == 1 and world.size % world.local_size == 0
    return replace(tightest, host_memory=min(view.host_memory for view in views), is_even=is_even)


@contextmanager
def staying_within(machine: Machine, config: Config, device: torch.device) -> Iterator[None]:
    """Makes a larger GPU run out of memory where the described one would."""
    if device.type == "cpu" or not describes_a_gpu(config) or machine.gpu_memory is None:
        yield
        return
    module = torch.get_device_module(device)
    share = (machine.gpu_memory - machine.context) / module.mem_get_info(device)[1]
    module.set_per_process_memory_fraction(min(1.0, max(0.0, share)), device)
    try:
        yield
    finally:  # the process may be a caller's, and live on
        module.set_per_process_memory_fraction(1.0, device)
