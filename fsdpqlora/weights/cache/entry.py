"""Manages an entry of the weight cache: a folder with a file for each layer of one model, quantized in one way."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fsdpqlora.system.atomic import atomic_write, write_json
from fsdpqlora.system.cache_locks import Lock, hold, remove_unless_in_use
from fsdpqlora.system.files import read_json_or_empty
from fsdpqlora.system.logging import Progress
from fsdpqlora.weights.cache.file import CacheFile, CacheFileWriter, DamagedFile
from fsdpqlora.weights.cache.listing import MANIFEST, entries, weights_folder

VERSION = 1  # of the files' layout and of the quantizers' output. Another version gets another entry
SUFFIX = ".weights"
NO_LAYER = "outside"
VERIFYING_THREADS = 4


def layer_of(key: str) -> str:
    """Returns `model.layers.7` from `model.layers.7.mlp.up_proj.weight`. The result is safe as a file's name."""
    found = re.match(r"(.*?\.\d+)\.", key)
    return re.sub(r"[^\w.]", "_", found[1]).lstrip(".") if found else NO_LAYER


class Entry:
    def __init__(self, manifest: dict[str, Any]) -> None:
        """`manifest` has everything that decides the content: the `model`, its `source` and the `quantizer`."""
        self.manifest = {"version": VERSION} | manifest
        digest = hashlib.sha256(json.dumps(self.manifest, sort_keys=True).encode()).hexdigest()[:16]
        self.name = re.sub(r"[^\w.-]", "_", Path(manifest["model"]).name).lstrip(".")[:80] + f"-{digest}"
        self.folder = weights_folder() / self.name
        self.sources = self.folder / "sources"  # downloads that are deleted once they are quantized
        self._in_use: Lock | None = None

    def hold(self) -> None:
        """Keeps `fsdpqlora cache remove` away for as long as this object, or a file that it opened, lives."""
        self._in_use = self._in_use or hold(self.folder)

    def lock_for_writing(self, waits: bool) -> Lock:
        """Makes this process the entry's only writer, and clears what a killed writer has left."""
        self.hold()
        lock = Lock(self.folder / "writing.lock", exclusive=True, waits=waits)
        for path in (*self.folder.glob(".*.partial"), *self.sources.rglob("*.incomplete")):
            path.unlink(missing_ok=True)
        if read_json_or_empty(self.folder / MANIFEST) != self.manifest:
            write_json(self.folder / MANIFEST, self.manifest)
        return lock

    def remove_outdated(self) -> None:
        """Removes the entries of a local model whose files have changed since, because nothing can use them again."""
        ours = self.manifest
        for folder, other in entries().items() if ours["origin"] == "folder" else ():
            if (other.get("model"), other.get("origin")) == (ours["model"], "folder") and other.get("source") != ours[
                "source"
            ]:
                with suppress(OSError):
                    remove_unless_in_use(folder)

    def remove(self) -> None:
        if self._in_use:
            self._in_use.release()
        self._in_use = None
        with suppress(OSError):
            remove_unless_in_use(self.folder)

    def open(self, layer: str) -> CacheFile:
        file = CacheFile(self._path(layer), self._in_use)
        if (file.header["entry"], file.header["layer"]) != (self.name, layer):
            raise DamagedFile(file.path)
        return file

    def layers(self) -> list[str]:
        """Returns all the layers of a complete entry, which every file lists. Empty if there is no file yet."""
        for layer in sorted(self.written()):
            with suppress(DamagedFile):
                return self.open(layer).header["layers"]
        return []

    def written(self) -> set[str]:
        return {path.name.removesuffix(SUFFIX) for path in self.folder.glob(f"*{SUFFIX}")}

    def written_bytes(self) -> int:
        return sum(self._path(layer).stat().st_size for layer in self.written())

    def source_bytes(self) -> int:
        """Returns the bytes of the downloads that an earlier run has left in the entry."""
        total = 0
        for path in self.sources.rglob("*"):
            with suppress(FileNotFoundError):  # that run may still be working
                total += path.stat().st_size
        return total

    def is_complete(self) -> bool:
        return bool(layers := self.layers()) and set(layers) <= self.written()

    def damaged(self, layers: set[str]) -> set[str]:
        """Reads the layers' files in full, and returns those that are not as they were written."""

        def is_damaged(layer: str) -> bool:
            try:
                self.open(layer).verify()
            except DamagedFile:
                return True
            return False

        found = set()
        with (
            ThreadPoolExecutor(VERIFYING_THREADS) as pool,
            Progress("Checking the weight cache", len(layers)) as progress,
        ):
            for layer, verdict in zip(layers, pool.map(is_damaged, layers), strict=True):
                found |= {layer} if verdict else set()
                progress.advance()
        return found

    def discard(self, layer: str) -> None:
        self._path(layer).unlink(missing_ok=True)

    @contextmanager
    def writing(self, layer: str, layers: list[str]) -> Iterator[tuple[Callable[..., Any], dict[str, Any]]]:
        """Yields `CacheFileWriter.add`, and the header to fill in. The file appears only when it is whole."""
        header: dict[str, Any] = {"entry": self.name, "layer": layer, "layers": layers}
        with atomic_write(self._path(layer)) as path, path.open("wb") as file:
            writer = CacheFileWriter(file)
            yield writer.add, header
            writer.finish(header)

    def _path(self, layer: str) -> Path:
        return self.folder / f"{layer}{SUFFIX}"
