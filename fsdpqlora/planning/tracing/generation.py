"""Runs the generator's steps through the proxy model on fake tensors, to count their memory and work."""

import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from fsdpqlora.errors import first_line
from fsdpqlora.generation.caches.kv_cache import MAX_GATHERED_BYTES, MAX_SCORES, KvCache
from fsdpqlora.generation.caches.mode import CacheMode
from fsdpqlora.generation.caches.recurrent import find_mixers, states_of
from fsdpqlora.generation.decoder import Decoder
from fsdpqlora.generation.peers import Peers
from fsdpqlora.generation.request import Sampling
from fsdpqlora.generation.shards.switch import on_shards
from fsdpqlora.generation.step import PAGE_TOKENS, Chunk, Draw, Step
from fsdpqlora.kernels.fake import gpu_kernels, with_fake_groups
from fsdpqlora.model.lm_head import CHUNK_BYTES
from fsdpqlora.model.parallel.fsdp import allocate
from fsdpqlora.model.parallel.host_memory import HOST
from fsdpqlora.planning.tracing.op_counter import OpCounter
from fsdpqlora.planning.tracing.proxy_model import ProxyModel
from fsdpqlora.system.logging import log

MAX_TRACED_CONTEXT = 8192
COSTLIEST_DRAW = Draw(Sampling(temperature=1, top_p=0.9), 0.5, [])


class StepShape(NamedTuple):
    sequences: int
    context: int
    step_tokens: int
    shards: int


@dataclass(frozen=True)
class GenerationTrace:
    """Holds one rank's figures, for all layers."""

    token_bytes: int  # of the KV cache
    layer_token_bytes: int  # of the layer with the largest keys and values
    state_bytes: int  # of one sequence's recurrent states
    working: int
    operators: int  # in a pass that decodes
    exchanged: int  # the bytes that the rank receives for each token


@dataclass(frozen=True, kw_only=True)
class _CountedPeers(Peers):
    counter: OpCounter

    def all_gather_into(self, gathered: Tensor, own: Tensor) -> None:
        self.counter.count_exchange(gathered.nbytes - own.nbytes)

    def all_reduce(self, tensor: Tensor) -> None:
        self.counter.count_exchange(2 * tensor.nbytes * (self.size - 1) // self.size)


def trace_generation(proxy: ProxyModel, mode: CacheMode, shape: StepShape, has_bf16: bool) -> GenerationTrace:
    """Traces a GPU's kernels. It gives the proxy fake weights, so each proxy can be traced once."""
    if mode.kind == "paged" and mode.takes_chunks:
        logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)  # it prints an error before raising it
        try:
            with warnings.catch_warnings(action="ignore"), FakeTensorMode(allow_non_fake_inputs=True):
                return _Tracer(proxy, mode, shape).trace(has_bf16)
        except Exception as error:  # the model's code reads tensor values, or loops over the tokens
            log.debug(f"The trace of generation failed: {first_line(error)}", exc_info=True)
    return estimate_generation(proxy, mode, shape)


class _Tracer:
    def __init__(self, proxy: ProxyModel, mode: CacheMode, shape: StepShape) -> None:
        self._proxy = proxy
        self._shape = shape
        # Once a call of attention has its most scores, a longer context adds only the keys that it gathers.
        self._context = max(shape.step_tokens + 1, min(MAX_SCORES // shape.step_tokens, MAX_TRACED_CONTEXT))
        self._pages = list(range(math.ceil(self._context / PAGE_TOKENS)))
        self._counter = OpCounter(0, 0)
        # Every token may choose this rank's experts.
        self._peers = _CountedPeers(None, 0, shape.shards, assumed_load=shape.shards, counter=self._counter)
        self._decoder = Decoder(proxy.model.module, mode, KvCache(len(self._pages), self._peers, HOST))
        self._token_bytes: dict[int, int] = {}
        self._pass = ""
        self._output: Any = None

    def trace(self, has_bf16: bool) -> GenerationTrace:
        proxy = self._proxy
        model = proxy.model
        shape = self._shape
        allocate(model.module, lambda weight: torch.empty(weight.shape, dtype=weight.dtype))
        model.use_kernels(with_fake_groups(gpu_kernels(True, has_bf16), has_bf16))
        for index, block in enumerate(model.blocks):
            run = partial(self._run_layer, index, block.forward)
            block.forward = run if index in proxy.blocks else lambda *args, **kwargs: self._output  # type: ignore[method-assign]
        casting = proxy.spec.precision.casting(HOST)
        with on_shards(model, self._peers, HOST), self._decoder.attached(), torch.no_grad(), casting:
            self._run("warm-up", [Chunk(0, 0, [0, 0], 2, self._pages)])  # it allocates the caches
            cache = self._decoder.caches.get(0)
            self._decoder.caches = dict.fromkeys(range(shape.sequences), cache) if cache else {}
            tokens = [0] * shape.step_tokens
            targets = list(enumerate(tokens))
            with self._counter:
                start = self._context - len(tokens)
                self._run("prefill", [Chunk(0, start, tokens, self._context, self._pages, targets=targets)])
                self._run("decode", [Chunk(each, 2, [0], 3, [0], COSTLIEST_DRAW) for each in range(shape.sequences)])
        phases = self._counter.phases
        decoding = [phases["decode", kind] for kind in (*proxy.kinds, "outside")]
        hidden = shape.step_tokens * proxy.spec.pretrained.hidden_size * proxy.spec.precision.frozen.itemsize
        # A step may both prefill and decode, and the decoder holds its embeddings beside a layer's input.
        peaks = [max(phases[name, kind].rise for kind in (*proxy.blocks, "outside")) for name in ("prefill", "decode")]
        return GenerationTrace(
            token_bytes=sum(self._token_bytes[kind] for kind in proxy.kinds),
            layer_token_bytes=max(self._token_bytes.values()),
            state_bytes=sum(each.nbytes for kind in proxy.kinds if cache for each in states_of(cache.layers[kind])),
            working=max(peaks) + 3 * hidden + MAX_GATHERED_BYTES,
            operators=sum(phase.operators for phase in decoding),
            exchanged=sum(phase.exchanged for phase in decoding) // shape.sequences,
        )

    def _run(self, name: str, chunks: list[Chunk]) -> None:
        self._pass = name
        self._counter.begin((name, "outside"))
        hidden = self._decoder.hidden_states(Step(chunks, set(range(self._shape.sequences))))
        self._output = None
        assert hidden is not None
        self._decoder.read_out(hidden, chunks)

    def _run_layer(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self._decoder.kv_cache.token_bytes
        self._counter.begin((self._pass, index))
        self._output = forward(*args, **kwargs)
        self._counter.begin((self._pass, "outside"))
        self._token_bytes.setdefault(index, self._decoder.kv_cache.token_bytes - before)
        return self._output


def estimate_generation(proxy: ProxyModel, mode: CacheMode, shape: StepShape) -> GenerationTrace:
    """Estimates a trace generously, from the model's sizes alone."""
    spec = proxy.spec
    config = spec.pretrained.hf_config.get_text_config()
    hidden = spec.pretrained.hidden_size
    size = spec.precision.frozen.itemsize
    heads = _whole_number(config, "num_attention_heads", 1)
    head_dim = max(_whole_number(config, name, hidden // heads) for name in ("head_dim", "qk_head_dim"))
    key_heads = math.ceil(
        _whole_number(config, "num_key_value_heads", heads) / (shape.shards if mode.kind == "paged" else 1)
    )
    layer_token_bytes = 2 * key_heads * head_dim * size
    tokens = shape.step_tokens if mode.takes_chunks else max(shape.step_tokens, shape.context)
    scores = MAX_SCORES if mode.kind == "paged" else min(tokens, shape.context) * shape.context
    widths = [getattr(module, "out_features", 0) for block in proxy.blocks.values() for module in block.modules()]
    widest = max(8 * hidden, *widths)
    logits = (
        min(CHUNK_BYTES, tokens * size * spec.pretrained.vocab_size) + 8 * shape.sequences * spec.pretrained.vocab_size
    )
    mixers = sum(len(find_mixers(proxy.blocks[kind])) for kind in proxy.kinds)
    return GenerationTrace(
        token_bytes=0 if mode.kind == "none" else layer_token_bytes * len(proxy.kinds),
        layer_token_bytes=layer_token_bytes,
        state_bytes=mixers * 2048 * hidden,
        working=max(size * widest * (6 * tokens + 2 * hidden) + 12 * heads * scores, 4 * logits),
        operators=80 * len(proxy.kinds),
        exchanged=size * (4 * hidden + 2 * widest) * len(proxy.kinds) * (shape.shards - 1) // shape.shards,
    )


def _whole_number(config: Any, name: str, default: int) -> int:
    value = vars(config).get(config.attribute_map.get(name, name))
    return value if type(value) is int and value > 0 else default
