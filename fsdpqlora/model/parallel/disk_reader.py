"""Reads layers from the weight cache ahead of their use, through a ring of pinned buffers."""

import copy
import math
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdpqlora.model.parallel.host_memory import HostMemory, power_of_two
from fsdpqlora.model.parallel.placement import Slot
from fsdpqlora.model.parallel.streams import CopyStream
from fsdpqlora.weights.cache.file import BLOCK_BYTES, CachedTensor, CacheFile, aligned

MAX_BUFFER_BYTES = 2**27


def ring_shape(layer_bytes: int, prefetches: bool) -> tuple[int, int]:
    """Returns the number of buffers and their size. With two layers' worth, the drive never waits for the compute."""
    size = min(MAX_BUFFER_BYTES, power_of_two(max(layer_bytes // 4, 2 * BLOCK_BYTES)))
    return max(2, math.ceil(2 * layer_bytes / size)) if prefetches else 2, size


class _Piece(NamedTuple):
    """Stands for whole blocks of a file that fit into one buffer."""

    file: CacheFile
    span: range
    weights: list[tuple[Slot, CachedTensor]]  # those that have bytes in the span


@dataclass
class _Buffer:
    memory: Tensor
    last_copy: Any = None  # the event of the last copy out of the buffer


class DiskReader:
    def __init__(self, layers: dict[int, dict[Slot, CachedTensor]], device: torch.device, prefetches: bool) -> None:
        host = HostMemory(device)
        count, size = ring_shape(
            max(sum(each.nbytes for each in layer.values()) for layer in layers.values()), prefetches
        )
        self.weights = layers
        self._usable = size - BLOCK_BYTES  # the rest allows for aligning the buffer, as O_DIRECT requires
        self._free = deque(_Buffer(aligned(host.empty([size], torch.uint8))) for _ in range(count))
        self._ring_length = count
        self._pieces = {index: _cut_into_pieces(weights, self._usable) for index, weights in layers.items()}
        self._queue = deque[tuple[_Piece, _Buffer, Future[None]]]()
        # One thread checks a piece while the other reads. A new thread would otherwise start on GPU 0.
        self._threads = ThreadPoolExecutor(
            2, initializer=torch.get_device_module(device).set_device, initargs=(device,)
        )
        self._drive = threading.Lock()
        self._reads = deque[tuple[int, float]]()

    def only(self, slots: set[Slot]) -> "DiskReader":
        """Returns a reader of just these weights, which shares this reader's buffers and threads."""
        reader = copy.copy(self)
        reader._reads = deque(maxlen=0)  # training's report of the drive's speed leaves these out
        reader._pieces = {
            index: _cut_into_pieces({slot: weights[slot] for slot in weights.keys() & slots}, self._usable)
            for index, weights in self.weights.items()
        }
        return reader

    def take_reads(self) -> tuple[int, float]:
        """Returns the bytes that have been read since the last call, and the seconds that the drive took."""
        reads = [self._reads.popleft() for _ in range(len(self._reads))]
        return sum(size for size, _ in reads), sum(seconds for _, seconds in reads)

    def copy_first(self, upcoming: list[int], copy_stream: CopyStream) -> None:
        """Queues the copies of the first layer's weights as they arrive, and goes on reading the later layers."""
        pieces = (piece for layer in upcoming for piece in self._pieces.get(layer, ()))
        own = len(self._pieces.get(upcoming[0], ()))
        expected = list(islice(pieces, own + self._ring_length))
        if any(queued is not piece for (queued, *_), piece in zip(self._queue, expected, strict=False)):
            self._drop_queue()
        for done in range(own):
            self._start_reading(expected[done:])
            piece, buffer, read = self._queue.popleft()
            self._free.append(buffer)
            read.result()
            buffer.last_copy = copy_stream.start(_copies(piece, buffer.memory))
        self._start_reading(expected[own:])

    def _start_reading(self, expected: list[_Piece]) -> None:
        for piece in expected[len(self._queue) :][: len(self._free)]:
            buffer = self._free.popleft()
            self._queue.append((piece, buffer, self._threads.submit(self._read, piece, buffer)))

    def _drop_queue(self) -> None:
        """Forgets reads for a pass that did not come, as when an evaluation follows a step."""
        wait([read for *_, read in self._queue if not read.cancel()])
        self._free.extend(buffer for _, buffer, _ in self._queue)
        self._queue.clear()

    def _read(self, piece: _Piece, buffer: _Buffer) -> None:
        CopyStream.synchronize(buffer.last_copy)
        content = buffer.memory[: len(piece.span)].numpy()
        with self._drive:
            started = time.perf_counter()
            piece.file.read_uncached(piece.span.start, content)
            self._reads.append((len(content), time.perf_counter() - started))
        piece.file.check(piece.span.start, content)


def _cut_into_pieces(weights: dict[Slot, CachedTensor], most_bytes: int) -> list[_Piece]:
    pieces: list[_Piece] = []
    for slot, tensor in sorted(weights.items(), key=lambda item: (item[1].file.path, item[1].offset)):
        for block in tensor.file.blocks_holding(tensor.bytes):
            last = pieces[-1] if pieces and pieces[-1].file is tensor.file else None
            if last and block.start <= last.span.stop and block.stop - last.span.start <= most_bytes:
                pieces[-1] = last._replace(span=range(last.span.start, block.stop))
            else:
                pieces.append(_Piece(tensor.file, block, []))
            if (slot, tensor) not in pieces[-1].weights[-1:]:
                pieces[-1].weights.append((slot, tensor))
    return pieces


def _copies(piece: _Piece, memory: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Returns (target, source) for the bytes of each weight that the piece holds."""
    pairs = []
    for slot, tensor in piece.weights:
        first = max(piece.span.start, tensor.offset)
        count = min(piece.span.stop, tensor.bytes.stop) - first
        target = slot.tensor.data.view(-1).view(torch.uint8)
        pairs.append((target[first - tensor.offset :][:count], memory[first - piece.span.start :][:count]))
    return pairs
