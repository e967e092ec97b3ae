"""Rank 0 alone reads the data, and hands each rank its part of every step. So only its machine needs the files."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from .data.dataset import Data
from .data.loader import Loader, Position, Step
from .world import World


@dataclass(frozen=True)
class Feed:
    data: Data | None  # on rank 0
    batch_size: int
    rows_per_step: int
    flat: bool
    world: World

    def training(self, seed: int, start: Position, count: int) -> Iterator[Step]:
        if not self.data:
            return self._shared(iter(()))
        loader = Loader(self.data.training, self.batch_size, self.rows_per_step, self.world.size, self.flat)
        return self._shared(islice(loader.endless(seed, start), count))

    def held_out(self, kind: str) -> Iterator[Step]:
        if not self.data:
            return self._shared(iter(()))
        loader = Loader(self.data.held_out[kind], self.batch_size, self.rows_per_step, self.world.size, self.flat)
        return self._shared(loader.epoch())

    def _shared(self, steps: Iterator[list[Step]]) -> Iterator[Step]:
        """Each is made while the one before it trains. The others wait for it outside NCCL, and cannot time out."""
        pool, end = ThreadPoolExecutor(1), [None] * self.world.size
        try:
            upcoming = pool.submit(next, steps, end)
            while step := self.world.deal_from_main(upcoming.result):
                upcoming = pool.submit(next, steps, end)
                yield step
        finally:
            pool.shutdown(wait=False)  # a stream may hang on the network
