"""Saves what was trained: a PEFT adapter, LLaMA-Pro's new layers, or a whole model."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .config import Config, recipe_of
from .model import peft_format
from .model.build import Model
from .model.expand import MARK
from .model.model_format import write_model
from .model.pretrained import Pretrained
from .model.shards import whole
from .model.skeleton import build_skeleton
from .model.sources import read_whole
from .world import World

BLOCK_FILES = ("llama_pro_config.json", "llama_pro_blocks.safetensors")


def save_result(model: Model, config: Config, pretrained: Pretrained, folder: Path, world: World) -> None:
    """Every rank takes part in gathering. Rank 0 writes."""
    trained = {slot.name: slot.tensor for slot in model.slots if slot.tensor.requires_grad} | model.added_tensors()
    # One at a time, so that the device needs no room for them all.
    gathered = ((name, whole(tensor)) for name, tensor in trained.items())
    if not world.is_main:
        deque(gathered, maxlen=0)
        return
    tensors = ((name, tensor.to("cpu", copy=True)) for name, tensor in gathered)
    base = {"base_model_name_or_path": pretrained.files.name, "revision": config.revision}
    tokens = {"trainable_token_indices": dict.fromkeys(model.token_rows, pretrained.added_ids) or None}
    if model.plan:
        files = (peft_format.CONFIG_FILE, peft_format.WEIGHTS_FILE)
        peft_format.write_folder(folder, files, model.plan.peft_config | base | tokens, dict(tensors))
    elif recipe_of(config).method == "llama_pro":
        layers = {"new_layers": getattr(model.architecture, MARK), "base_is_expanded": bool(config.llama_pro_path)}
        peft_format.write_folder(folder, BLOCK_FILES, base | layers | tokens, dict(tensors))
    else:
        skeleton = build_skeleton(model.architecture, torch.float32, "eager", config.trust_remote_code)
        write_model(folder, skeleton, _with_the_rest(tensors, skeleton, model), pretrained.files)
    pretrained.tokenizer.save_pretrained(folder)


def _with_the_rest(trained: Iterator[tuple[str, Tensor]], skeleton: Any, model: Model) -> Iterator[tuple[str, Tensor]]:
    """Buffers and a vision tower come from the model's files."""
    state, done = skeleton.state_dict(keep_vars=True), set()
    for name, tensor in trained:
        done.add(id(state[name]))
        yield name, tensor
    for name, tensor in state.items():
        if id(tensor) not in done:
            done.add(id(tensor))
            yield name, read_whole(model.sources[name])
