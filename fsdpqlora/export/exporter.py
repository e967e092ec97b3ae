"""Saves what was trained: a PEFT adapter, LLaMA-Pro's new layers, or a whole model."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from fsdpqlora.config.flags import recipe_of
from fsdpqlora.data.images.processor import SETTINGS_FILES
from fsdpqlora.distributed.dtensor import full_tensor
from fsdpqlora.distributed.watchdog import Watchdog
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import UserError, explaining_write_errors
from fsdpqlora.export.hf_model import COMPANIONS, config_changes, write_image_settings, write_model
from fsdpqlora.export.hf_tokenizer import TOKENIZER_FILES, write_models_tokenizer
from fsdpqlora.export.model_card import CARD, model_card
from fsdpqlora.model.adapters.llama_pro import BLOCKS, BLOCKS_CONFIG, LLAMA_PRO_KEY
from fsdpqlora.model.adapters.serialization import CONFIG_FILE, write_adapter
from fsdpqlora.model.build import Model, file_layout_of
from fsdpqlora.model.hf.weight_mapping import FileLayout
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.own_files import checksum_of, has_been_edited
from fsdpqlora.runs.record import RunRecord, read_record
from fsdpqlora.runs.subfolders import commit_folder, partial_folder, recover_folder
from fsdpqlora.system.atomic import staging_folder, write_json
from fsdpqlora.system.files import names_in
from fsdpqlora.weights.lazy import read_full
from fsdpqlora.weights.locate import GENERATION, ModelFiles
from fsdpqlora.weights.writer import write_tensors


@dataclass(frozen=True)
class Exporter:
    model: Model
    run: RunFolder
    watchdog: Watchdog
    world: World

    def save_result(self, step: int) -> None:
        self._save(self.run.replacing_result(step), f"The result cannot be written to {self.run.path}")

    def save_best(self, record: RunRecord) -> None:
        self._save(self._replacing_best(record), f"{self.run.best} cannot be written")

    def describe(self, folder: Path) -> None:
        """Writes the small files that say how to use the trained tensors."""
        model = self.model
        config = self.model.spec.config
        pretrained = self.model.spec.pretrained
        tables = [
            model.adapter_spec.saved_names.name(name) if model.adapter_spec else name for name in model.token_rows
        ]
        base = {
            "base_model_name_or_path": pretrained.files.name,
            "revision": config.revision,
            "trainable_token_indices": dict.fromkeys(tables, pretrained.added_ids) or None,
        }
        if model.adapter_spec:
            write_json(folder / CONFIG_FILE, model.adapter_spec.peft_config | base)
        elif recipe_of(config).adds_layers:
            new_layers = getattr(model.hf_config, LLAMA_PRO_KEY)
            layers = {"new_layers": new_layers, "base_is_expanded": bool(config.llama_pro_path)}
            write_json(folder / BLOCKS_CONFIG, base | layers)
        if pretrained.tokenizer is not None:
            pretrained.shipped_tokenizer.save_pretrained(folder)
        write_image_settings(folder, pretrained, self.run.record)

    def _save(self, destination: AbstractContextManager[Path], failure: str) -> None:
        """All ranks gather the trained tensors, one at a time and in the same order. Rank 0 writes them."""
        pending = self.model.trained_tensors()
        order = list(self._layout.parts) if recipe_of(self.model.spec.config).trains_all else list(pending)
        with self.world.together(), explaining_write_errors(failure):
            try:
                if self.world.is_main:
                    with destination as folder:
                        self._write(pending, folder)
            finally:
                # If rank 0 failed to write, it must still join the remaining all-gathers.
                for name in [name for name in order if name in pending]:
                    self._gather(pending, name)

    @contextmanager
    def _replacing_best(self, record: RunRecord) -> Iterator[Path]:
        best = self.run.best
        if best.exists() and not read_record(best):
            raise UserError(f"{best} exists and holds no run, so the best result is not saved.")
        recover_folder(best)
        with staging_folder(partial_folder(best)) as folder:
            yield folder
            text = model_card(record, str(best)).encode()
            earlier = read_record(best)
            record = replace(record, files=[*names_in(folder), CARD, "run.json"], card_checksums=[checksum_of(text)])
            is_edited = earlier and earlier.card_checksums and has_been_edited(best / CARD, earlier)
            (folder / CARD).write_bytes((best / CARD).read_bytes() if is_edited else text)
            write_json(folder / "run.json", record.as_json())
            commit_folder(best)

    @cached_property
    def _layout(self) -> FileLayout:
        return file_layout_of(self.model.spec, self.model.stored)

    def _gather(self, pending: dict[str, Tensor], name: str) -> Tensor:
        self.watchdog.feed()
        tensor = full_tensor(pending.pop(name))
        # Without synchronizing, the other ranks would run ahead and mistake rank 0's writing for a stall.
        torch.get_device_module(self.world.device).synchronize()
        return tensor

    def _write(self, pending: dict[str, Tensor], folder: Path) -> None:
        model = self.model
        config = model.spec.config

        def read(name: str) -> Tensor:
            if name in pending:
                return self._gather(pending, name).to("cpu", copy=True)
            return read_full(model.sources[name])  # a full fine-tune's buffers and vision tower are not trained

        if recipe_of(config).trains_all:
            pretrained = model.spec.pretrained
            ends = self.run.record.end_tokens
            changes = config_changes(pretrained.hf_config, model.hf_config)
            write_model(folder, self._layout, read, pretrained.files, changes, torch.float32, ends)
            write_models_tokenizer(folder, pretrained, config.tokenizer_name, ends, config.trust_remote_code)
            write_image_settings(folder, pretrained, self.run.record)
            return
        if model.adapter_spec:
            write_adapter(folder, {name: read(name) for name in list(pending)}, model.adapter_spec.saved_names)
        else:
            write_tensors(folder, BLOCKS, ((name, read(name)) for name in list(pending)))
        self.describe(folder)


def result_names(spec: ModelSpec, has_images: bool) -> list[str]:
    """Returns the names of the files that a result will have, except for the weight files."""
    config = spec.config
    pretrained = spec.pretrained
    recipe = recipe_of(config)
    for_images = SETTINGS_FILES if has_images else ()
    if recipe.trains_all:
        origin = ModelFiles.of_a_tokenizer(config.tokenizer_name) if config.tokenizer_name else pretrained.files
        paths = [*pretrained.files.fetch_files(COMPANIONS), *pretrained.files.fetch_code()]
        paths += [*origin.fetch_files(TOKENIZER_FILES), *origin.fetch_code()]
        return ["config.json", GENERATION, "tokenizer_config.json", *for_images, *(path.name for path in paths)]
    with tempfile.TemporaryDirectory() as scratch:
        if pretrained.tokenizer is not None:
            pretrained.shipped_tokenizer.save_pretrained(scratch)
        return [CONFIG_FILE if recipe.adapter else BLOCKS_CONFIG, *for_images, *names_in(Path(scratch))]
