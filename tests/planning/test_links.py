"""The links that a run plans with. The copies and all-gathers are real, and their clock is replaced."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import MagicMock, patch

import pytest
import torch

import fsdpqlora
from fsdpqlora import Config
from fsdpqlora.distributed.rendezvous import join_world
from fsdpqlora.planning.hardware import links
from fsdpqlora.planning.hardware.gpus import Links, named_gpu
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.system.resources import GIB
from tests.support import toys

pytestmark = pytest.mark.skipif(toys.TWO < 2, reason="needs two ranks")


def clock(*gbps):
    """Runs the work, and says that `TIMED_BYTES` moved at this rank's speed."""

    def time_call(work, device, calls):
        work()
        return links.TIMED_BYTES / gbps[torch.distributed.get_rank()] / 1e9

    return patch.object(links, "time_call", time_call)


def time_on(local_size, config):
    with join_world(config) as world, clock(20, 6):
        return links.time_links(replace(world, local_size=local_size), Links(200, 45))


@pytest.mark.parametrize("strategy", ["full_shard", "ddp"])
@pytest.mark.parametrize(("local_size", "expected"), [(2, Links(3, 6)), (1, Links(200, 6, 3))], ids=["one", "two"])
def test_every_rank_has_the_slowest_ranks_speeds_on_so_many_machines(ranks, strategy, local_size, expected):
    """Of two ranks, each receives half of an all-gather's bytes."""
    config = Config(device=toys.DEVICE, sharding_strategy=strategy)
    assert ranks.call(2, partial(time_on, local_size), config) == [expected] * 2


def train_on_links(gbps, config):
    with clock(20, gbps), patch.object(links, "_can_time", return_value=True):
        return fsdpqlora.train(config)


@pytest.mark.slow
def test_a_run_plans_with_what_it_measured_and_keeps_that_when_it_resumes(train, tmp_path):
    flags = {"output_dir": tmp_path / "run", "gpu": "4090"}
    first = train(2, partial(train_on_links, 6), max_steps=1, **flags)
    assert first.record["plan"]["links"] == {"gather_gbps": 3, "host_gbps": 6, "network_gbps": 10}
    assert "Measured 6 GB/s from the host and 3 GB/s between GPUs" in first.output
    resumed = train(2, partial(train_on_links, 12), max_steps=2, **flags)
    assert (resumed.record["steps"], resumed.record["plan"]["links"]) == (2, first.record["plan"]["links"])
    on_one_rank = train(1, partial(train_on_links, 12), max_steps=3, **flags)
    assert on_one_rank.record["plan"]["links"]["host_gbps"] == 20


def test_a_cpu_and_a_full_gpu_are_not_timed():
    for device, gpu_memory in (("cpu", 24 * GIB), ("cuda", int(0.8 * GIB))):
        machine = Machine(2, 2, GIB, gpu_memory)
        assert links.with_links(machine, None, MagicMock(device=torch.device(device))) == machine


@pytest.mark.parametrize(("gpu", "expected"), [("4090", Links(3, 6)), ("A100", Links(200, 6))])
def test_plan_times_each_gpus_copy_from_the_host(monkeypatch, gpu, expected):
    monkeypatch.setattr(torch, "get_device_module", lambda _: MagicMock(device=nullcontext))
    monkeypatch.setattr(links, "time_host_copy", lambda device: (20, 6)[device.index])
    machine = Machine(2, 2, GIB, 24 * GIB, gpu_spec=named_gpu(gpu))
    assert links.with_links_of_one_process(machine, None, torch.device("cuda")).links == expected
