"""Checks the collectives between ranks. Each rank of the check runs this module as its program."""

import faulthandler
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from fsdpqlora.commands.doctor.finding import Finding, warn_if
from fsdpqlora.config.flags import MachineFlags
from fsdpqlora.distributed.nccl_p2p import WITHOUT_PEER_TO_PEER, workaround_file
from fsdpqlora.distributed.rendezvous import join_world
from fsdpqlora.launcher.processes import start_ranks

START_SECONDS = 180  # allows for imports from a slow disk, on top of the collective's own time limit
SLOW_GBPS = 3


def check_collective(kind: str, ranks: int, seconds: float) -> Finding:
    """Times an all-gather, and writes or removes the marker that tells `train` to disable NCCL's peer-to-peer."""
    markers = [workaround_file(torch.device(kind, index)) for index in range(ranks)]
    between = f"{ranks} {'CPU processes' if kind == 'cpu' else 'GPUs'}"
    current_setting = {"NCCL_P2P_DISABLE": os.environ.get("NCCL_P2P_DISABLE", "0")}
    outcome = _run_ranks(kind, ranks, seconds, current_setting)
    without_p2p = outcome
    if isinstance(outcome, str):
        without_p2p = _run_ranks(kind, ranks, seconds, WITHOUT_PEER_TO_PEER)
        if isinstance(without_p2p, float):  # the first try may only have been slow to start
            outcome = _run_ranks(kind, ranks, seconds, current_setting)
    if isinstance(outcome, float):
        if "NCCL_P2P_DISABLE" not in os.environ:
            for marker in markers:
                marker.unlink(missing_ok=True)
        detail = f"{between} gather at {outcome:.1f} GB/s"
        fix = "Use large micro-batches, or GPUs with more PCIe lanes."
        return warn_if(kind != "cpu" and outcome < SLOW_GBPS, "collective", detail, fix)
    if isinstance(without_p2p, str):
        fix = "In Docker pass --shm-size=1g, update the driver, or use --world_size 1. NCCL_DEBUG=INFO says more."
        return Finding("collective", "problem", f"between {between} {outcome}; without peer-to-peer {without_p2p}", fix)
    detail = f"between {between} {outcome}, but without peer-to-peer they gather at {without_p2p:.1f} GB/s"
    try:
        for marker in markers:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    except OSError:
        return Finding("collective", "problem", detail, "Set NCCL_P2P_DISABLE=1 before you train.")
    return Finding("collective", "warning", detail, "None is needed: `train` now sets NCCL_P2P_DISABLE=1 here.")


def _run_ranks(kind: str, count: int, seconds: float, variables: dict[str, str]) -> float | str:
    """Returns the all-gather's GB/s, or what went wrong."""
    deadline = time.monotonic() + START_SECONDS + seconds
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        errors = stack.enter_context((scratch / "errors").open("a+"))
        arguments = [kind, str(seconds), str(scratch / "speed")]
        ranks = start_ranks(__name__, arguments, count, MachineFlags(), stack, variables, stdout=errors, stderr=errors)
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.05)
        if all(code == 0 for code in codes):
            return float((scratch / "speed").read_text())
        output = (scratch / "errors").read_text(errors="replace").strip()
        if "Timeout (" in output or not any(codes):
            return f"it hangs for over {seconds:g} s"
        return f"it fails ({output.splitlines()[-1][:200] if output else 'without a message'})"


def _rank(kind: str, seconds: float, result: Path) -> None:
    with join_world(MachineFlags(device=kind)) as world:  # type: ignore[arg-type]
        world.barrier()
        faulthandler.dump_traceback_later(seconds, exit=True)  # fires even in a rank that is stuck in the driver
        own = torch.full((2**20 if kind == "cpu" else 2**24,), float(world.rank), device=world.device)
        gathered = [torch.empty_like(own) for _ in range(world.size)]
        times = []
        for _ in range(3):
            started = time.perf_counter()
            dist.all_gather(gathered, own)
            torch.get_device_module(world.device).synchronize()
            times.append(time.perf_counter() - started)
        if any((part != rank).any() for rank, part in enumerate(gathered)):
            raise ValueError("the values arrive changed")
        faulthandler.cancel_dump_traceback_later()
        if world.is_main:
            result.write_text(str(own.nbytes * (world.size - 1) / min(times) / 1e9))


if __name__ == "__main__":
    _rank(sys.argv[1], float(sys.argv[2]), Path(sys.argv[3]))
