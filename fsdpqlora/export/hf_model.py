"""Writes a transformers model in the file layout of its base model, changing only what training changed."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.model.adapters.llama_pro import LLAMA_PRO_KEY
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.hf.weight_mapping import FileLayout
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.atomic import write_json
from fsdpqlora.system.files import read_json
from fsdpqlora.weights.lazy import numel, read_full
from fsdpqlora.weights.locate import GENERATION, ModelFiles
from fsdpqlora.weights.quantized_files import QuantizedSource
from fsdpqlora.weights.writer import write_tensors

# A Reader returns a weight by name: one tensor, or a quantized weight's tensors by the suffixes of their keys.
Reader = Callable[[str], Tensor | dict[str, Tensor]]
COMPANIONS = re.compile(r"(generation|(\w+_)?(pre)?processor)_config\.json|(LICENSE|NOTICE|USE_POLICY)(\.md|\.txt)?")


def write_model(
    folder: Path,
    layout: FileLayout,
    read: Reader,
    origin: ModelFiles,
    changes: dict[str, Any],
    dtype: torch.dtype,
    end_tokens: Sequence[int] = (),
    quantization_config: dict[str, Any] | None = None,
) -> None:
    """Reads each weight once, by its name in the model. config.json is written last, with `changes` applied."""
    write_tensors(folder, "model", _as_stored(layout, read, dtype))
    for path in (*origin.fetch_files(COMPANIONS), *origin.fetch_code()):
        shutil.copyfile(path, folder / path.name)
    config = read_json(origin.folder / "config.json")
    base_ends = origin.stop_tokens()
    if not set(end_tokens) <= set(base_ends):
        ends = origin.stop_tokens(end_tokens)
        settings = read_json(folder / GENERATION) if (folder / GENERATION).exists() else {}
        settings.pop("_from_model_config", None)  # or transformers would take the end token from config.json again
        write_json(folder / GENERATION, settings | {"eos_token_id": ends[0] if len(ends) == 1 else ends})
    if end_tokens and end_tokens[0] not in base_ends:
        changes = changes | {"eos_token_id": end_tokens[0]}
    _edit_config(config, changes, dtype)
    if quantization_config:
        config["quantization_config"] = quantization_config
    write_json(folder / "config.json", config)


def write_image_settings(folder: Path, pretrained: Pretrained, record: RunRecord) -> None:
    """Writes the processor's settings as the run lowered them, if it had images."""
    if record.image_tokens and pretrained.image_processor:
        pretrained.image_processor.save(folder)


def config_changes(before: Any, after: Any) -> dict[str, Any]:
    """Returns what differs between two of transformers' configs, such as a larger vocabulary and more layers."""
    old = vars(before.get_text_config())
    new = vars(after.get_text_config())
    changes = {key: value for key, value in new.items() if not key.startswith("_") and value != old.get(key)}
    return changes | ({LLAMA_PRO_KEY: getattr(after, LLAMA_PRO_KEY)} if hasattr(after, LLAMA_PRO_KEY) else {})


def _as_stored(layout: FileLayout, read: Reader, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for name, copies in layout.parts.items():
        tensor = read(name)
        if isinstance(tensor, dict):
            yield from ((copies[0][0].key + suffix, part) for suffix, part in tensor.items())
            continue
        for number, parts in enumerate(copies):
            if len(parts) == 1 and len(parts[0].shape) == tensor.ndim:  # an embedding may have gained rows
                yield parts[0].key, tensor.clone() if number else tensor
                continue
            for part, values in zip(parts, tensor.flatten().split([numel(part) for part in parts]), strict=True):
                yield part.key, values.view(part.shape)
    for key, source in layout.others.items():
        yield key, read_full(source).to(dtype) if isinstance(source, QuantizedSource) else read_full(source)


def _edit_config(config: dict[str, Any], changes: dict[str, Any], dtype: torch.dtype) -> None:
    text_config = config.get("text_config") or config
    for key, value in changes.items():
        if key != LLAMA_PRO_KEY:
            text_config[key] = value
        if key == LLAMA_PRO_KEY or key in config:
            config[key] = value
    for section in (config, *(inner for inner in config.values() if isinstance(inner, dict))):
        section.pop("quantization_config", None)
        for key in section.keys() & {"dtype", "torch_dtype"}:
            section[key] = section[key] and str(dtype).removeprefix("torch.")
