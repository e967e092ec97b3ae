"""Writes a transformers model as its base's files have it, with only what training changed."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.model.adapters.llama_pro import LLAMA_PRO_KEY
from fsdpqlora.model.hf.weight_mapping import FileLayout
from fsdpqlora.system.atomic import write_json
from fsdpqlora.system.files import read_json
from fsdpqlora.weights.lazy import numel, read_full
from fsdpqlora.weights.locate import ModelFiles
from fsdpqlora.weights.quantized_files import QuantizedSource
from fsdpqlora.weights.stop_tokens import GENERATION, own_stop_tokens, stop_tokens
from fsdpqlora.weights.writer import write_tensors

# Gives a weight by its name: whole, or quantized as several tensors by what follows its key.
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
    """Reads each weight once, by its name in the model. `changes` are to the text model's config, written last."""
    write_tensors(folder, "model", _as_stored(layout, read, dtype))
    for path in (*origin.fetch_files(COMPANIONS), *origin.fetch_code()):
        shutil.copyfile(path, folder / path.name)
    config = read_json(origin.folder / "config.json")
    own = own_stop_tokens(origin, config)
    if not set(end_tokens) <= set(own):
        ends = stop_tokens(end_tokens, origin)
        settings = read_json(folder / GENERATION) if (folder / GENERATION).exists() else {}
        settings.pop("_from_model_config", None)  # or transformers would take the end token from config.json again
        write_json(folder / GENERATION, settings | {"eos_token_id": ends[0] if len(ends) == 1 else ends})
    if end_tokens and end_tokens[0] not in own:
        changes = changes | {"eos_token_id": end_tokens[0]}
    edited = _edited_config(config, changes, dtype)
    write_json(
        folder / "config.json", edited | ({"quantization_config": quantization_config} if quantization_config else {})
    )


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
            if len(parts) == 1 and len(parts[0].shape) == tensor.ndim:  # which may have more rows than it had
                yield parts[0].key, tensor.clone() if number else tensor
                continue
            for part, values in zip(parts, tensor.flatten().split([numel(part) for part in parts]), strict=True):
                yield part.key, values.view(part.shape)
    for key, source in layout.others.items():
        yield key, read_full(source).to(dtype) if isinstance(source, QuantizedSource) else read_full(source)


def _edited_config(config: dict[str, Any], changes: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    edited = json.loads(json.dumps(config))
    text = edited.get("text_config") or edited
    for key, value in changes.items():
        if key != LLAMA_PRO_KEY:
            text[key] = value
        if key == LLAMA_PRO_KEY or key in edited:
            edited[key] = value
    for place in (edited, *(inner for inner in edited.values() if isinstance(inner, dict))):
        place.pop("quantization_config", None)
        for key in place.keys() & {"dtype", "torch_dtype"}:
            place[key] = place[key] and str(dtype).removeprefix("torch.")
    return edited
