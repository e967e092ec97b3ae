"""Runs a micro-batch through the sample on fake tensors, to see what each kind of layer keeps and does."""

import logging
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from ..console import log
from ..data.loader import filler_batch
from ..errors import first_line
from ..kernels.dispatch import Kernels
from ..model.loss import CHUNK_BYTES
from ..model.shard import allocate
from ..model.transfer import HOST, before_backward
from .meter import Meter, Stretch
from .sample import Sample
from .stand_ins import fix_routing


@dataclass(frozen=True)
class LayerTrace:
    forward: Stretch
    backward: Stretch
    kept: int  # from the one pass to the other, with its input
    passing: int  # the highest that the forward pass rises if it keeps nothing


@dataclass(frozen=True)
class Trace:
    tokens: int
    hidden: int  # the bytes that pass from layer to layer
    start: Stretch  # up to the first layer
    layers: dict[int, LayerTrace]
    loss: Stretch  # from the last layer's output to its gradient
    end: Stretch  # the embedding's backward pass


class Tracer:
    def __init__(self, sample: Sample) -> None:
        self._sample, self._mode, self._meter = sample, FakeTensorMode(allow_non_fake_inputs=True), Meter(0)
        self._inputs: dict[int, tuple[int, Callable[[], object]]] = {}
        self._output: Any = None
        model, dtype = sample.model, sample.blueprint.precision.frozen
        adapters = {weight for block in model.blocks for weight in block.adapters.parameters()}

        def fake(weight: nn.Parameter) -> Tensor:
            is_cast_by_fsdp = weight.requires_grad and weight not in adapters
            return torch.empty(weight.shape, dtype=dtype if is_cast_by_fsdp else weight.dtype)

        with self._mode:
            allocate(model.loss, fake)
        fix_routing(model.loss)
        for index, block in enumerate(model.blocks):
            if index in sample.blocks:
                block.forward = partial(self._run_layer, index, block.forward)  # type: ignore[method-assign]
                before_backward(block, lambda index=index: self._meter.begin(("backward", index)))  # type: ignore[misc]
            else:
                block.forward = lambda *args, **kwargs: self._output  # type: ignore[method-assign]

    def trace(self, tokens: int, longest: int, kernels: Kernels) -> Trace:
        logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)  # it prints an error before raising it
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._trace(tokens, longest, kernels)
        except Exception as error:  # code that looks at values, or loops over the tokens
            log.debug(f"The trace failed: {first_line(error)}", exc_info=True)
            log.warning("This family's activations cannot be traced, so the plan's figure for them is a rough one.")
            return _guess(self._sample, tokens)

    def _trace(self, tokens: int, longest: int, kernels: Kernels) -> Trace:
        model, meter = self._sample.model, Meter(longest)
        self._meter, batch = meter, filler_batch(tokens, longest, vocabulary=2)
        model.use(replace(kernels, dequantize=meter.dequantizing(kernels.dequantize)))
        model.loss.train().zero_grad()
        tensors = batch.tensors()
        with self._mode, meter:
            with self._sample.blueprint.precision.casting(HOST):
                loss = model.loss(batch.lengths, *(tensor.clone() for tensor in tensors))
            self._output = None
            dropped = {kind: size * (alive() is None) for kind, (size, alive) in self._inputs.items()}
            loss.backward()
        meter.begin("afterwards")
        found, layers = meter.stretches, {}
        for kind in self._sample.blocks:
            forward = found["forward", kind]
            kept, passing = forward.change - dropped[kind], found["passing", kind].rise
            layers[kind] = LayerTrace(forward, found["backward", kind], kept, passing)
        hidden = max(size for size, _ in self._inputs.values())
        return Trace(tokens, hidden, found["start"], layers, found["loss"], found["end"])

    def _run_layer(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden, *rest = args or [kwargs.pop("hidden_states")]
        if index == 0:
            self._meter.begin("between")
            # It stands for later layers too, whose input has a gradient.
            hidden = hidden + hidden.new_zeros((), requires_grad=True)
            hidden.register_hook(lambda gradient: self._meter.begin("end"))
        self._inputs[index] = hidden.nbytes, weakref.ref(hidden.untyped_storage())
        self._meter.begin(("passing", index))
        with torch.no_grad():
            forward(hidden, *rest, **kwargs)
        self._meter.begin(("forward", index))
        self._output = forward(hidden, *rest, **kwargs)
        self._meter.begin("loss" if index == max(self._sample.blocks) else "between")
        assert isinstance(tree_leaves(self._output)[0], Tensor)
        return self._output


def _guess(sample: Sample, tokens: int) -> Trace:
    """From the sizes of the matrices alone."""
    size, layers = sample.blueprint.precision.frozen.itemsize, {}
    for kind, block in sample.blocks.items():
        shapes = [module.shape for module in block.layer.modules() if hasattr(module, "codes")]
        shapes += [
            weight.shape[-2:]
            for name, weight in block.layer.named_parameters()
            if weight.ndim > 1 and "codes" not in name
        ]
        shapes = sorted(shapes, key=sum)[-32:]  # no token reaches all of a mixture's experts
        kept = 2 * tokens * size * sum(map(sum, shapes))
        values = [rows * columns for rows, columns in shapes] or [0]
        work = Stretch(kept + 8 * max(values), kept, flops=2 * tokens * sum(values), traffic=4 * kept, operators=100)
        layers[kind] = LayerTrace(work, replace(work, rise=kept // 2 + 8 * max(values)), kept, work.rise)
    hidden = tokens * size * sample.blueprint.pretrained.width
    logits = min(CHUNK_BYTES, tokens * size * sample.blueprint.pretrained.vocabulary)
    return Trace(tokens, hidden, Stretch(hidden, hidden), layers, Stretch(4 * (logits + hidden)), Stretch(hidden))
