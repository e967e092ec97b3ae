"""Finds how an architecture can be cached, by trying each way on a tiny copy against a pass over the whole text."""

from itertools import pairwise

import torch

from fsdpqlora.errors import first_line
from fsdpqlora.generation.caches.kv_cache import KvCache
from fsdpqlora.generation.caches.mode import CacheMode
from fsdpqlora.generation.caches.recurrent import find_mixers
from fsdpqlora.generation.decoder import Decoder
from fsdpqlora.generation.peers import ALONE
from fsdpqlora.generation.step import Chunk, Step
from fsdpqlora.model.causal_lm import CausalLM
from fsdpqlora.model.parallel.host_memory import HOST
from fsdpqlora.model.probe import TOLERANCE, UNSTABLE_TOLERANCE_FACTOR, differ, tiny_copies
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.system.logging import log

TEXTS = [[5, 9, 3, 7, 4, 8, 6, 2, 9, 3, 7], [5, 9, 8, 2, 6]]  # the first is longer than the tiny copy's sliding window
# Where each text is cut into the chunks of three steps.
WITH_CHUNKS = [[0, 5, 10, 11], [0, 1, 4, 5]]
WITHOUT_CHUNKS = [[0, 9, 10, 11], [0, 3, 4, 5]]
WHOLE = [[0, 11], [0, 5]]
UNCACHED = CacheMode("none", takes_chunks=False)


def probe_cache_mode(spec: ModelSpec) -> CacheMode:
    with tiny_copies(spec.pretrained.hf_config, spec.config) as tiny, torch.no_grad():
        module = tiny.patched(spec.probe.attention)
        # With its own cache, a model also uses its own attention, which would keep an image's tokens causal.
        modes = (
            [] if spec.images and spec.images.rules.bidirectional else [CacheMode("own", True), CacheMode("own", False)]
        )
        if module.supports_varlen:
            modes = [CacheMode("paged", True, not find_mixers(module)), CacheMode("paged", False), *modes]
        expected = _logits(module, UNCACHED, WHOLE)
        for mode in modes:
            try:
                actual = _logits(module, mode, WITH_CHUNKS if mode.takes_chunks else WITHOUT_CHUNKS)
                if not differ(actual, expected, UNSTABLE_TOLERANCE_FACTOR * TOLERANCE):
                    return mode
            except Exception as error:  # whatever the model's code raises
                log.debug(f"Generating by {mode}: {first_line(error)}")
    return UNCACHED


def _logits(module: CausalLM, mode: CacheMode, cuts: list[list[int]]) -> torch.Tensor:
    decoder = Decoder(module, mode, KvCache(len(TEXTS), ALONE, HOST))
    parts: list[list[torch.Tensor]] = [[] for _ in TEXTS]
    with decoder.attached():
        for spans in zip(*map(pairwise, cuts), strict=True):
            chunks = [
                Chunk(number, start, text[start:stop], len(text), pages=[number])
                for number, (text, (start, stop)) in enumerate(zip(TEXTS, spans, strict=True))
            ]
            hidden = decoder.hidden_states(Step(chunks, live=set(range(len(TEXTS)))))
            assert hidden is not None
            for own, part in zip(parts, hidden.split([len(chunk.tokens) for chunk in chunks]), strict=True):
                own.append(part)
    return module.head(torch.cat([part for own in parts for part in own]))
