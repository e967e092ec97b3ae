"""Writes a whole transformers model, holding one file's worth of it at a time."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from ..atomic import replacing
from .files import ModelFiles

FILE_BYTES = 2 * 2**30


def write_model(folder: Path, skeleton: Any, tensors: Iterable[tuple[str, Tensor]], origin: ModelFiles) -> None:
    """Takes tensors by the model's names, and stores them by those of the family's files. `config.json` comes last."""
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
        held |= {
            key: part.contiguous().clone() for key, part in revert_weight_conversion(skeleton, {name: tensor}).items()
        }
        total += tensor.nbytes
    flush()
    names = [f"model-{number:05}-of-{len(files):05}.safetensors" for number in range(1, len(files) + 1)]
    for index, name in enumerate(names if len(files) > 1 else ["model.safetensors"]):
        (folder / f".part-{index}").replace(folder / name)
    if len(files) > 1:
        weight_map = {key: name for name, keys in zip(names, files, strict=True) for key in keys}
        with replacing(folder / "model.safetensors.index.json") as file:
            file.write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))
    _write_description(folder, skeleton, origin)


def _write_description(folder: Path, skeleton: Any, origin: ModelFiles) -> None:
    try:
        generation = GenerationConfig.from_pretrained(origin.name, revision=origin.commit)
        generation.to_json_file(folder / "generation_config.json")
    except OSError:
        pass  # many models have none
    if skeleton._auto_class:
        custom_object_save(skeleton, folder, config=skeleton.config)
    skeleton.config.architectures = [type(skeleton).__name__]
    skeleton.config.save_pretrained(folder)
