"""Runs a step's chunks through the model, and holds their caches. Every rank of a replica runs the same step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from fsdpqlora.generation.caches.kv_cache import KvCache, PagedAttention
from fsdpqlora.generation.caches.mode import CacheMode
from fsdpqlora.generation.caches.recurrent import CACHE_NAMES, CachedMixer, find_mixers
from fsdpqlora.generation.sampling import sample
from fsdpqlora.generation.step import Chunk, ChunkResult, Step, layout_of, to_device
from fsdpqlora.generation.swaps import Swaps
from fsdpqlora.model.causal_lm import CausalLM
from fsdpqlora.model.context import ForwardContext
from fsdpqlora.model.images.inputs import ImageFeeder
from fsdpqlora.model.slicing import joined


class Decoder:
    def __init__(self, module: CausalLM, mode: CacheMode, kv_cache: KvCache, feeder: ImageFeeder | None = None) -> None:
        self.kv_cache = kv_cache
        self.caches: dict[int, Any] = {}  # transformers' cache of each sequence, if the model needs one
        self._module = module
        self._mode = mode
        self._feeder = feeder
        self._mixers: list[CachedMixer] = []
        self._cache_name = ""
        self._on_device = partial(to_device, device=kv_cache.device)

    @contextmanager
    def attached(self) -> Iterator[None]:
        with Swaps() as swaps:
            if self._mode.kind == "paged":
                mixers = find_mixers(self._module)
                self._mixers = list(map(CachedMixer, mixers))
                for mixer, forward in zip(mixers, self._mixers, strict=True):
                    swaps.attribute(mixer, "forward", forward)
            elif self._mode.kind == "own" and self._module.supports_varlen:
                swaps.enter_context(self._module.using_attention("eager"))
            yield

    def clear(self) -> None:
        self.kv_cache.clear()
        self.caches = {}
        self._mixers = []

    def run(self, step: Step) -> list[ChunkResult]:
        """Returns each chunk's result. Reading them is the step's only wait for the device, unless it has experts."""
        if (hidden := self.hidden_states(step)) is None:
            return []
        tokens, drawn, scored = (iter(each.tolist()) for each in self.read_out(hidden, step.chunks))
        return [
            ChunkResult(next(tokens), [next(drawn)])
            if chunk.draw
            else ChunkResult(None, [next(scored) for _ in chunk.targets])
            for chunk in step.chunks
        ]

    def hidden_states(self, step: Step) -> Tensor | None:
        """Returns [tokens, hidden_size] for all chunks end to end."""
        restarted = {chunk.sequence for chunk in step.chunks if not chunk.start}
        self.caches = {number: self.caches[number] for number in self.caches.keys() & step.live - restarted}
        if not step.chunks:
            return None
        if self._mode.kind != "paged":
            return joined([self._one_sequence(chunk) for chunk in step.chunks])
        if self._mixers:
            self.caches |= {number: DynamicCache(config=self._module.text_config) for number in restarted}
            with_caches = [(chunk, self.caches[chunk.sequence]) for chunk in step.chunks]
            for mixer in self._mixers:
                mixer.step = with_caches
        context = self._context(step.chunks, PagedAttention(self.kv_cache, step.chunks))
        return self._module.decode(context)[0][0]

    def read_out(self, hidden: Tensor, chunks: list[Chunk]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the drawn tokens, their log-probabilities, and the log-probabilities of the targets."""
        head = self._module.head
        placed = list(zip(chunks, accumulate((len(chunk.tokens) for chunk in chunks), initial=0), strict=False))
        tokens = drawn = scored = torch.empty(0)
        if draws := [chunk.draw for chunk in chunks if chunk.draw]:
            last_rows = self._on_device([row + len(chunk.tokens) - 1 for chunk, row in placed if chunk.draw])
            tokens, drawn = sample(head(hidden.index_select(0, last_rows)), draws)
        if pairs := [(row + index, target) for chunk, row in placed for index, target in chunk.targets]:
            rows, targets = map(self._on_device, zip(*pairs, strict=True))
            scored = head.logprobs(hidden.index_select(0, rows), targets, uniform_grad=False)
        return tokens, drawn, scored

    def _one_sequence(self, chunk: Chunk) -> Tensor:
        context = self._context([chunk])
        if self._mode.kind == "none":
            return self._module.decode(context)[0][0]
        cache = {self._cache_name: self.caches[chunk.sequence]} if chunk.start else {}
        outputs = self._module.call_decoder(context, use_cache=True, **cache)
        self._cache_name = next(name for name in CACHE_NAMES if outputs.get(name) is not None)
        self.caches[chunk.sequence] = outputs[self._cache_name]
        return outputs[0][0]

    def _context(self, chunks: list[Chunk], attention: PagedAttention | None = None) -> ForwardContext:
        ids = np.concatenate([chunk.tokens for chunk in chunks])
        images = None
        if layout := layout_of(chunks):
            assert self._feeder
            ids = self._feeder.embeddable(ids)
            images = self._feeder.inputs(layout)
            if not attention:  # the chunk is a whole sequence, or else its images are causal
                images = replace(images, spans=tuple((0, run.start, run.stop) for run in layout.runs()))
        input_ids = self._on_device(ids)
        return ForwardContext(
            seq_lens=tuple(len(chunk.tokens) for chunk in chunks),
            input_ids=input_ids,
            position_ids=self._on_device(np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in chunks])),
            host_input_ids=ids,
            input_version=input_ids._version,
            kernels=self._module.kernels,
            images=images,
            starts=tuple(chunk.start for chunk in chunks),
            text_lens=tuple(chunk.text_len for chunk in chunks),
            cached_attention=attention,
        )
