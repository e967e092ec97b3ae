"""Reads and writes one file of the weight cache, and checks every byte that it reads.

A file holds its tensors, then a JSON header, and then the header's length and hash. The header has a hash for each
block of 1 MiB. Reads take whole blocks, so they suit O_DIRECT, and a rank checks its rows without reading the others.
"""

import errno
import json
import math
import os
import struct
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest as hash_of

from fsdpqlora.errors import UserError
from fsdpqlora.system.cache_locks import Lock
from fsdpqlora.weights.lazy import numel

ALIGNMENT = 4096  # what O_DIRECT asks of an offset, a length and an address
TENSOR_ALIGNMENT = 64
BLOCK_BYTES = 2**20
VERIFIED_AT_ONCE = 32 * BLOCK_BYTES
TRAILER = struct.Struct("<QQ")
Place = dict[str, Any]  # a tensor's `offset`, `dtype` and `shape`


def aligned(memory: Tensor) -> Tensor:
    """Skips the first bytes of a buffer, so that `read_uncached` can fill the rest."""
    return memory[-memory.data_ptr() % ALIGNMENT :]


class DamagedFile(UserError):
    def __init__(self, path: Path, problem: str = "is damaged") -> None:
        fix = "Run the same command again, which makes the file again."
        super().__init__(f"{path} in the weight cache {problem}.", fix, is_transient=True)


class CacheFileWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = 0
        self._hashes: list[int] = []
        self._unhashed = bytearray()

    def add(self, shape: Iterable[int], chunks: Iterable[Tensor]) -> Place:
        """Appends a tensor, whose flattened values come in chunks."""
        place = {"offset": self._size, "dtype": "float32", "shape": list(shape)}
        for chunk in chunks:
            place["dtype"] = str(chunk.dtype).removeprefix("torch.")
            self._append(chunk.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        self._append(bytes(-self._size % TENSOR_ALIGNMENT))
        return place

    def finish(self, header: dict[str, Any]) -> None:
        self._append(bytes(-self._size % ALIGNMENT))
        hashes = [*self._hashes, hash_of(bytes(self._unhashed))]
        text = json.dumps(header | {"bytes": self._size, "hashes": hashes}).encode()
        self._file.write(text + TRAILER.pack(len(text), hash_of(text)))

    def _append(self, content: bytes | memoryview) -> None:
        self._file.write(content)
        self._size += len(content)
        self._unhashed += content
        while len(self._unhashed) >= BLOCK_BYTES:
            self._hashes.append(hash_of(bytes(self._unhashed[:BLOCK_BYTES])))
            del self._unhashed[:BLOCK_BYTES]


class CacheFile:
    """Keeps the file open, so that it stays readable if another run replaces it."""

    def __init__(self, path: Path, in_use: Lock | None = None) -> None:
        self.path = path
        self._in_use = in_use  # the entry counts as in use while any of its tensors lives
        try:
            self._descriptor = self._open(os.O_RDONLY)
            self.header = self._read_header()
        except OSError as error:
            if error.errno in (errno.EIO, errno.ENOENT):
                raise DamagedFile(path, f"cannot be read ({error.strerror})") from None
            cause = f"{path} in the weight cache cannot be opened ({error.strerror})."
            raise UserError(cause, "Correct that, or pass --weight_cache false.") from None

    @cached_property
    def _direct(self) -> int | None:
        with suppress(OSError, AttributeError):  # macOS and some file systems lack O_DIRECT
            return self._open(os.O_RDONLY | os.O_DIRECT)
        return None

    def tensor(self, place: Place) -> "CachedTensor":
        return CachedTensor(self, place["offset"], getattr(torch, place["dtype"]), tuple(place["shape"]))

    def blocks_holding(self, span: range) -> list[range]:
        starts = range(span.start - span.start % BLOCK_BYTES, span.stop, BLOCK_BYTES)
        return [range(start, min(start + BLOCK_BYTES, self.header["bytes"])) for start in starts]

    def read(self, span: range) -> np.ndarray:
        blocks = self.blocks_holding(span)
        content = np.empty(sum(map(len, blocks)), np.uint8)
        first = span.start - span.start % BLOCK_BYTES
        self._read_into(self._descriptor, first, content)
        self.check(first, content)
        return content[span.start - first : span.stop - first]

    def read_uncached(self, offset: int, into: np.ndarray) -> None:
        """Reads whole blocks without a `check`. It bypasses the page cache, which a large model would only churn."""
        if (direct := self._direct) is not None:
            with suppress(DamagedFile):  # some file systems and some pinned memory refuse only the read itself
                self._read_into(direct, offset, into)
                return
            self._direct = None
        self._read_into(self._descriptor, offset, into)

    def check(self, offset: int, blocks: np.ndarray) -> None:
        for first in range(0, len(blocks), BLOCK_BYTES):
            if (
                hash_of(blocks[first : first + BLOCK_BYTES].data)
                != self.header["hashes"][(offset + first) // BLOCK_BYTES]
            ):
                raise DamagedFile(self.path)

    def verify(self) -> None:
        everything = range(self.header["bytes"])
        for first in everything[::VERIFIED_AT_ONCE]:
            self.read(everything[first : first + VERIFIED_AT_ONCE])

    def _open(self, flags: int) -> int:
        descriptor = os.open(self.path, flags)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _read_header(self) -> dict[str, Any]:
        end = os.fstat(self._descriptor).st_size - TRAILER.size
        if end > 0:
            length, expected = TRAILER.unpack(os.pread(self._descriptor, TRAILER.size, end))
            if (
                length <= min(end, 2**28)
                and hash_of(text := os.pread(self._descriptor, length, end - length)) == expected
            ):
                header = json.loads(text)
                if header["bytes"] == end - length:
                    return header
        raise DamagedFile(self.path)

    def _read_into(self, descriptor: int, offset: int, into: np.ndarray) -> None:
        done = 0
        try:
            while done < len(into) and (count := os.preadv(descriptor, [into[done:].data], offset + done)):
                done += count
        except OSError as error:
            raise DamagedFile(self.path, f"cannot be read ({error.strerror})") from None
        if done < len(into):
            raise DamagedFile(self.path)


@dataclass(frozen=True)
class CachedTensor:
    file: CacheFile
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return numel(self) * self.dtype.itemsize

    @property
    def bytes(self) -> range:
        return range(self.offset, self.offset + self.nbytes)

    def rows(self, first: int, count: int) -> "CachedTensor":
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, offset=self.offset + first * row_bytes, shape=(count, *self.shape[1:]))

    def read(self, span: range) -> Tensor:
        size = self.dtype.itemsize
        if not span:
            return torch.empty(0, dtype=self.dtype)
        return torch.from_numpy(self.file.read(self.bytes[span.start * size : span.stop * size]).copy()).view(
            self.dtype
        )
