"""Writes a transformers model, or any other tensors, holding one file's worth at a time."""

import shutil
from collections.abc import Callable, Iterable, Sequence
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
from .files import ModelFiles, read_json

FILE_BYTES = 2 * 2**30
BLOCKS, BLOCKS_CONFIG = "llama_pro_blocks", "llama_pro_config.json"
GENERATION, COMPANIONS = "generation_config.json", ("preprocessor_config.json", "processor_config.json")


def write_model(
    folder: Path, skeleton: Any, read: Callable[[str], Tensor], origin: ModelFiles, end_tokens: Sequence[int] = ()
) -> None:
    """Reads each weight once, in the model's order and by its first name. `config.json` is written last."""
    first_names: dict[int, str] = {}
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), name)
    as_in_files = (revert_weight_conversion(skeleton, {name: read(name)}).items() for name in first_names.values())
    write_tensors(folder, "model", chain.from_iterable(as_in_files))
    for name in COMPANIONS:
        with suppress(OSError):  # most models have only some
            shutil.copyfile(cached_file(origin.name, name, revision=origin.commit) or "", folder / name)
    ends = stop_tokens(end_tokens, origin, skeleton.config)
    write_json(
        folder / GENERATION,
        _generation_settings(origin) | {"eos_token_id": ends[0] if len(ends) == 1 else ends or None},
    )
    if skeleton._auto_class:
        custom_object_save(skeleton, folder, config=skeleton.config)
    skeleton.config.architectures = [type(skeleton).__name__]
    skeleton.config.save_pretrained(folder)


def stop_tokens(trained: Sequence[int], origin: ModelFiles, architecture: Any) -> list[int]:
    """Those that were trained to end an answer, and then the base model's own."""
    own = _generation_settings(origin).get(
        "eos_token_id", getattr(architecture.get_text_config(), "eos_token_id", None)
    )
    return list(dict.fromkeys([*trained, *(own if isinstance(own, list) else [] if own is None else [own])]))


def _generation_settings(origin: ModelFiles) -> dict[str, Any]:
    try:
        settings = read_json(Path(cached_file(origin.name, GENERATION, revision=origin.commit)))
    except (OSError, TypeError):  # not every model has any
        return {}
    settings.pop("_from_model_config", None)  # or transformers would take the end token from config.json again
    return settings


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
        is_own = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        held[name] = tensor if is_own else tensor.clone(memory_format=torch.contiguous_format)  # not a part of another
        total += tensor.nbytes
    flush()
    names = [f"{stem}-{number:05}-of-{len(files):05}.safetensors" for number in range(1, len(files) + 1)]
    for index, name in enumerate(names if len(files) > 1 else [f"{stem}.safetensors"]):
        (folder / f".part-{index}").replace(folder / name)
    if len(files) > 1:
        weight_map = {key: name for name, keys in zip(names, files, strict=True) for key in keys}
        index_file = folder / f"{stem}.safetensors.index.json"
        write_json(index_file, {"metadata": {"total_size": total}, "weight_map": weight_map})
