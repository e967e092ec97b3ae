"""Saves what was trained: a PEFT adapter, LLaMA-Pro's new layers, or a whole model."""

from pathlib import Path

import torch
from torch import Tensor

from .atomic import write_json
from .config import Config, recipe_of
from .model.build import Model
from .model.expand import MARK
from .model.model_format import write_model, write_tensors
from .model.peft_format import write_adapter
from .model.pretrained import Pretrained
from .model.shards import whole
from .model.skeleton import build_skeleton
from .model.sources import read_whole
from .world import World


def save_result(model: Model, config: Config, pretrained: Pretrained, folder: Path, world: World) -> None:
    """All ranks gather the trained tensors, one at a time and in the same order. Rank 0 writes them."""
    trained = {slot.name: slot.tensor for slot in model.slots if slot.tensor.requires_grad} | model.added_tensors()
    if world.is_main:
        _write(model, trained, config, pretrained, folder)
    else:
        for tensor in trained.values():
            whole(tensor)
    world.wait_for_all()


def _write(model: Model, trained: dict[str, Tensor], config: Config, pretrained: Pretrained, folder: Path) -> None:
    def read(name: str) -> Tensor:
        """A whole model's buffers and vision tower are not trained, and come from its files."""
        return whole(trained[name]).to("cpu", copy=True) if name in trained else read_whole(model.sources[name])

    base = {
        "base_model_name_or_path": pretrained.files.name,
        "revision": config.revision,
        "trainable_token_indices": dict.fromkeys(model.token_rows, pretrained.added_ids) or None,
    }
    if model.plan:
        write_adapter(folder, model.plan.peft_config | base, {name: read(name) for name in trained})
    elif recipe_of(config).method == "llama_pro":
        write_tensors(folder, "llama_pro_blocks", ((name, read(name)) for name in trained))
        layers = {"new_layers": getattr(model.architecture, MARK), "base_is_expanded": bool(config.llama_pro_path)}
        write_json(folder / "llama_pro_config.json", base | layers)
    else:
        skeleton = build_skeleton(model.architecture, torch.float32, "eager", config.trust_remote_code)
        write_model(folder, skeleton, read, pretrained.files)
    if pretrained.tokenizer is not None:
        pretrained.tokenizer.save_pretrained(folder)
