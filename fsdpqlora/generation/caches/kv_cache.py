"""Stores keys and values in pages, and attends to them. Each rank holds and computes its own key heads."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fsdpqlora.generation.peers import Peers
from fsdpqlora.generation.step import PAGE_TOKENS, Chunk, to_device
from fsdpqlora.model.hf.attention import BACKENDS, Scoring, attend_by_scores
from fsdpqlora.model.slicing import joined

# These two bound attention's working memory, unless a single sequence's keys are larger.
MAX_SCORES = 2**20  # of one head in one call
MAX_GATHERED_BYTES = 2**27
MIN_FILL = 0.5  # the least share of a padded call's scores that a sequence must need


class KvCache:
    """Holds [pages, PAGE_TOKENS, heads, head_dim] for the keys and the values of each call of attention in a pass."""

    def __init__(self, max_pages: int, peers: Peers, device: torch.device) -> None:
        self.peers = peers
        self.device = device
        self._max_pages = max_pages
        self._pools: list[Tensor] = []

    @property
    def token_bytes(self) -> int:
        return sum(math.prod(pool.shape[2:]) * pool.itemsize for pool in self._pools)

    def clear(self) -> None:
        self._pools = []

    def pool(self, index: int, like: Tensor, pages: int) -> Tensor:
        """Returns a pool of at least `pages` for states like [tokens, heads, head_dim]. It grows as it is needed."""
        if index == len(self._pools):
            self._pools.append(like.new_empty(0, PAGE_TOKENS, *like.shape[1:]))
        if len(old := self._pools[index]) < pages:
            self._pools[index] = old.new_empty(min(self._max_pages, max(pages, 2 * len(old))), *old.shape[1:])
            self._pools[index][: len(old)] = old
        return self._pools[index]


class _Block(NamedTuple):
    """Holds consecutive queries of one sequence."""

    rows: range  # among the step's tokens
    position: int  # of the first query, counted from the first of the pages
    pages: list[int]
    ahead: np.ndarray  # how many later tokens each query sees

    @property
    def keys(self) -> int:
        return len(self.pages) * PAGE_TOKENS


class _Batch(NamedTuple):
    """Holds blocks that are padded to one shape. A padding query repeats the last one."""

    rows: Tensor  # [blocks, queries]
    positions: Tensor  # [blocks, queries]
    last_visible: Tensor  # [blocks, queries]
    pages: Tensor  # [blocks, pages]


class PagedAttention:
    """Attends for one step. All layers with the same window share its index tensors."""

    def __init__(self, cache: KvCache, chunks: list[Chunk]) -> None:
        self._cache = cache
        self._chunks = chunks
        self._on_device = partial(to_device, device=cache.device)
        self._calls = 0
        self._pages = 1 + max(max(chunk.pages) for chunk in chunks)
        places = [divmod(np.arange(chunk.start, chunk.stop), PAGE_TOKENS) for chunk in chunks]
        slots = (
            np.array(chunk.pages)[page] * PAGE_TOKENS + at for chunk, (page, at) in zip(chunks, places, strict=True)
        )
        self._slots = self._on_device(np.concatenate(list(slots)))
        # A masked key still meets its value, with a weight of 0. So a page's unused end must not hold an old NaN.
        begun = [chunk.pages[-1] for chunk in chunks if chunk.start <= (len(chunk.pages) - 1) * PAGE_TOKENS]
        self._begun = self._on_device(np.array(begun)) if begun else None
        self._layouts: dict[tuple[int | None, int, bool], tuple[list[_Batch], Tensor]] = {}
        self._masks: dict[int, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes the step's [tokens, heads, head_dim], stores the keys and values, and returns the same shape."""
        peers = self._cache.peers
        tokens, key_heads, _ = key.shape
        if peers.size == 1:
            return self._attend(query, key, value, scoring)
        sharing = query.shape[1] // key_heads
        own = peers.part_of(key_heads)
        keys = slice(own.start, own.stop)
        queries = slice(own.start * sharing, own.stop * sharing)
        out = value.new_empty(tokens, 0)
        if own:
            if scoring.sinks is not None:
                scoring = scoring._replace(sinks=scoring.sinks[queries])
            out = self._attend(query[:, queries], key[:, keys], value[:, keys], scoring)
        width = len(peers.part_of(key_heads, rank=0)) * sharing * value.shape[2]
        gathered = peers.gather_columns(out.flatten(1).to(value.dtype), width).transpose(0, 1)
        return gathered.reshape(tokens, -1, value.shape[2])[:, : query.shape[1]].contiguous()

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        scale, window, cap, sinks, is_bidirectional = scoring
        pools = [self._cache.pool(2 * self._calls + at, like, self._pages) for at, like in enumerate((key, value))]
        self._calls += 1
        for pool, states in zip(pools, (key, value), strict=True):
            if self._begun is not None:
                pool.index_fill_(0, self._begun, 0)
            pool.flatten(0, 1).index_copy_(0, self._slots, states)
        _, key_heads, head_dim = key.shape
        sharing = query.shape[1] // key_heads
        max_keys = MAX_GATHERED_BYTES // (2 * key_heads * head_dim * key.itemsize)
        batches, order = self._layout(window, max_keys, is_bidirectional)
        outputs = []
        for batch in batches:
            blocks, queries = batch.rows.shape
            # The heads that share a key head count as more queries of that head, so that no key is repeated.
            q = query.index_select(0, batch.rows.flatten()).view(blocks, queries, key_heads, sharing, head_dim)
            q = q.permute(0, 2, 3, 1, 4).flatten(2, 3)
            k, v = (
                pool.index_select(0, batch.pages.flatten()).view(blocks, -1, *pool.shape[2:]).transpose(1, 2)
                for pool in pools
            )
            visible = self._visible(batch, window)[:, None, None].expand(-1, 1, sharing, -1, -1).flatten(2, 3)
            if cap or sinks is not None:
                row_sinks = None if sinks is None else sinks.view(key_heads, sharing).repeat_interleave(queries, dim=1)
                out = attend_by_scores(q, k, v, visible, scale, cap, row_sinks)
            else:
                out = _fused_attention(q, k, v, visible, scale)
            outputs.append(out.unflatten(2, (sharing, queries)).permute(0, 3, 1, 2, 4).flatten(0, 1).flatten(1, 2))
            del q, k, v, visible
        return joined(outputs).index_select(0, order)

    def _visible(self, batch: _Batch, window: int | None) -> Tensor:
        """Returns [blocks, queries, keys]. Only a decoding mask is small enough to keep for the next layer."""
        if (visible := self._masks.get(id(batch))) is None:
            keys = torch.arange(batch.pages.shape[1] * PAGE_TOKENS, device=batch.pages.device)
            visible = keys <= batch.last_visible[..., None]
            if window:
                visible &= keys > batch.positions[..., None] - window
            if visible.shape[1] == 1:
                self._masks[id(batch)] = visible
        return visible

    def _layout(self, window: int | None, max_keys: int, is_bidirectional: bool) -> tuple[list[_Batch], Tensor]:
        """Returns the batches, and each token's place among their padded queries."""
        if (key := (window, max_keys, is_bidirectional)) not in self._layouts:
            batches = []
            order = np.empty(len(self._slots), np.int64)
            place = 0
            for blocks in _similar_blocks(list(_blocks(self._chunks, window, is_bidirectional)), max_keys):
                queries = max(len(block.rows) for block in blocks)
                width = max(len(block.pages) for block in blocks)
                within = np.minimum(np.arange(queries), [[len(block.rows) - 1] for block in blocks])
                rows = within + [[block.rows.start] for block in blocks]
                positions = within + [[block.position] for block in blocks]
                pages = np.array([block.pages + block.pages[:1] * (width - len(block.pages)) for block in blocks])
                on_device = last_visible = self._on_device(positions)
                if is_bidirectional:
                    ahead = np.stack([block.ahead[own] for block, own in zip(blocks, within, strict=True)])
                    last_visible = self._on_device(positions + ahead)
                batches.append(_Batch(self._on_device(rows), on_device, last_visible, self._on_device(pages)))
                for block in blocks:
                    order[block.rows.start : block.rows.stop] = range(place, place + len(block.rows))
                    place += queries
            self._layouts[key] = batches, self._on_device(order)
        return self._layouts[key]


def _blocks(chunks: list[Chunk], window: int | None, is_bidirectional: bool) -> Iterator[_Block]:
    row = 0
    for chunk in chunks:
        keys = min(chunk.stop, (window or math.inf) + len(chunk.tokens)) + 2 * PAGE_TOKENS
        size = max(1, int(MAX_SCORES // keys))
        all_ahead = chunk.layout.ahead if is_bidirectional and chunk.layout else np.zeros(len(chunk.tokens), int)
        for start in range(chunk.start, chunk.stop, size):
            stop = min(start + size, chunk.stop)
            first_page = max(0, start + 1 - window) // PAGE_TOKENS if window else 0
            ahead = all_ahead[start - chunk.start : stop - chunk.start]
            pages = chunk.pages[first_page : math.ceil((stop + ahead[-1]) / PAGE_TOKENS)]
            yield _Block(range(row, row + stop - start), start - first_page * PAGE_TOKENS, pages, ahead)
            row += stop - start


def _similar_blocks(blocks: list[_Block], max_keys: int) -> Iterator[list[_Block]]:
    """Groups blocks that need little padding. A decoding step of similar lengths is then one call."""
    group: list[_Block] = []
    keys = 0
    for block in sorted(blocks, key=lambda block: (len(block.rows), block.keys), reverse=True):
        if group:
            scores = len(group[0].rows) * max(keys, block.keys)
            size = len(group) + 1
            is_similar = len(block.rows) * block.keys >= MIN_FILL * scores
            if not (is_similar and size * scores <= MAX_SCORES and size * max(keys, block.keys) <= max_keys):
                yield group
                group = []
                keys = 0
        group.append(block)
        keys = max(keys, block.keys)
    yield group


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    width = v.shape[3]
    if width < q.shape[3]:  # the fused kernels need equal heads, which latent attention lacks
        v = nn.functional.pad(v, (0, q.shape[3] - width))
    with sdpa_kernel(BACKENDS):
        return scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)[..., :width]
