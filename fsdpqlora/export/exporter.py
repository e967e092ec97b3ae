"""Saves what was trained: a PEFT adapter, LLaMA-Pro's new layers, or a whole model."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .atomic import commit_folder, partial_folder, start_folder, sync, write_json
from .card import write_card
from .config import recipe_of
from .errors import writing
from .model.build import Blueprint, Model
from .model.expand import MARK
from .model.model_format import BLOCKS, BLOCKS_CONFIG, write_model, write_tensors
from .model.peft_format import CONFIG_FILE, write_adapter
from .model.shards import whole
from .model.skeleton import build_skeleton
from .model.sources import read_whole
from .run_folder import Record, RunFolder, result_files
from .watch import Watch
from .world import World


@dataclass(frozen=True)
class Exporter:
    model: Model
    blueprint: Blueprint
    run: RunFolder
    watch: Watch
    world: World

    def save(self, folder: Path) -> None:
        """All ranks gather the trained tensors, one at a time and in the same order. Rank 0 writes them."""
        waiting = self.model.trained_tensors()
        with self.world.together(), writing(f"The result cannot be written to {folder}"):
            try:
                if self.world.is_main:
                    self._write(waiting, folder)
                    self.describe(folder)
                    for path in (*result_files(folder), folder):
                        sync(path)
            finally:
                for name in list(waiting):  # on rank 0, what a failure left
                    self._gather(waiting, name)

    def save_best(self, facts: Record) -> None:
        best, world, failure = self.run.best, self.world, f"{self.run.best} cannot be written"
        try:
            with world.together(), writing(failure):
                if world.is_main:
                    write_json(start_folder(best) / "run.json", self.run.record | facts)
                    write_card(partial_folder(best), self.run.record | facts, str(best))
            self.save(partial_folder(best))
            with world.together(), writing(failure):
                if world.is_main:
                    commit_folder(best)
        finally:
            if world.is_main:
                shutil.rmtree(partial_folder(best), ignore_errors=True)

    def describe(self, folder: Path) -> None:
        """The small files that say how to use the trained tensors."""
        model, config, pretrained = self.model, self.blueprint.config, self.blueprint.pretrained
        base = {
            "base_model_name_or_path": pretrained.files.name,
            "revision": config.revision,
            "trainable_token_indices": dict.fromkeys(model.token_rows, pretrained.added_ids) or None,
        }
        if model.plan:
            write_json(folder / CONFIG_FILE, model.plan.peft_config | base)
        elif recipe_of(config).adds_layers:
            layers = {"new_layers": getattr(model.architecture, MARK), "base_is_expanded": bool(config.llama_pro_path)}
            write_json(folder / BLOCKS_CONFIG, base | layers)
        if pretrained.tokenizer is not None:
            pretrained.tokenizer.save_pretrained(folder)

    def _gather(self, waiting: dict[str, Tensor], name: str) -> Tensor:
        self.watch.show_progress()
        tensor = whole(waiting.pop(name))
        # Or the other ranks would run ahead, and take rank 0's writing for a stall.
        torch.get_device_module(self.world.device).synchronize()
        return tensor

    def _write(self, waiting: dict[str, Tensor], folder: Path) -> None:
        model, config = self.model, self.blueprint.config

        def read(name: str) -> Tensor:
            """A whole model's buffers and vision tower are not trained, and come from its files."""
            return (
                self._gather(waiting, name).to("cpu", copy=True) if name in waiting else read_whole(model.sources[name])
            )

        if model.plan:
            write_adapter(folder, {name: read(name) for name in list(waiting)})
        elif recipe_of(config).adds_layers:
            write_tensors(folder, BLOCKS, ((name, read(name)) for name in list(waiting)))
        else:
            skeleton = build_skeleton(model.architecture, torch.float32, "eager", config.trust_remote_code)
            write_model(folder, skeleton, read, self.blueprint.pretrained.files, self.run.record["end_tokens"])
