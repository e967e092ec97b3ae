"""Keeps the images of cached documents: a file's path, or else the bytes themselves."""

import json
import os
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fsdpqlora.data.images.image import Expansion, Image

LISTS = "images.json"  # each document's list of images, end to end
LIST_STARTS = "image_starts.int64"  # empty if no document has an image
CONTENTS = "images.bin"
FILES = (LISTS, LIST_STARTS, CONTENTS)


class ImageWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lists = (folder / LISTS).open("wb")
        self._contents = (folder / CONTENTS).open("wb")
        self._starts = array("q", [0])
        self._spans: dict[str, tuple[int, int]] = {}  # by digest, because many rows may ask about one image

    def add(self, images: tuple[Image, ...]) -> None:
        """Takes the images of the next document."""
        if images:
            self._lists.write(json.dumps(list(map(self._described, images))).encode())
        self._starts.append(self._lists.tell())

    def close(self) -> None:
        with self._lists, self._contents:
            (self._folder / LIST_STARTS).write_bytes(self._starts if self._starts[-1] else b"")

    def _described(self, image: Image) -> list[object]:
        if not isinstance(image.source, Path) and image.digest not in self._spans:
            start = self._contents.tell()
            self._spans[image.digest] = self._contents.write(image.read()), start
        source = str(image.source) if isinstance(image.source, Path) else self._spans[image.digest]
        return [image.digest, image.size, image.name, source, *image.expansion[:3]]


class StoredImages:
    """Keeps its files open, because the folder is renamed once it is complete, and another run may replace it."""

    def __init__(self, folder: Path) -> None:
        self._starts = np.fromfile(folder / LIST_STARTS, np.int64)
        self._files: list[BinaryIO] = [(folder / name).open("rb") for name in (LISTS, CONTENTS) if len(self._starts)]

    def __getitem__(self, document: int) -> tuple[Image, ...]:
        start, stop = self._starts[document : document + 2].tolist() or (0, 0)
        return tuple(self._images(self._read(0, stop - start, start))) if stop > start else ()

    def __del__(self) -> None:
        for file in getattr(self, "_files", ()):
            file.close()

    def _images(self, listed: bytes) -> Iterator[Image]:
        for digest, size, name, source, tokens, grid, shrinks in json.loads(listed):
            source = Path(source) if isinstance(source, str) else partial(self._read, 1, *source)
            yield Image(digest, tuple(size), name, source, Expansion(tokens, grid and tuple(grid), shrinks))

    def _read(self, file: int, length: int, start: int) -> bytes:
        return os.pread(self._files[file].fileno(), length, start)
