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
from fsdpqlora.engine import set_up_job
from fsdpqlora.generation import generator
from fsdpqlora.generation.caches import kv_cache
from fsdpqlora.generation.decoder import Decoder
from fsdpqlora.generation.probe import probe_cache_mode
from fsdpqlora.generation.request import Request, Sampling
from fsdpqlora.generation.step import ChunkResult
from fsdpqlora.kernels.dispatch import Kernels, triton_kernels
from fsdpqlora.kernels.fake import gpu_kernels, with_fake_groups
from fsdpqlora.model import load
from fsdpqlora.model.build import assemble, build_meta_model, parallelize_and_load
from fsdpqlora.model.images.inputs import ImageFeeder
from fsdpqlora.model.quantization.linear import QuantizedLinear
from fsdpqlora.objectives.grpo.batches import Answer, Limits, split_answers
from fsdpqlora.planning.between_steps import Answering
from fsdpqlora.planning.generation import Demand, plan_generation
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.planning.planner import Planner
from fsdpqlora.system.resources import GIB
from fsdpqlora.training.step import TrainStep
from fsdpqlora.weights.random_init import RandomTensor


def flash_workspace(query, key, cu_seqlens):
    """The tensors that FlashAttention's `mha_varlen_bwd` makes for itself."""
    tokens, heads, head_size = query.shape
    padded = tokens + 128 * (len(cu_seqlens) - 1)
    softmax_d, dq_accum = 4 * heads * padded, 4 * padded * heads * head_size
    dk_and_dv_expanded = 2 * 2 * tokens * heads * head_size if key.shape[1] != heads else 0
    return softmax_d + dq_accum + dk_and_dv_expanded


class Watcher(TorchDispatchMode):
    """Follows every storage on the device, and notes copies that would make the host wait."""

    def __init__(self, device):
        super().__init__()
        self.device, self.sizes, self.held, self.peak, self.waits, self.paused = device, {}, 0, 0, [], False
        self.launches, self.collectives = 0, []

    def launch(self, *_, **__):
        self.launches += 1

    def note(self, key, size):
        self.held += size - self.sizes.get(key, 0)
        self.sizes[key], self.peak = size, max(self.peak, self.held)

    def forget(self, key):
        self.held -= self.sizes.pop(key)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "c10d":
            self.collectives.append(
                (operator.__name__, [each.shape for each in tree_leaves(args) if torch.is_tensor(each)])
            )
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and not self.paused]
        is_new = any(
            tensor.device == self.device and id(tensor.untyped_storage()) not in self.sizes for tensor in outputs
        )
        if (is_new or operator._schema.is_mutable) and "empty" not in operator.__name__:
            self.launch()
        for storage in (tensor.untyped_storage() for tensor in outputs if tensor.device == self.device):
            if id(storage) not in self.sizes:
                weakref.finalize(storage, self.forget, id(storage))
            self.note(id(storage), storage.nbytes())
        if outputs and operator is torch.ops.aten._flash_attention_backward.default:
            self.peak = max(self.peak, self.held + flash_workspace(query=args[1], key=args[2], cu_seqlens=args[6]))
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


def efficient_attention(query, key, value, attn_mask=None, **options):
    """What CUDA gives heads that are too wide for our FlashAttention. A made-up device would get the quadratic one."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, attn_mask, True, **options)[0]


def solver_patches():
    """HQQ's own solver in fp16, as on CUDA, for two rounds a tensor. The weights come from a 16-bit file."""
    improves = cycle([True, False])
    yield patch.object(hqq_optimize, "float32", torch.float16)
    yield patch.object(torch, "tensor", partial(torch.full, ()))  # a constant would be made for real
    yield patch.object(FakeTensor, "__bool__", lambda tensor: next(improves))
    yield patch.object(RandomTensor, "read", lambda source, span: torch.empty(len(span), dtype=torch.bfloat16))
    yield patch.object(load, "_read_ahead", lambda pool, reads, depth: (read() for read in reads))


def own_steps(job, plan, world, count):
    loader = Loader(job.data.training, plan.batch_size, plan.rows_per_step, world.size, image_delivery="digest")
    if shape := job.objective.rollouts:  # every answer has the most tokens, and is trained
        answers = [Answer([7] * shape.max_new_tokens, [0.0] * shape.max_new_tokens, 1, 1)] * shape.answers
        groups = [(row[0].tokens[:, 0].tolist(), answers) for row in next(loader.epoch()).rows]
        limits = Limits(plan.policy.max_tokens, plan.max_documents)
        step = split_answers(groups, replace(loader, shares_prefixes=True), limits)[world.rank]
        return [replace(step, micro_batches=step.micro_batches[:size]) for size in (1, 2)]
    return [loader.split_step(rows)[world.rank] for rows in islice(loader.endless(0), count)]


def watch_steps(config, world, answer_context=None):
    job = set_up_job(config, world)
    spec, machine = job.spec, Machine(world.size, world.size, 2**50, int((config.gpu_memory or 999) * GIB))
    machine = replace(machine, host_memory=int(config.host_memory * GIB)) if config.host_memory else machine
    answering = Answering(Demand(answer_context, 64), probe_cache_mode(spec)) if answer_context else job.answering
    plan = Planner(spec, job.objective, answering).plan(job.plan, job.workload, machine)
    on_a_gpu = gpu_kernels(triton=False)
    kernels = with_fake_groups(on_a_gpu, False) if config.kernels == "torch" else triton_kernels(world.device)
    if config.kernels != "torch":  # fla's own allocations are not traced
        kernels = replace(kernels, delta_rule=gpu_kernels(triton=True).delta_rule)
    watcher, events = Watcher(world.device), []
    with ExitStack() as stack:
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        steps = own_steps(job, plan, world, 2)
        with patch("torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT", 0):  # as below, for Gemma's scalar buffers
            model = assemble(spec, build_meta_model(spec))
        model.image_feeder = ImageFeeder.of_blank_images(spec, world.device)
        model.use_kernels(replace(kernels, rms_norm=on_a_gpu.rms_norm, flash_attention=True, flash_sinks=True))
        no_launch = patch.object(JITFunction, "run", watcher.launch)
        sdpa = patch("fsdpqlora.model.hf.attention.scaled_dot_product_attention", efficient_attention)
        for each in (watcher, no_launch, sdpa, *watcher.patches()):
            stack.enter_context(each)
        for each in () if answering else event_patches(model, events):
            stack.enter_context(each)
        with ExitStack() as loading:  # only HQQ's loading can be the peak
            for each in solver_patches():
                loading.enter_context(each)
            # Or a tensor of one value, as INT8's calibration has, would be copied to the device for real.
            loading.enter_context(patch("torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT", 0))
            parallelize_and_load(model, plan.policy, world, load="hqq" in config.train_type)
        train_step = TrainStep(model, job.objective, job.optimizer, world)
        for step in steps:  # the second has the optimizer's state beside it
            del events[:], watcher.waits[:], watcher.collectives[:]
            watcher.launches = 0
            # On real tensors the norm is one launch for all gradients, and on fake ones a launch for each.
            with patch("fsdpqlora.training.step.get_total_norm", lambda _: torch.zeros((), device=world.device)):
                train_step.accumulate_gradients(1, step)
            launches = watcher.launches
            train_step.update(lr=1e-3, gradient_factor=0.5)
            model.module.zero_grad()
        if answering:
            training = {"traced": watcher.peak, "planned": plan.needs.gpu}
            watcher.peak = 0
            stack.enter_context(patch("torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT", 0))
            groups = plan.rows_per_step if plan.answers_per_row else 0
            limits, context = plan.generation.limits, answering.demand.context
            answer_at_full_size(model, world, answering.mode, limits, context, watcher, groups)
            found = {"traced": watcher.peak, "planned": plan.generation.device, "fits": plan.fits, "training": training}
            return found | vars(plan.policy)
    planned = {name: size for name, size in plan.needs.gpu.items() if name not in ("allocator_pools", "cuda_context")}
    found = {"traced": watcher.peak, "planned": planned, "events": events, "waits": watcher.waits, "launches": launches}
    return found | vars(plan.policy) | {"collectives": watcher.collectives}


def efficient_masked_attention(query, key, value, attn_mask, scale):
    """CUDA turns the mask into a bias, and broadcasts it over the heads."""
    bias = torch.zeros_like(attn_mask, dtype=query.dtype).expand(*query.shape[:3], -1)
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, False, scale=scale)[0]


def without_reading(decoder, step):
    decoder.read_out(decoder.hidden_states(step), step.chunks)
    return [ChunkResult(5, [0.0]) if chunk.draw else ChunkResult(None, []) for chunk in step.chunks]


def answer_at_full_size(model, world, mode, limits, context, watcher, groups=0):
    """Answers a prompt that fills the context and scores its end, beside 62 sampled answers and with a full cache.

    With `groups`, it samples the last tokens of that many groups of answers, which all fill the context.
    """
    pool = kv_cache.KvCache.pool
    with (
        patch.object(kv_cache, "scaled_dot_product_attention", efficient_masked_attention),
        patch.object(kv_cache.KvCache, "pool", lambda cache, index, like, _: pool(cache, index, like, 2**30)),
        patch.object(generator, "Peers", partial(generator.Peers, assumed_load=world.size)),
        patch.object(Decoder, "run", without_reading),
        generator.Generator(model, world, mode, limits, []).leading() as scheduler,
    ):
        ids = [7] * (context - 2)
        requests = [Request(ids, 2), Request(ids, 0, labels=[-100] * (len(ids) - 1024) + ids[-1024:])]
        requests += [Request([number], 2, Sampling(1, top_p=0.9)) for number in range(62)]
        if groups:
            prompts = ([number * groups // limits.sequences] * len(ids) for number in range(limits.sequences))
            requests = [Request(prompt, 2, Sampling(1)) for prompt in prompts]
        longest, *_ = map(scheduler.add, requests)
        while scheduler.is_busy:
            del watcher.collectives[:], watcher.waits[:]
            scheduler.step()
    return longest.tokens


def watch_generation(config, world):
    spec, context = set_up_job(config, world).spec, config.context_length
    machine = Machine(world.size, world.size, int(config.host_memory * GIB), int(config.gpu_memory * GIB))
    mode = probe_cache_mode(spec)
    plan = plan_generation(spec, mode, Demand(context, 64, config.sharding_strategy), machine)
    watcher = Watcher(world.device)
    with ExitStack() as stack:
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(patch("torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT", 0))
        model = assemble(spec, build_meta_model(spec))
        model.freeze()
        model.use_kernels(replace(triton_kernels(world.device), rms_norm=gpu_kernels(triton=False).rms_norm))
        for each in (watcher, *watcher.patches(), patch.object(JITFunction, "run", watcher.launch)):
            stack.enter_context(each)
        parallelize_and_load(model, plan.policy, world, load=False)
        answer = answer_at_full_size(model, world, mode, plan.limits, context, watcher)
    found = {"traced": watcher.peak, "planned": plan.device, "fits": plan.fits, "answer": answer}
    return found | vars(plan.policy) | {"collectives": watcher.collectives, "waits": watcher.waits}
