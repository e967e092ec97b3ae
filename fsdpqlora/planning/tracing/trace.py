"""Runs a micro-batch through the proxy model on fake tensors, to count each kind of layer's memory and work."""

import logging
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from fsdpqlora.data.batch import worst_case_batch
from fsdpqlora.errors import first_line
from fsdpqlora.kernels.dispatch import TORCH_KERNELS, Kernels
from fsdpqlora.kernels.fake import gpu_kernels, with_fake_groups
from fsdpqlora.model.experts.exchange import TokenExchange
from fsdpqlora.model.experts.in_place import USUAL_LOAD
from fsdpqlora.model.experts.layer import Experts
from fsdpqlora.model.images.inputs import ImageFeeder
from fsdpqlora.model.lm_head import CHUNK_BYTES
from fsdpqlora.model.parallel.fsdp import allocate
from fsdpqlora.model.parallel.host_memory import HOST
from fsdpqlora.model.parallel.streams import before_backward
from fsdpqlora.model.quantization.int8 import int8_matmuls
from fsdpqlora.objectives.base import Objective
from fsdpqlora.planning.tracing.op_counter import OpCounter, PhaseStats
from fsdpqlora.planning.tracing.proxy_model import ProxyModel
from fsdpqlora.system.logging import log


@dataclass(frozen=True)
class LayerTrace:
    forward: PhaseStats
    recompute: PhaseStats  # the forward pass up to the last tensor that it saves, where gradient checkpointing stops
    backward: PhaseStats
    kept: int  # bytes kept from the forward to the backward pass, including the layer's input
    no_grad_peak: int  # the peak bytes of a forward pass that saves nothing


@dataclass(frozen=True)
class Trace:
    tokens: int
    hidden: int  # the bytes that pass from layer to layer
    start: PhaseStats  # up to the first layer
    layers: dict[int, LayerTrace]
    loss: PhaseStats  # from the last layer's output to its gradient
    end: PhaseStats  # the embedding's backward pass


class TraceInputs(NamedTuple):
    tokens: int
    longest: int  # the tokens in the longest sequence
    documents: int
    slice_tokens: int
    shares_prefixes: bool
    on_gpu: bool
    triton: bool
    has_bf16: bool
    expert_shards: int = 1


@dataclass(frozen=True, kw_only=True)
class _CountedExchange(TokenExchange):
    counter: OpCounter

    def all_gather_into(self, gathered: Tensor, own: Tensor) -> None:
        self.counter.count_exchange(gathered.nbytes - own.nbytes)

    def reduce_scatter_into(self, own: Tensor, gathered: Tensor) -> None:
        self.counter.count_exchange(gathered.nbytes - own.nbytes)


class Tracer:
    def __init__(self, proxy: ProxyModel, objective: Objective) -> None:
        self._proxy = proxy
        self._objective = objective
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._counter = OpCounter(0, 0)
        self._inputs: dict[int, tuple[int, Callable[[], object]]] = {}
        self._output: Any = None
        self._recomputes: dict[int, PhaseStats] = {}
        model = proxy.model
        dtype = proxy.spec.precision.frozen
        adapters = {weight for block in model.blocks for weight in block.adapters.parameters()}

        def fake(weight: nn.Parameter) -> Tensor:
            is_cast_by_fsdp = weight.requires_grad and weight not in adapters
            return torch.empty(weight.shape, dtype=dtype if is_cast_by_fsdp else weight.dtype)

        with self._mode:
            allocate(model.module, fake)
        model.module.aux_loss_coef = 0  # the layers that are left out would give no router logits
        for int8 in int8_matmuls(model.module):
            int8.is_enabled = True
        for index, block in enumerate(model.blocks):
            if index in proxy.blocks:
                block.forward = partial(self._run_layer, index, block.forward)  # type: ignore[method-assign]
                before_backward(block, lambda index=index: self._counter.begin(("backward", index)))  # type: ignore[misc]
            else:
                block.forward = lambda *args, **kwargs: self._output  # type: ignore[method-assign]

    def trace(self, inputs: TraceInputs) -> Trace:
        kernels = gpu_kernels(inputs.triton, inputs.has_bf16) if inputs.on_gpu else TORCH_KERNELS
        self._proxy.model.use_slices(inputs.slice_tokens)
        logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)  # it prints an error before raising it
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._trace(inputs, kernels)
        except Exception as error:  # the model's code reads tensor values, or loops over the tokens
            log.debug(f"The trace failed: {first_line(error)}", exc_info=True)
            log.warning("This architecture's activations cannot be traced, so the plan only estimates them roughly.")
            return _guess(self._proxy, inputs.tokens)

    def _trace(self, inputs: TraceInputs, kernels: Kernels) -> Trace:
        model = self._proxy.model
        counter = OpCounter(inputs.longest, inputs.documents)
        self._counter = counter
        for experts in model.experts:
            if experts.exchange:  # the usual load fills a slice, and so needs as much memory as any load
                experts.exchange = _CountedExchange(None, 0, experts.exchange.size, USUAL_LOAD, counter=counter)
        objective = self._objective
        spec = self._proxy.spec
        image_tokens = spec.images.most_tokens if spec.images else 0
        largest = worst_case_batch(inputs.tokens, inputs.longest, 2, 1, inputs.shares_prefixes, image_tokens)
        step = objective.dummy_step([largest])
        on_host = step.micro_batches[0]
        feeder = ImageFeeder.of_blank_images(spec, HOST)
        batch = on_host.map(torch.tensor)
        kernels = replace(kernels, dequantize=counter.dequantizing(kernels.dequantize))
        has_triton_dot = kernels.name == "triton" and kernels.try_dropped is not None
        kernels = counter.with_counted_groups(with_fake_groups(kernels, has_triton_dot))
        if spec.precision.compute == torch.float32:
            kernels = replace(kernels, delta_rule=None)
        int8_weight = counter.weight_only(kernels.int8_weight)
        int8_matmul = counter.on_int8_cores(kernels.int8_matmul)
        model.use_kernels(replace(kernels, fused_int8_weight=int8_weight, int8_matmul=int8_matmul))
        model.module.train().zero_grad()
        with self._mode, counter:
            batch = batch.map(torch.clone)
            images = feeder.for_batch(on_host, model.module.supports_varlen)[1] if feeder else []
            with spec.precision.casting(HOST):
                logprobs = model.module(batch, objective.weighs_targets_equally, images).logprobs
            loss = objective.loss(logprobs, batch, step).total
            del batch, images, logprobs
            self._output = None
            dropped = {kind: size if alive() is None else 0 for kind, (size, alive) in self._inputs.items()}
            loss.backward()
        counter.begin("afterwards")
        found = counter.phases
        layers = {}
        for kind in self._proxy.blocks:
            forward = found["forward", kind]
            kept = forward.change - dropped[kind]
            no_grad_peak = found["no_grad_peak", kind].rise
            layers[kind] = LayerTrace(forward, self._recomputes[kind], found["backward", kind], kept, no_grad_peak)
        hidden = max(size for size, _ in self._inputs.values())
        return Trace(inputs.tokens, hidden, found["start"], layers, found["loss"], found["end"])

    def _run_layer(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden, *rest = args or [kwargs.pop("hidden_states")]
        if index == 0:
            self._counter.begin("between")
            # The first layer also represents later layers, whose input needs a gradient.
            hidden = hidden + hidden.new_zeros((), requires_grad=True)
            hidden.register_hook(lambda gradient: self._counter.begin("end"))
        self._inputs[index] = hidden.nbytes, weakref.ref(hidden.untyped_storage())
        self._counter.begin(("no_grad_peak", index))
        with torch.no_grad():
            forward(hidden, *rest, **kwargs)
        self._counter.begin(("forward", index))
        self._recomputes[index] = PhaseStats()

        def note(saved: Tensor) -> Tensor:
            self._recomputes[index] = self._counter.so_far()
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            self._output = forward(hidden, *rest, **kwargs)
        self._counter.begin("loss" if index == max(self._proxy.blocks) else "between")
        assert isinstance(tree_leaves(self._output)[0], Tensor)
        return self._output


def _guess(proxy: ProxyModel, tokens: int) -> Trace:
    """Estimates a trace from the sizes of the matrices alone."""
    size = proxy.spec.precision.frozen.itemsize
    layers = {}
    for kind, block in proxy.blocks.items():
        weights = block.layer.named_parameters()
        shapes = [weight.shape[-2:] for name, weight in weights if weight.ndim > 1 and "codes" not in name]
        for module in block.layer.modules():
            if hasattr(module, "codes"):
                shapes.append(module.shape[-2:])
            if isinstance(module, Experts):
                shapes += 7 * list(module.layout.shapes.values())  # a token visits several experts
        kept = 2 * tokens * size * sum(map(sum, shapes))
        values = [rows * columns for rows, columns in shapes] or [0]
        work = PhaseStats(kept + 8 * max(values), kept, flops=2 * tokens * sum(values), traffic=4 * kept, operators=100)
        layers[kind] = LayerTrace(work, work, replace(work, rise=kept // 2 + 8 * max(values)), kept, work.rise)
    hidden = tokens * size * proxy.spec.pretrained.hidden_size
    logits = min(CHUNK_BYTES, tokens * size * proxy.spec.pretrained.vocab_size)
    loss = PhaseStats(4 * (logits + hidden))
    return Trace(tokens, hidden, PhaseStats(hidden, hidden), layers, loss, PhaseStats(hidden))
