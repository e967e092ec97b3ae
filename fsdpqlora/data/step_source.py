"""Builds each step on rank 0 and sends every rank its part, so only rank 0's machine needs the data."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from fsdpqlora.data.batch import Position, Step
from fsdpqlora.data.loader import Loader, StepRows
from fsdpqlora.distributed.world import World

Select = Callable[[Loader], Iterable[StepRows]]


@dataclass(frozen=True, kw_only=True)
class StepSource:
    loaders: dict[str, Loader]  # by split. Only rank 0 has any
    seed: int
    world: World
    make_step: Callable[[Loader, StepRows, str], list[Step]]  # takes the split's name, and returns each rank's part

    def training(self, start: Position, count: int) -> Iterator[Step]:
        return self.steps("train", lambda loader: islice(loader.endless(self.seed, start), count))

    def steps(self, split: str, select: Select = Loader.epoch) -> Iterator[Step]:
        """Yields this rank's part of the steps that `select` takes from "train", "eval" or "test".

        A thread builds each step while the previous one trains. Ranks wait outside NCCL, which could time out.
        """
        steps = self._build(split, select)
        pool = ThreadPoolExecutor(1)
        end = [None] * self.world.size
        try:
            upcoming = pool.submit(next, steps, end)
            while step := self.world.scatter_from_main(upcoming.result):
                upcoming = pool.submit(next, steps, end)
                yield step
        finally:
            pool.shutdown(wait=False)  # a stream may hang on the network

    def _build(self, split: str, select: Select) -> Iterator[list[Step]]:
        if loader := self.loaders.get(split):
            for rows in select(loader):
                yield self.make_step(loader, rows, split)
