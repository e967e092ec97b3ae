"""Writes a transformers model, or any other tensors, holding one file's worth at a time."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import cached_file

from ..atomic import write_json
from .files import ModelFiles

FILE_BYTES = 2 * 2**30
COMPANIONS = ("generation_config.json", "preprocessor_config.json", "processor_config.json")


def write_model(folder: Path, skeleton: Any, read: Callable[[str], Tensor], origin: ModelFiles) -> None:
    """Reads each weight once, in the model's order and by its first name. `config.json` is written last."""
    first_names: dict[int, str] = {}
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), name)
    as_in_files = (revert_weight_conversion(skeleton, {name: read(name)}).items() for name in first_names.values())
    write_tensors(folder, "model", chain.from_iterable(as_in_files))
    for name in COMPANIONS:
        with suppress(OSError):  # most models have only some
            shutil.copyfile(cached_file(origin.name, name, revision=origin.commit) or "", folder / name)
    if skeleton._auto_class:
        custom_object_save(skeleton, folder, config=skeleton.config)
    skeleton.config.architectures = [type(skeleton).__name__]
    skeleton.config.save_pretrained(folder)


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """As `stem.safetensors`, or as several files and an index in transformers' manner."""
    files: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(held, folder / f".part-{len(files)}", metadata={"format": "pt"})
        files.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sum(part.nbytes for part in held.values()) + tensor.nbytes > FILE_BYTES:
            flush()
        held[name] = tensor.clone(memory_format=torch.contiguous_format)  # a view would share its memory with others
        total += tensor.nbytes
    flush()
    names = [f"{stem}-{number:05}-of-{len(files):05}.safetensors" for number in range(1, len(files) + 1)]
    for index, name in enumerate(names if len(files) > 1 else [f"{stem}.safetensors"]):
        (folder / f".part-{index}").replace(folder / name)
    if len(files) > 1:
        weight_map = {key: name for name, keys in zip(names, files, strict=True) for key in keys}
        index_file = folder / f"{stem}.safetensors.index.json"
        write_json(index_file, {"metadata": {"total_size": total}, "weight_map": weight_map})
