"""Finds a backend through which two ranks can run FSDP on one GPU: NCCL if it can, and else gloo.

Prints it after the word BACKEND. Each try has processes of its own, since a failing NCCL may hang.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

SECONDS = 45
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def as_own_machine(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU, unless it takes them for two machines and connects them by sockets."""
    return {"LOCAL_RANK": "0", "NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def backend_names(backend: str) -> str:
    """Names the backend for each device. On a GPU, a mesh would put NCCL beside a plain "gloo"."""
    return "gloo" if DEVICE == "cpu" else f"cpu:gloo,cuda:{backend}"


def run_rank(backend: str, rank: int, store: str) -> None:
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(backend_names(backend), f"file://{store}", rank=rank, world_size=2)
    layer = torch.nn.Linear(4, 4, bias=False, device=DEVICE)
    fully_shard(layer, mesh=dist.init_device_mesh(DEVICE, (2,)))
    layer(torch.full((1, 4), float(rank), device=DEVICE)).sum().backward()
    assert layer.weight.grad.to_local().eq(0.5).all(), "the gradients were not averaged"  # type: ignore[union-attr]
    cpu_group = dist.new_group(backend="gloo")
    assert isinstance(cpu_group, dist.ProcessGroup)
    dist.barrier(cpu_group)
    os._exit(0)


def works(backend: str) -> bool:
    with ExitStack() as stack:
        store = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        ranks = []
        for rank in range(2):
            command = [sys.executable, __file__, backend, str(rank), store]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=os.environ | as_own_machine(rank))))
            stack.callback(ranks[-1].kill)
        deadline = time.monotonic() + SECONDS
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
        return codes == [0, 0]


def main() -> None:
    for backend in ("nccl", "gloo") if DEVICE == "cuda" else ("gloo",):
        if works(backend):
            print(f"BACKEND {backend}")
            return
        print(f"Two ranks cannot share this device through {backend}.", flush=True)
    sys.exit(1)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_rank(sys.argv[1], int(sys.argv[2]), sys.argv[3])
    main()
