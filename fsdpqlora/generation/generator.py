"""Generates on all ranks in lockstep. Rank 0 schedules each step and sends it, so the others cannot fall out of step.

A replica is the ranks that together hold one copy of the model: all ranks under `full_shard`, or one under `ddp`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from fsdpqlora.distributed.world import World
from fsdpqlora.generation.caches.kv_cache import KvCache
from fsdpqlora.generation.caches.mode import CacheMode
from fsdpqlora.generation.decoder import Decoder
from fsdpqlora.generation.peers import Peers
from fsdpqlora.generation.request import Completion, Request
from fsdpqlora.generation.scheduling.replica import Limits, Replica
from fsdpqlora.generation.scheduling.scheduler import Scheduler, check_room
from fsdpqlora.generation.shards.switch import on_shards
from fsdpqlora.generation.step import PAGE_TOKENS, ChunkResult, Step
from fsdpqlora.model.build import Model
from fsdpqlora.model.hf.rope import RopeLengths
from fsdpqlora.system.logging import Progress


class Generator:
    """Holds no memory between its rounds, and changes nothing that training depends on."""

    def __init__(
        self,
        model: Model,
        world: World,
        mode: CacheMode,
        limits: Limits,
        ends: list[int],
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """All ranks call `check` before each step. If it raises on one, it must raise on all."""
        self._check = check
        self._model = model
        self._world = world
        self._mode = mode
        self._limits = limits
        self._ends = ends
        self._max_len = int(min(limits.cache_tokens, limits.max_len, model.spec.pretrained.max_positions or math.inf))
        group = world.mesh.get_group(world.mesh.ndim - 1)
        self._peers = Peers(group, group.rank(), group.size())

    def generate(self, requests: list[Request]) -> list[Completion]:
        """Answers rank 0's requests. All ranks must call it, as between two training steps, and all get the answers."""
        world = self._world
        with world.together():
            for request in requests if world.is_main else ():
                check_room(request.prompt, self._max_len + (request.labels is not None))
        # Each stream has its own pool of cached GPU memory, so the KV cache could not use what FSDP's streams freed.
        world.empty_cache()
        completions = []
        if world.is_main:
            with self.leading() as scheduler, Progress("Answering", len(requests)) as progress:
                completions = scheduler.complete_all(requests, progress.advance)
        else:
            self.follow()
        world.empty_cache()
        return world.broadcast(completions)

    @contextmanager
    def leading(self, adapters: bool = True) -> Iterator[Scheduler]:
        """Runs a round on rank 0, while the other ranks `follow`. After an exception, they are left waiting."""
        limits = self._limits
        rope = RopeLengths.of(self._model.hf_config)
        replicas = [Replica(limits, self._mode, rope, self._model.spec.images) for _ in range(self._world.replicas)]
        with self._decoding(adapters) as decoder:
            places = limits.sequences * len(replicas)
            yield Scheduler(replicas, partial(self._send_and_run, decoder), places, self._max_len, self._ends)
            self._world.broadcast(None)

    def follow(self, adapters: bool = True) -> None:
        with self._decoding(adapters) as decoder:
            while steps := self._world.broadcast(None):
                self._run(decoder, steps)

    @contextmanager
    def _decoding(self, adapters: bool) -> Iterator[Decoder]:
        device = self._world.device
        kv_cache = KvCache(self._limits.cache_tokens // PAGE_TOKENS, self._peers, device)
        decoder = Decoder(self._model.module, self._mode, kv_cache, self._model.image_feeder)
        with on_shards(self._model, self._peers, device, adapters, self._limits.merges), decoder.attached():
            try:
                yield decoder
            finally:
                decoder.clear()  # the caller may still hold the scheduler

    def _send_and_run(self, decoder: Decoder, steps: list[Step]) -> list[list[ChunkResult]]:
        return self._run(decoder, self._world.broadcast(steps))

    def _run(self, decoder: Decoder, steps: list[Step]) -> list[list[ChunkResult]]:
        """Returns, on rank 0, each replica's results. Only a replica's first rank computes logits and samples."""
        self._check()
        world = self._world
        step = steps[world.rank // self._peers.size]
        results = []
        with torch.no_grad(), self._model.spec.precision.casting(world.device):
            if self._peers.rank == 0:
                results = decoder.run(step)
            else:
                decoder.hidden_states(step)
        if world.replicas == 1:
            return [results]
        by_rank: list[Any] = [None] * world.size
        dist.gather_object(results, by_rank if world.is_main else None, dst=0, group=world.cpu_group)
        return by_rank[:: self._peers.size]
