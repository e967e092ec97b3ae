"""Writes tensors as safetensors files, sharded as transformers shards them."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from fsdpqlora.system.atomic import write_json

MAX_SHARD_BYTES = 2 * 2**30


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Writes one file with the usual permissions. safetensors alone would make one that only its owner can read."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Writes `stem.safetensors`, or several shards and an index."""
    files: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_tensors(held, folder / f".part-{len(files)}")
        files.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sum(part.nbytes for part in held.values()) + tensor.nbytes > MAX_SHARD_BYTES:
            flush()
        is_view = not tensor.is_contiguous() or tensor.untyped_storage().nbytes() != tensor.nbytes
        held[name] = tensor.clone(memory_format=torch.contiguous_format) if is_view else tensor
        total += tensor.nbytes
    flush()
    names = [f"{stem}-{number:05}-of-{len(files):05}.safetensors" for number in range(1, len(files) + 1)]
    for index, name in enumerate(names if len(files) > 1 else [f"{stem}.safetensors"]):
        (folder / f".part-{index}").replace(folder / name)
    if len(files) > 1:
        weight_map = {key: name for name, keys in zip(names, files, strict=True) for key in keys}
        index_file = folder / f"{stem}.safetensors.index.json"
        write_json(index_file, {"metadata": {"total_size": total}, "weight_map": weight_map})
