"""Steps of the real engine on the made-up accelerator at a large model's widths, with what they hold and do.

The count of memory shares no code with the planner's. The Triton kernels' wrappers run, but launch nothing.
"""

import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from unittest.mock import patch

import torch
from hqq.core import optimize as hqq_optimize
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import JITFunction

from fsdpqlora.data.loader import Loader
from fsdpqlora.kernels.dispatch import Kernels, triton_kernels
from fsdpqlora.loop import Trainer
from fsdpqlora.model import load
from fsdpqlora.model.build import assemble, outline, place
from fsdpqlora.model.quantized import QuantizedLinear
from fsdpqlora.model.random_weights import RandomTensor
from fsdpqlora.planning.machine import GIB, Machine
from fsdpqlora.planning.planner import Planner
from fsdpqlora.planning.stand_ins import gpu_kernels
from fsdpqlora.prepare import prepare


class Watcher(TorchDispatchMode):
    """Follows every storage on the device, and notes copies that would make the host wait."""

    def __init__(self, device):
        super().__init__()
        self.device, self.sizes, self.held, self.peak, self.waits, self.paused = device, {}, 0, 0, [], False

    def note(self, key, size):
        self.held += size - self.sizes.get(key, 0)
        self.sizes[key], self.peak = size, max(self.peak, self.held)

    def forget(self, key):
        self.held -= self.sizes.pop(key)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and not self.paused]
        for storage in (tensor.untyped_storage() for tensor in outputs if tensor.device == self.device):
            if id(storage) not in self.sizes:
                weakref.finalize(storage, self.forget, id(storage))
            self.note(id(storage), storage.nbytes())
        if outputs and operator in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            devices = {leaf.device for leaf in (*args, result) if isinstance(leaf, torch.Tensor)}
            if len(devices) > 1 and not ((kwargs or {}).get("non_blocking") or args[-1] is True):
                self.waits.append(f"{operator} of {tuple(result.shape)}")
        return result

    def patches(self):
        resize, propagate = torch.UntypedStorage.resize_, ShardingPropagator._propagate_tensor_meta_non_cached

        def resized(storage, size):
            if id(storage) in self.sizes:
                self.note(id(storage), size)
            return resize(storage, size)

        def unwatched(*arguments):  # DTensor finds a result's shape by computing it whole, on fake tensors
            with patch.object(self, "paused", True):
                return propagate(*arguments)

        yield patch.object(torch.UntypedStorage, "resize_", resized)
        yield patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", unwatched)


def event_patches(model, events):
    """Notes ("gather" or "forward" or "backward", block) for each gather and matmul of frozen weights."""
    blocks = {module: index for index, block in enumerate(model.blocks) for module in block.layer.modules()}
    gather, matmul, read, reading = groups.foreach_all_gather, Kernels.matmul, {}, []

    def gathered(weights, *others):
        if not weights[0].sharded_param.requires_grad:
            events.append(("gather", blocks[weights[0]._module_info.module]))
        return gather(weights, *others)

    def multiplied(kernels, x, weight, backward, into=None):
        events.append(("backward" if backward else "forward", blocks[reading.pop()]))
        return matmul(kernels, x, weight, backward, into)

    for kind in QuantizedLinear.__subclasses__():
        read[kind] = kind.quantized_weight
        yield patch.object(kind, "quantized_weight", lambda layer: reading.append(layer) or read[type(layer)](layer))
    yield patch.object(groups, "foreach_all_gather", gathered)
    yield patch.object(Kernels, "matmul", multiplied)


def solver_patches():
    """HQQ's own solver in fp16, as on CUDA, for two rounds a tensor. The weights come from a 16-bit file."""
    improves = cycle([True, False])
    yield patch.object(hqq_optimize, "float32", torch.float16)
    yield patch.object(torch, "tensor", partial(torch.full, ()))  # a constant would be made for real
    yield patch.object(FakeTensor, "__bool__", lambda tensor: next(improves))
    yield patch.object(RandomTensor, "read", lambda source, span: torch.empty(len(span), dtype=torch.bfloat16))
    yield patch.object(load, "_read_ahead", lambda pool, reads, depth: (read() for read in reads))


def own_steps(job, plan, world, count):
    loader = Loader(job.data.training, plan.batch_size, plan.rows_per_step, world.size)
    return [steps[world.rank] for steps in islice(loader.endless(0), count)]


def watch_steps(config, world):
    job = prepare(config, world)
    blueprint, machine = job.blueprint, Machine(world.size, world.size, 2**50, int((config.gpu_memory or 999) * GIB))
    plan = Planner(blueprint).plan(config, job.workload, machine)
    on_a_gpu = gpu_kernels(triton=False)
    kernels = on_a_gpu if config.kernels == "torch" else triton_kernels(world.device)
    watcher, events = Watcher(world.device), []
    with ExitStack() as stack:
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        steps = own_steps(job, plan, world, 2)
        model = assemble(blueprint, outline(blueprint))
        model.use(replace(kernels, rms_norm=on_a_gpu.rms_norm, flash_attention=True))
        no_launch = patch.object(JITFunction, "run", lambda *_, **__: None)
        for each in (watcher, no_launch, *watcher.patches(), *event_patches(model, events)):
            stack.enter_context(each)
        with ExitStack() as loading:  # only HQQ's loading can be the peak
            for each in solver_patches():
                loading.enter_context(each)
            place(model, blueprint, plan.placement, world, filled="hqq" in config.train_type)
        trainer = Trainer(model, config, 2, blueprint.precision, world)
        for step in steps:  # the second has the optimizer's state beside it
            del events[:], watcher.waits[:]
            trainer.accumulate_gradients(1, step)
            trainer.update(lr=1e-3, gradient_factor=0.5)
            model.loss.zero_grad()
    planned = {name: size for name, size in plan.needs.gpu.items() if name not in ("allocator_pools", "cuda_context")}
    return {"traced": watcher.peak, "planned": planned, "events": events, "waits": watcher.waits} | vars(plan.placement)
