"""Builds, loads and steps a model on fake tensors of a made-up accelerator, as one rank of several.

Fake tensors refuse to mix devices and to be read back, as a GPU's would refuse or wait. A program of its own,
because a process can register only one such device. Takes a JSON list of settings and prints a JSON list of findings.
"""

import json
import os
import sys
import traceback
from dataclasses import dataclass
from unittest.mock import patch

import bitsandbytes
import torch
import torch.distributed as dist
from hqq.core.quantize import Quantizer
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from fsdpqlora import Config
from fsdpqlora.distributed.dtensor import local_tensor
from fsdpqlora.distributed.world import World, count_shards, make_mesh
from fsdpqlora.engine import set_up_job
from fsdpqlora.kernels.dispatch import TORCH_KERNELS
from fsdpqlora.model import load
from fsdpqlora.model.build import assemble_from_files, parallelize_and_load
from fsdpqlora.model.cache.supply import stored_tensors
from fsdpqlora.model.images.inputs import ImageFeeder
from fsdpqlora.model.parallel.host_memory import HostMemory
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.planning.planner import Planner
from fsdpqlora.training.step import TrainStep
from fsdpqlora.weights.readers import SafeTensor
from tests.support.fake_step import own_steps, watch_generation, watch_steps


class Stream(torch.cpu.Stream):
    def record_event(self):
        return torch.cpu.Event()


class Accelerator(_DummyBackendModule):
    Stream, Event = Stream, torch.cpu.Event
    current_stream, stream = staticmethod(torch.cpu.current_stream), staticmethod(torch.cpu.stream)

    def is_bf16_supported(self, including_emulation):
        return True

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def set_device(self, device):
        pass

    def device(self, device):
        return torch.cpu.stream(None)

    def get_rng_state(self, device=None):
        return torch.zeros(1, dtype=torch.uint8)

    def set_rng_state(self, state, device=None):
        pass


@dataclass(frozen=True)
class LoneWorld(World):
    """The fake process group moves no data, so this rank hears only itself."""

    is_main = True

    def all_gather_object(self, value):
        return [value]

    def broadcast(self, value):
        return value

    def run_on_main(self, work):
        return work()


def load_and_step(config, world, planted):
    job = set_up_job(config, world)
    spec, machine = job.spec, Machine(world.size, world.size, 2**50, 2**50)
    plan = Planner(spec, job.objective).plan(job.plan, job.workload, machine)
    mode, read_ahead = FakeTensorMode(allow_non_fake_inputs=True), load._read_ahead

    read = unset_fake_temporarily()(SafeTensor.read)

    def read_as_fake(*arguments, **keywords):  # the reading threads are outside the mode
        return map(mode.from_tensor, read_ahead(*arguments, **keywords))

    bitsandbytes.functional.name2qmap["dynamic"] = mode.from_tensor(torch.zeros(256))  # computing it reads tensors back
    with (
        mode,
        patch.object(load, "_read_ahead", read_as_fake),
        patch.object(SafeTensor, "read", read),
        patch.object(Quantizer, "optimize_weights", first_guess),
    ):
        (batch,) = own_steps(job, plan, world, 1)
        with patch.object(fake_tensor, "CONSTANT_NUMEL_LIMIT", 0):  # or a tensor of one value is really moved
            model = assemble_from_files(spec, stored_tensors(spec), TORCH_KERNELS, world)
            model.image_feeder = ImageFeeder.of_blank_images(spec, world.device)
            parallelize_and_load(model, plan.policy, world)
        if planted:
            norm = model.module.decoder.norm
            norm.weight = torch.nn.Parameter(norm.weight.cpu(), requires_grad=False)
        train_step = TrainStep(model, job.objective, job.optimizer, world)
        figures = train_step.accumulate_gradients(1, batch).values()
        train_step.update(lr=1e-3, gradient_factor=0.5)
    parameters = dict(model.module.named_parameters())
    groups = {
        "figures": figures,
        "trainable": [p for p in parameters.values() if p.requires_grad],
        "gradients": [p.grad for p in parameters.values() if p.requires_grad],
        "frozen layers": [p for name, p in parameters.items() if ".layers." in name and not p.requires_grad],
        "frozen rest": [p for name, p in parameters.items() if ".layers." not in name and not p.requires_grad],
        "buffers": list(model.module.buffers()),
    }
    return {name: sorted({local_tensor(tensor).device.type for tensor in group}) for name, group in groups.items()}


def first_guess(tensor, scale, zero, min_max, **_):
    """In place of HQQ's solver, which reads its error back."""
    return (tensor * scale + zero).round().clamp(*min_max), scale, zero


def main():
    torch.accelerator.current_stream = torch.cpu.current_stream
    torch.Tensor.pin_memory = torch.Tensor.clone  # fake tensors cannot be pinned
    HostMemory._allocate = lambda self, shape, dtype: torch.empty(shape, dtype=dtype)
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor(..., device=...)` would allocate for real
    _setup_privateuseone_for_python_backend("fakegpu", Accelerator())
    autocast = torch.library.Library("_", "IMPL")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    findings, device = [], torch.device("fakegpu", 0)
    for flags in json.loads(sys.argv[1]):
        planted, size = flags.pop("plant_a_mistake", False), flags.setdefault("world_size", 2)
        rank, generates = flags.pop("rank", 0), flags.pop("generate", False)
        answer_context = flags.pop("answer_context", None)
        config = Config(**{"sharding_strategy": "full_shard", "batch_size": 1} | flags)
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
        mesh = make_mesh(count_shards(config.sharding_strategy, size, size), size, device)
        world = LoneWorld(rank, size, rank, size, device, mesh, dist.group.WORLD, config.sharding_strategy)
        try:
            if generates:
                findings.append(watch_generation(config, world))
            elif config.random_weights:
                findings.append(watch_steps(config, world, answer_context))
            else:
                findings.append(load_and_step(config, world, planted))
        except Exception:
            findings.append({"error": traceback.format_exc()})
        dist.destroy_process_group()
    print(json.dumps(findings), flush=True)
    os._exit(0)  # autograd's thread for the device can abort the process if it outlives the interpreter


if __name__ == "__main__":
    main()
