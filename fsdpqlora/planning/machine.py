"""What a run has to fit into: the machine as it is now, or as the flags describe it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from ..config import Config
from ..limits import GIB, free_memory, own_memory
from ..world import World
from .cards import Card, find_card, named_card

CONTEXT = int(0.75 * GIB)  # a GPU's context, with the code of its libraries and NCCL's buffers
LATER_CONTEXT = int(0.15 * GIB)  # the part of that which comes only with the first step


@dataclass(frozen=True)
class Machine:
    ranks: int
    local_ranks: int
    host: int  # bytes for all the ranks of one machine
    gpu: int | None  # bytes of each GPU, or None for a run on the CPU
    context: int = CONTEXT  # what of `gpu` is not for tensors, with all that other programs hold
    card: Card | None = None


def describes_a_gpu(config: Config) -> bool:
    return bool(config.gpu or config.gpu_memory)


def find_machine(config: Config, device: torch.device, ranks: int, local_ranks: int, held: int) -> Machine:
    """`held` is the RAM that the run's processes have already, which the plan counts too."""
    return _as_described(_measure(config, device, ranks, local_ranks, held), config)


def _measure(config: Config, device: torch.device, ranks: int, local_ranks: int, held: int) -> Machine:
    host = int(config.host_memory * GIB) if config.host_memory else free_memory() + held
    machine = Machine(ranks, local_ranks, host, None)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        free, total = module.mem_get_info(device)
        context = max(CONTEXT, total - free - module.memory_reserved(device) + LATER_CONTEXT)
        machine = replace(machine, gpu=total, context=context, card=find_card(module.get_device_name(device)))
    return machine


def _as_described(machine: Machine, config: Config) -> Machine:
    if config.gpu:
        machine = replace(machine, gpu=int((card := named_card(config.gpu)).gib * GIB), context=CONTEXT, card=card)
    return replace(machine, gpu=int(config.gpu_memory * GIB), context=CONTEXT) if config.gpu_memory else machine


def agree_on_machine(config: Config, world: World) -> Machine:
    """The tightest of all ranks' views. The flags can make a real GPU smaller, and not larger."""
    world.connect()
    held = min(world.gather(own_memory())) * world.local_size
    with world.together():
        measured = _measure(config, world.device, world.size, world.local_size, held)
        own = [_as_described(measured, config), *[measured] * bool(measured.gpu)]
    views = [view for each in world.gather(own) for view in each]
    return replace(min(views, key=lambda view: (view.gpu or 0) - view.context), host=min(view.host for view in views))


@contextmanager
def staying_within(machine: Machine, config: Config, device: torch.device) -> Iterator[None]:
    """Makes a larger card run out of memory where the described one would."""
    if device.type == "cpu" or not describes_a_gpu(config) or machine.gpu is None:
        yield
        return
    module = torch.get_device_module(device)
    share = (machine.gpu - machine.context) / module.mem_get_info(device)[1]
    module.set_per_process_memory_fraction(min(1.0, max(0.0, share)), device)
    try:
        yield
    finally:  # the process may be a caller's, and go on
        module.set_per_process_memory_fraction(1.0, device)
