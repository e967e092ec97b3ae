"""Joins the process group, and builds this rank's `World`."""

import atexit
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from fsdpqlora.config.flags import MachineFlags, Strategy
from fsdpqlora.distributed.cluster_env import choose_gloo_interface
from fsdpqlora.distributed.devices import claim_device
from fsdpqlora.distributed.nccl_p2p import apply_p2p_workaround
from fsdpqlora.distributed.world import LONG_WAIT, World, count_shards, make_mesh, uneven_ranks_error
from fsdpqlora.errors import UserError, counted


@contextmanager
def join_world(
    config: MachineFlags, sharding_strategy: Strategy = "auto", timeout: timedelta = LONG_WAIT
) -> Iterator[World]:
    """Joins the existing process group, or else creates a group from the launcher's environment variables.

    `timeout` is that of the group through which the ranks coordinate.
    """
    creates_group = not dist.is_initialized()
    rank = int(os.environ["RANK"]) if creates_group else dist.get_rank()
    size = int(os.environ["WORLD_SIZE"]) if creates_group else dist.get_world_size()
    if config.world_size not in (-1, size):
        raise UserError(
            f"--world_size is {config.world_size}, but the launcher started {counted(size, 'rank')}.", "Leave it out."
        )
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    device = claim_device(config.device, local_rank)
    apply_p2p_workaround(device)
    if creates_group:
        _set_master_address(config)
        choose_gloo_interface()
        # The timeout exceeds --stall_seconds, so that the watchdog reports a stall first, with stack traces.
        stalled = timedelta(seconds=max(1800, config.stall_seconds + 300)) if config.stall_seconds else LONG_WAIT
        dist.init_process_group(backend_for(device), timeout=stalled)
    atexit.unregister(_let_gloo_finish)
    atexit.register(_let_gloo_finish)
    cpu_group = dist.new_group(backend="gloo", timeout=timeout)
    assert isinstance(cpu_group, dist.ProcessGroup)
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    local_sizes = [local_size] * size
    dist.all_gather_object(local_sizes, local_size, group=cpu_group)
    if len(set(local_sizes)) > 1 and sharding_strategy.startswith("hybrid"):
        raise uneven_ranks_error(sharding_strategy)
    strategy = "full_shard" if sharding_strategy == "auto" else sharding_strategy  # until the planner chooses
    mesh = make_mesh(count_shards(strategy, size, local_size), size, device)
    world = World(rank, size, local_rank, local_size, device, mesh, cpu_group, strategy)
    yield world
    # A failure skips this cleanup, because closing a group waits for collectives that may never end.
    world.barrier()
    dist.destroy_process_group(None if creates_group else cpu_group)


def backend_for(device: torch.device) -> str:
    return "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"


def _let_gloo_finish() -> None:
    """Waits for gloo's threads, which drop a collective's tensors after it has returned.

    Dropping a tensor takes the GIL, which aborts the process if the interpreter is shutting down. Neither a barrier nor
    closing the group waits for these threads.
    """
    time.sleep(0.25)


def _set_master_address(config: MachineFlags) -> None:
    for variable, flag in (("MASTER_ADDR", config.master_addr), ("MASTER_PORT", config.master_port)):
        name = f"--{variable.lower()}"
        if flag is not None and os.environ.setdefault(variable, str(flag)) != str(flag):
            raise UserError(
                f"{name} is {flag}, but the launcher chose {os.environ[variable]}.", "Pass it to the launcher."
            )
        if variable not in os.environ:
            raise UserError(f"RANK and WORLD_SIZE are set, but not {variable}.", f"Pass {name}.")
