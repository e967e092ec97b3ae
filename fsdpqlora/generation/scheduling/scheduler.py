"""Takes requests on rank 0, and batches them continuously: a finished sequence makes room for a waiting one."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice

from fsdpqlora.errors import UserError
from fsdpqlora.generation.request import Completion, Request
from fsdpqlora.generation.scheduling.replica import Replica, Sequence
from fsdpqlora.generation.step import ChunkResult, Step

RunSteps = Callable[[list[Step]], list[list[ChunkResult]]]  # takes a step for each replica


def check_room(prompt: list[int], max_len: float) -> None:
    if len(prompt) >= max_len:
        raise UserError(
            f"The prompt has {len(prompt):,} tokens, which leaves no room to answer in a context of {max_len:,}.",
            "Shorten it.",
        )


class Scheduler:
    def __init__(self, replicas: list[Replica], run: RunSteps, places: int, max_len: int, ends: list[int]) -> None:
        self.places = places  # the most sequences that run at once
        self.max_len = max_len  # of a prompt with its answer
        self.ends = ends
        self._replicas = replicas
        self._run = run
        self._waiting = deque[Sequence]()
        self._numbers = count()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting) or any(replica.running for replica in self._replicas)

    def add(self, request: Request) -> Completion:
        """Queues a request. Its answer is cut off at `max_len`."""
        check_room(request.prompt, self.max_len + (request.labels is not None))
        completion = Completion(request)
        max_len = min(self.max_len, len(request.prompt) + request.max_new_tokens)
        chance = random.Random(request.sampling.seed)
        self._waiting.append(Sequence(next(self._numbers), completion, list(request.prompt), max_len, chance))
        return completion

    def cancel(self, completion: Completion) -> None:
        completion.is_finished = True
        self._waiting = deque(sequence for sequence in self._waiting if sequence.completion is not completion)
        for replica in self._replicas:
            for sequence in [each for each in replica.running if each.completion is completion]:
                replica.remove(sequence)

    def step(self) -> list[Completion]:
        """Runs the model once on all ranks. Returns the completions that have grown or finished."""
        replicas = self._replicas
        for replica in replicas:
            replica.begin_step()
        while self._waiting and any(replica.admit(self._waiting) for replica in sorted(replicas, key=self._preference)):
            pass
        scheduled, steps = zip(*(replica.end_step() for replica in replicas), strict=True)
        advanced = []
        for replica, sequences, results in zip(replicas, scheduled, self._run(list(steps)), strict=True):
            for sequence, result in zip(sequences, results, strict=True):
                sequence.completion.logprobs += result.logprobs
                if not sequence.pending:
                    self._advance(replica, sequence, result)
                    advanced.append(sequence.completion)
        return advanced

    def complete(self, requests: Iterable[Request]) -> Iterator[tuple[int, Completion]]:
        """Yields each request's index and completion as it finishes. It reads the requests only as it needs them."""
        numbered = enumerate(requests)
        unfinished: dict[Completion, int] = {}
        while True:
            for index, request in islice(numbered, self.places - len(unfinished)):
                unfinished[self.add(request)] = index
            if not unfinished:
                return
            for completion in self.step():
                if completion.error:
                    raise completion.error
                if completion.is_finished:
                    yield unfinished.pop(completion), completion

    def complete_all(
        self, requests: list[Request], advance: Callable[[int], None] = lambda _: None
    ) -> list[Completion]:
        """Returns the completions in the requests' order, including any that ended with an `error`."""
        # Neighbours with a common prefix share its pages, and a loss finds its prompt's still in the cache.
        order = sorted(range(len(requests)), key=lambda index: requests[index].prompt)
        completions = {index: self.add(requests[index]) for index in order}
        while self.is_busy:
            advance(sum(completion.is_finished for completion in self.step()))
        return [completions[index] for index in range(len(requests))]

    def _preference(self, replica: Replica) -> tuple[bool, int]:
        """Orders the replicas for the first waiting sequence: the one that runs its group, and then the least busy."""
        group = self._waiting[0].completion.request.group
        has_group = group is not None and any(each.completion.request.group == group for each in replica.running)
        return not has_group, len(replica.running)

    def _advance(self, replica: Replica, sequence: Sequence, result: ChunkResult) -> None:
        completion = sequence.completion
        if result.token is None:
            completion.is_finished = True
        elif not math.isfinite(result.logprobs[0]):
            completion.error = UserError("The model's logits are not finite.", "Try an earlier checkpoint of the run.")
            completion.is_finished = True
        else:
            completion.tokens.append(result.token)
            replica.append(sequence, result.token)
            completion.is_finished = result.token in self.ends or len(sequence.tokens) == sequence.max_len
        if completion.is_finished:
            replica.remove(sequence)
