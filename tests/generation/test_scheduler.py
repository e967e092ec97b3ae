"""The scheduler, on a stand-in model that answers from what it reads back from its pages."""

import math
import random

import pytest

from fsdpqlora import UserError
from fsdpqlora.generation.caches.mode import CacheMode
from fsdpqlora.generation.request import Request
from fsdpqlora.generation.scheduling import pages
from fsdpqlora.generation.scheduling.replica import Limits, Replica
from fsdpqlora.generation.scheduling.scheduler import Scheduler
from fsdpqlora.generation.step import PAGE_TOKENS, ChunkResult
from fsdpqlora.model.hf.rope import RopeLengths
from tests.generation.support import complete

SHARING = CacheMode("paged", True, True)
MODES = [SHARING, CacheMode("paged", True), CacheMode("own", False), CacheMode("none", False)]
CONSTANT_ROPE = RopeLengths((), math.inf)


def next_token(text):
    return hash(tuple(text)) % 12


class Model:
    """A stored key has the kind of RoPE angles that it was computed with."""

    def __init__(self, limits, mode=SHARING, replicas=1, rope=CONSTANT_ROPE):
        self.limits, self.rope, self.slots, self.steps = limits, rope, [{} for _ in range(replicas)], []
        replicas = [Replica(limits, mode, rope) for _ in range(replicas)]
        self.scheduler = Scheduler(replicas, self.run, limits.sequences * len(replicas), limits.cache_tokens, [0])

    def run(self, steps):
        assert any(step.chunks for step in steps)
        self.steps.append(steps)
        return [list(self.results(*pair)) for pair in zip(steps, self.slots, strict=True)]

    def results(self, step, slots):
        assert len(step.live) <= self.limits.sequences
        for chunk in step.chunks:
            assert max(chunk.pages) * PAGE_TOKENS < self.limits.cache_tokens
            for position, token in enumerate(chunk.tokens, chunk.start):
                slots[chunk.pages[position // PAGE_TOKENS], position % PAGE_TOKENS] = token, self.angles(chunk)
        for chunk in step.chunks:
            text, angles = zip(
                *(slots[chunk.pages[at // PAGE_TOKENS], at % PAGE_TOKENS] for at in range(chunk.stop)), strict=True
            )
            assert set(angles) == {self.angles(chunk)}
            yield ChunkResult(next_token(text), [0.0]) if chunk.draw else ChunkResult(None, [])

    def angles(self, chunk):
        return self.rope.longest_like(chunk.text_len)

    @property
    def computed_tokens(self):
        return sum(len(chunk.tokens) for steps in self.steps for step in steps for chunk in step.chunks)


def expected_answer(request, max_len):
    text = list(request.prompt)
    while len(text) < min(max_len, len(request.prompt) + request.max_new_tokens):
        text.append(next_token(text))
        if text[-1] == 0:
            break
    return text[len(request.prompt) :]


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_any_traffic_gives_each_request_its_own_answer_and_leaks_no_page(mode, seed, monkeypatch):
    monkeypatch.setattr(pages, "MAX_IDLE_PAGES", 2 + 100 * (seed % 2))
    chance = random.Random(seed)
    limits = Limits(chance.randint(1, 6), 16 * chance.randint(6, 14), chance.randint(6, 60))
    model = Model(limits, mode, 1 + seed % 2, RopeLengths((40,), math.inf) if seed % 3 == 0 else CONSTANT_ROPE)
    scheduler = model.scheduler
    texts, completions, cancelled = [chance.choices(range(1, 12), k=50)], [], []
    for _ in range(300):
        if chance.random() < 0.15:
            earlier = chance.choice(texts[-2:])
            prompt = earlier[: chance.choice([0, 17, 33, 80])] + chance.choices(range(1, 12), k=chance.randint(1, 9))
            completions.append(scheduler.add(Request(prompt, chance.randint(1, 30))))
        if completions and chance.random() < 0.05 and not (leaving := chance.choice(completions[-4:])).is_finished:
            scheduler.cancel(leaving)
            cancelled.append(leaving)
        if scheduler.is_busy:
            texts += [each.request.prompt + each.tokens for each in scheduler.step() if each.is_finished]
    completions.append(scheduler.add(Request([3] * (limits.cache_tokens - 1), 5)))  # it needs every page
    while scheduler.is_busy:
        scheduler.step()
    for completion in completions:
        expected = expected_answer(completion.request, limits.cache_tokens)
        assert completion.tokens == expected[: len(completion.tokens) if completion in cancelled else None]


def test_a_common_prefix_is_computed_and_stored_once():
    model = Model(Limits(8, 64 + 8 * 16, 512))  # eight whole copies would not fit
    complete(model.scheduler, [Request([7] * 64 + [number], 1) for number in range(1, 9)])
    assert (len(model.steps), model.computed_tokens) == (1, 64 + 8)


def test_a_finished_sequence_makes_room_at_once_and_the_new_tokens_count():
    model = Model(Limits(8, 64, 512))
    model.scheduler.ends = []
    complete(model.scheduler, [Request([1], 31), *(Request([2 + number], 10) for number in range(6))])
    assert [len(step.chunks) for (step,) in model.steps] == [3] * 30 + [1]


def test_replicas_share_the_requests_evenly():
    model = Model(Limits(8, 512, 512), replicas=3)
    complete(model.scheduler, [Request([number], 1) for number in range(1, 7)])
    assert [len(step.chunks) for step in model.steps[0]] == [2, 2, 2]


def test_logits_that_are_not_finite_are_an_error():
    model = Model(Limits(1, 16, 16))
    model.scheduler._run = lambda steps: [[ChunkResult(3, [math.nan])]]
    with pytest.raises(UserError, match="not finite"):
        complete(model.scheduler, [Request([1], 2)])
