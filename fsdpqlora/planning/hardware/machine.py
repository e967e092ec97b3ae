"""Measures what a run has to fit into: the machine as it is now, or as the flags describe it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from fsdpqlora.config.flags import MachineFlags
from fsdpqlora.distributed.world import World
from fsdpqlora.planning.hardware.gpus import CPU, UNKNOWN_GPU, GpuSpec, Links, find_gpu, named_gpu
from fsdpqlora.system.resources import GIB, free_memory, own_memory

CONTEXT = int(0.75 * GIB)  # a GPU's context, with the code of its libraries and NCCL's buffers
LATER_CONTEXT = int(0.15 * GIB)  # the part of CONTEXT that is allocated only in the first step
MAX_HELD_BACK = GIB
ASSUMED_DRIVE_GBPS = 6  # a PCIe 4 NVMe drive


@dataclass(frozen=True)
class Machine:
    ranks: int
    local_ranks: int
    host_memory: int  # bytes for all the ranks of one machine
    gpu_memory: int | None  # bytes of each GPU, or None for a run on the CPU
    context: int = CONTEXT  # bytes unavailable for tensors, including other programs' memory and `held_back`
    gpu_spec: GpuSpec | None = None
    is_even: bool = True  # whether every machine has equally many ranks
    held_back: int = 0  # bytes of each GPU that other programs on it may grow into
    has_bf16: bool = True  # a GPU without it also lacks FlashAttention, and our fused and INT8 matmuls
    known_links: Links | None = None  # measured, or given by `--pcie_lanes`
    measured_drive_gbps: float | None = None

    @property
    def assumed_spec(self) -> GpuSpec:
        """Returns the spec whose speeds the plan assumes. An unknown GPU gets a stand-in."""
        return self.gpu_spec or (UNKNOWN_GPU if self.gpu_memory else CPU)

    @property
    def links(self) -> Links:
        return self.known_links or self.assumed_spec.links

    @property
    def drive_gbps(self) -> float:
        return self.measured_drive_gbps or ASSUMED_DRIVE_GBPS

    def describe_use(self, gpu_bytes: int, host_bytes: int) -> str:
        host = f"{host_bytes / GIB:,.1f} of {self.host_memory / GIB:,.1f} GiB of RAM"
        if not self.gpu_memory:
            return host
        return f"{gpu_bytes / GIB:,.1f} of {self.gpu_memory / GIB:,.1f} GiB per GPU, {host}"


def describes_a_gpu(config: MachineFlags) -> bool:
    return bool(config.gpu or config.gpu_memory)


def find_machine(config: MachineFlags, device: torch.device, ranks: int, local_ranks: int, held: int) -> Machine:
    """Measures this machine. `held` is the RAM that the run's processes have already, which the plan counts too."""
    return _as_described(_measure(config, device, ranks, local_ranks, held), config)


def _measure(config: MachineFlags, device: torch.device, ranks: int, local_ranks: int, held: int) -> Machine:
    host = int(config.host_memory * GIB) if config.host_memory else free_memory() + held
    machine = Machine(ranks, local_ranks, host, None)
    if device.type == "cpu":
        return machine
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    context = max(CONTEXT, total - free - module.memory_reserved(device) + LATER_CONTEXT)
    # Memory in use beyond our own context belongs to other programs, and a desktop's share grows during a run.
    held_back = min(MAX_HELD_BACK, 2 * (context - CONTEXT))
    return replace(
        machine,
        gpu_memory=total,
        context=context + held_back,
        held_back=held_back,
        gpu_spec=find_gpu(module.get_device_name(device)),
        has_bf16=module.is_bf16_supported(including_emulation=False),
    )


def _as_described(machine: Machine, config: MachineFlags) -> Machine:
    if config.gpu:
        gpu_spec = named_gpu(config.gpu)
        machine = replace(machine, gpu_memory=int(gpu_spec.gib * GIB), gpu_spec=gpu_spec, has_bf16=gpu_spec.has_bf16)
    if config.gpu_memory:
        machine = replace(machine, gpu_memory=int(config.gpu_memory * GIB))
    return replace(machine, context=CONTEXT, held_back=0) if describes_a_gpu(config) else machine


def agree_on_machine(config: MachineFlags, world: World) -> Machine:
    """Returns the smallest machine that any rank sees. The flags can make a real GPU smaller, and not larger."""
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
    host_memory = min(view.host_memory for view in views)
    return replace(tightest, host_memory=host_memory, is_even=is_even, has_bf16=all(view.has_bf16 for view in views))


@contextmanager
def staying_within(machine: Machine, config: MachineFlags, device: torch.device) -> Iterator[None]:
    """Makes a larger GPU run out of memory where the GPU in the flags would."""
    if device.type == "cpu" or not describes_a_gpu(config) or machine.gpu_memory is None:
        yield
        return
    module = torch.get_device_module(device)
    # The dry run allocates the held-back bytes, so the limit must include them.
    share = (machine.gpu_memory - machine.context + machine.held_back) / module.mem_get_info(device)[1]
    module.set_per_process_memory_fraction(min(1.0, max(0.0, share)), device)
    try:
        yield
    finally:  # a caller's process may continue after the run
        module.set_per_process_memory_fraction(1.0, device)
