"""Defines a checkpoint's files: torch.distributed.checkpoint's own, and a manifest with their checksums."""

import hashlib
import io
import json
import pickle
import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor
from torch.distributed.checkpoint.metadata import StorageMeta, TensorStorageMetadata
from torch.futures import Future

from fsdpqlora.errors import UserError, first_line
from fsdpqlora.runs.file_names import MANIFEST
from fsdpqlora.runs.migrations import CHECKPOINT_VERSION, migrate_manifest
from fsdpqlora.weights.lazy import LazyStateDict

FILE_BYTES = 2**28
# A key is one of these prefixes, followed by the tensor's name in the saved result.
WEIGHTS_PREFIX = "weights/"
OPTIMIZER_PREFIX = "optimizer/"
# torch pickles the index. Unpickling accepts only these names.
PLAIN_DATA = {
    "torch": {"Size", "float32"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


class DamagedCheckpoint(Exception):
    pass


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def write_manifest(folder: Path, state: dict[str, Any], files: dict[str, str]) -> None:
    content = {"format_version": CHECKPOINT_VERSION, "state": state, "files": files}
    (folder / MANIFEST).write_text(json.dumps(content | {"checksum": _own_checksum(content)}, indent=2) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        is_whole = content.pop("checksum") == _own_checksum(content)
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        is_whole = False
    if not is_whole:
        raise DamagedCheckpoint(f"{MANIFEST} is missing or does not match its checksum")
    return migrate_manifest(content, folder)


def verify(folder: Path, files: Iterable[tuple[str, str]]) -> None:
    for name, expected in files:
        try:
            if checksum(folder / name) != expected:
                raise DamagedCheckpoint(f"{name} does not match its checksum")
        except OSError as error:
            raise DamagedCheckpoint(f"{name} cannot be read: {error.strerror}") from None


def _own_checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


class CheckpointWriter(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[Any]]:
        """Writes several files, because torch keeps a pinned copy of a file's tensors until the file is closed."""
        parts = [list[Any]()]
        size = 0
        for item in plan.items:
            if size > FILE_BYTES:
                parts.append([])
                size = 0
            parts[-1].append(item)
            size += 4 * item.tensor_data.chunk.sizes.numel() if item.tensor_data else 0
        results: list[Any] = []
        for number, items in enumerate(parts):
            names = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number or ''}")
            results += super().write_data(replace(plan, items=items, storage_data=names), planner).wait()
        done = Future[list[Any]]()
        done.set_result(results)
        return done

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # without the path, which would be one more class to unpickle


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not plain data")
        return super().find_class(module, name)


class CheckpointReader(dcp.FileSystemReader):
    """Restricts what the index may unpickle. torch applies `weights_only` only to the tensors."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._lock = threading.Lock()
        self._last = dict[str, Tensor]()

    @cached_property
    def index(self) -> dcp.Metadata:
        try:
            index = _Unpickler(io.BytesIO(Path(self.path, ".metadata").read_bytes())).load()
            if not all(isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
                raise ValueError("it lists more than tensors")
        except Exception as error:  # unpickling can raise anything
            raise UserError(f"The index of the checkpoint {self.path} cannot be opened: {first_line(error)}.") from None
        return index

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.index

    def whole(self, key: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a full tensor. The last tensor is cached, because callers read its chunks in turn."""
        with self._lock:
            if key not in self._last:
                self._last = {key: torch.empty(shape)}
                with warnings.catch_warnings(action="ignore"):  # torch warns about reading in a single process
                    dcp.load(self._last, storage_reader=self, no_dist=True)
            return self._last[key]

    def shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        entries: Any = self.index.state_dict_metadata.items()
        return {key.removeprefix(prefix): tuple(entry.size) for key, entry in entries if key.startswith(prefix)}


@dataclass(frozen=True, eq=False)
class CheckpointTensor:
    reader: CheckpointReader
    key: str
    shape: tuple[int, ...]

    def read(self, span: range) -> Tensor:
        return self.reader.whole(self.key, self.shape).flatten()[span.start : span.stop].clone()


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def trained_tensors(folder: Path) -> LazyStateDict:
    try:
        verify(folder, read_manifest(folder)["files"].items())
    except DamagedCheckpoint as damage:
        raise UserError(f"The checkpoint {folder} is damaged: {damage}.", "Pass another checkpoint.") from None
    reader = CheckpointReader(folder)
    shapes = reader.shapes(WEIGHTS_PREFIX)
    return {name: CheckpointTensor(reader, WEIGHTS_PREFIX + name, shape) for name, shape in shapes.items()}
