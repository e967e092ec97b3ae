"""Decides, on rank 0, what one copy of the model computes in each step."""

import math
import random
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property

from fsdpqlora.data.document import IGNORED
from fsdpqlora.data.images.image import Delivery
from fsdpqlora.data.images.layout import ImageLayout
from fsdpqlora.generation.caches.mode import CacheMode
from fsdpqlora.generation.request import Completion
from fsdpqlora.generation.scheduling.pages import PageTable, page_keys
from fsdpqlora.generation.step import PAGE_TOKENS, Chunk, Draw, Step
from fsdpqlora.model.hf.rope import RopeLengths
from fsdpqlora.model.spec import ImageUse


@dataclass(frozen=True)
class Limits:
    """Holds what one copy of the model has memory for."""

    sequences: int
    cache_tokens: int  # a multiple of `PAGE_TOKENS`
    step_tokens: int
    max_len: float = math.inf  # of one sequence, if more than the KV cache limits it
    merges: bool = False  # whether there is room for a `MergedGroup` of every layer


@dataclass(eq=False)
class Sequence:
    number: int
    completion: Completion
    tokens: list[int]  # the prompt, and the answer so far
    max_len: int
    chance: random.Random
    computed: int = 0  # the tokens that are in the cache, or will be after the scheduled step
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full pages

    @cached_property
    def _prompt_layout(self) -> ImageLayout | None:
        request = self.completion.request
        return ImageLayout.of([request.prompt], request.images) if request.images else None

    def layout(self, start: int, stop: int, delivery: Delivery) -> ImageLayout | None:
        if not (prompt := self._prompt_layout):
            return None
        length = len(prompt.owners)
        answer = ImageLayout.of_text(prompt.next_position + max(0, start - length), max(0, stop - max(start, length)))
        layout = ImageLayout.joined([prompt.take(slice(start, stop)), answer])
        return layout._replace(images=tuple(image.to_send(delivery) for image in layout.images))

    def image_around(self, stop: int) -> range | None:
        """Returns the run of placeholders that a chunk would cut in two if it ended at `stop`."""
        runs = (
            self._prompt_layout.runs()
            if self._prompt_layout and self.computed < len(self._prompt_layout.owners)
            else ()
        )
        return next((run for run in runs if run.start < stop < run.stop), None)

    @property
    def labels(self) -> list[int] | None:
        return self.completion.request.labels

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def max_pages(self) -> int:
        return math.ceil(self.max_len / PAGE_TOKENS)

    @property
    def skippable(self) -> int:
        """Returns the leading tokens whose logits are not needed."""
        targets = (index for index, label in enumerate(self.labels or ()) if index and label != IGNORED)
        return next(targets, len(self.tokens)) - 1


class Replica:
    """Admits a sequence only with room for its longest answer, so that none has to be evicted."""

    def __init__(self, limits: Limits, mode: CacheMode, rope: RopeLengths, images: ImageUse | None = None) -> None:
        self.running: list[Sequence] = []
        self._limits = limits
        self._mode = mode
        self._rope = rope
        self._images = images
        self._table = PageTable(limits.cache_tokens // PAGE_TOKENS)
        # Where prefixes cannot be shared, the last finished sequence stays for a chat's next turn.
        self._resting: Sequence | None = None
        self._scheduled: dict[Sequence, Chunk] = {}
        self._room = 0

    def begin_step(self) -> None:
        self._scheduled = {}
        self._room = self._limits.step_tokens
        for sequence in sorted(self.running, key=lambda sequence: sequence.pending > 1):  # decoding goes first
            self._schedule(sequence)

    def admit(self, waiting: deque[Sequence]) -> bool:
        """Adds the first waiting sequence to the step, if there is room."""
        if not waiting or self._room <= 0 or len(self.running) == self._limits.sequences:
            return False
        if not (self._continue_resting(waiting[0]) or self._claim_pages(waiting[0])):
            return False
        sequence = waiting.popleft()
        sequence.completion.cached_tokens = sequence.computed
        self.running.append(sequence)
        self._schedule(sequence)
        return True

    def end_step(self) -> tuple[list[Sequence], Step]:
        live = {sequence.number for sequence in (*self.running, self._resting) if sequence}
        return list(self._scheduled), Step(list(self._scheduled.values()), live)

    def append(self, sequence: Sequence, token: int) -> None:
        before = self._rope.longest_like(len(sequence.tokens))
        sequence.tokens.append(token)
        if self._mode.kind == "none" or len(sequence.tokens) > before:  # the cached keys have the old RoPE angles
            sequence.computed = 0

    def remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence.completion.error:  # a NaN reaches a chunk's earlier tokens too, which others may share
            self._table.forget(sequence.pages)
            self._release(sequence)
        elif self._mode.shares_prefixes or not self._mode.takes_chunks or not sequence.computed:
            self._release(sequence)
        else:
            self._drop_resting()
            self._resting = sequence

    def _schedule(self, sequence: Sequence) -> None:
        count = sequence.pending
        if self._mode.takes_chunks:
            count = min(count, self._room)
        elif count > self._room and self._scheduled:
            return
        if (
            self._images
            and self._images.rules.bidirectional
            and (run := sequence.image_around(sequence.computed + count))
        ):
            # An image's first token sees its last. The plan has room for one whole image beside the decoding tokens.
            is_alone = all(len(chunk.tokens) == 1 for chunk in self._scheduled.values())
            count = (run.stop if run.start <= sequence.computed and is_alone else run.start) - sequence.computed
        if count <= 0:
            return
        start = sequence.computed
        stop = sequence.computed = start + count
        self._room -= count
        while len(sequence.pages) * PAGE_TOKENS < stop:
            sequence.pages.append(self._table.take())
        if self._shares(sequence):
            # Each layer stores a step's keys before it attends, so this very step can share these pages.
            for key in self._keys(sequence, stop):
                self._table.share(sequence.pages[len(sequence.keys)], key)
                sequence.keys.append(key)
        draw = None
        if sequence.labels is None and not sequence.pending:
            sampling = sequence.completion.request.sampling
            seen = [token for token in set(sequence.tokens) if token >= 0] if sampling.repetition_penalty != 1 else []
            draw = Draw(sampling, sequence.chance.random(), seen)
        following = enumerate((sequence.labels or [])[start + 1 : stop + 1])
        targets = [(index, label) for index, label in following if label != IGNORED]
        tokens = sequence.tokens[start:stop]
        pages = sequence.pages[: math.ceil(stop / PAGE_TOKENS)]
        layout = sequence.layout(start, stop, self._images.delivery if self._images else None)
        self._scheduled[sequence] = Chunk(
            sequence.number, start, tokens, len(sequence.tokens), pages, draw, targets, layout
        )

    def _shares(self, sequence: Sequence) -> bool:
        keeps_its_angles = self._rope.longest_like(len(sequence.completion.request.prompt)) >= sequence.max_len
        return self._mode.shares_prefixes and keeps_its_angles

    def _keys(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """Returns the keys that the sequence still lacks for the full pages of its first `tokens`."""
        earlier = sequence.keys[-1] if sequence.keys else str(self._rope.longest_like(sequence.max_len)).encode()
        return list(page_keys(sequence.tokens, len(sequence.keys), tokens // PAGE_TOKENS, earlier))

    def _claim_pages(self, sequence: Sequence) -> bool:
        self._drop_resting()
        keys = self._keys(sequence, sequence.skippable) if self._shares(sequence) else []
        found = self._table.find(keys)
        if not self._table.claim(found, sequence.max_pages - len(found)):
            return False
        sequence.pages = found
        sequence.keys = keys[: len(found)]
        sequence.computed = len(found) * PAGE_TOKENS
        return True

    def _continue_resting(self, sequence: Sequence) -> bool:
        old = self._resting
        if (
            not old
            or old.computed > sequence.skippable
            or old.tokens[: old.computed] != sequence.tokens[: old.computed]
        ):
            return False
        if self._rope.longest_like(len(old.tokens)) < len(sequence.tokens):
            return False
        if not self._table.claim([], sequence.max_pages - old.max_pages):
            return False
        sequence.number, sequence.computed, sequence.pages = old.number, old.computed, old.pages
        self._resting = None
        return True

    def _drop_resting(self) -> None:
        if self._resting:
            self._release(self._resting)
        self._resting = None

    def _release(self, sequence: Sequence) -> None:
        self._table.release(sequence.pages, sequence.max_pages - len(sequence.pages))
