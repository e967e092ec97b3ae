"""Finds a model's files, in a folder or on the hub, and fetches its weights. Nothing here imports torch."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.errors import UserError, counted, short_list
from fsdpqlora.runs.file_names import own_code
from fsdpqlora.runs.record import read_record
from fsdpqlora.system.files import read_json
from fsdpqlora.system.hub_errors import explaining_hub_errors
from fsdpqlora.system.logging import log
from fsdpqlora.weights.download import check_room, download, download_sizes, files_in, with_repo_files
from fsdpqlora.weights.quant_methods import FORMAT_HINT, refuse_unreadable

GENERATION = "generation_config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference


@dataclass(frozen=True)
class ModelFiles:
    name: str  # what `from_pretrained` takes: a hub id or an absolute path
    commit: str | None  # None for a folder
    folder: Path
    weights: list[str]  # empty with `description_only` or --random_weights
    hashes: dict[str, str] = field(default_factory=dict)  # of the weight files on the hub

    @classmethod
    def locate(cls, config: ModelConfig, description_only: bool = False) -> "ModelFiles":
        """Checks that the files exist and can be trained. Downloads only config.json and the weight index."""
        flag = "llama_pro_path" if config.llama_pro_path else "model_name"
        name = config.llama_pro_path or config.model_name
        folder = Path(name).expanduser().absolute()
        _refuse_gguf(name, {name})
        check = partial(_weight_files, name, wanted=not (description_only or config.random_weights))
        if folder.is_dir():
            if config.revision:
                raise UserError(f"--revision is for models on the hub, and {name} is a folder.", "Remove it.")
            return cls(str(folder), None, folder, check(files_in(folder), folder.joinpath))
        if folder.exists() or name.startswith(("/", ".", "~")) or config.llama_pro_path:
            raise UserError(f"--{flag} {name} is not a folder.", "Pass the folder that holds the model's config.json.")
        with explaining_hub_errors(name):
            try:
                folder = Path(hub.hf_hub_download(name, "config.json", revision=config.revision)).parent
            except hub_errors.RemoteEntryNotFoundError:
                _refuse_gguf(name, set(hub.list_repo_files(name, revision=config.revision)))
                raise
            commit = folder.name

            def fetch(file: str) -> Path:
                return Path(hub.hf_hub_download(name, file, revision=commit))

            hashes = with_repo_files(
                name, folder, lambda files: {each: files[each] for each in check(set(files), fetch)}
            )
        return cls(name, commit, folder, list(hashes), hashes)

    @classmethod
    def of_a_tokenizer(cls, name: str) -> "ModelFiles":
        folder = Path(name).expanduser().absolute()
        if folder.is_dir():
            return cls(str(folder), None, folder, [])
        with explaining_hub_errors(name):
            folder = Path(hub.hf_hub_download(name, "tokenizer_config.json")).parent
        return cls(name, folder.name, folder, [])

    def fetch_file(self, file: str) -> Path | None:
        """Fetches a small optional file, and returns None if the model lacks it."""
        if self.commit and not (self.folder / file).exists():
            with suppress(hub_errors.EntryNotFoundError, hub_errors.HfHubHTTPError):
                hub.hf_hub_download(self.name, file, revision=self.commit)
        return self.folder / file if (self.folder / file).is_file() else None

    def fetch_files(self, names: re.Pattern[str]) -> list[Path]:
        if not self.commit:
            record = read_record(self.folder)  # a run's folder may hold the user's files too
            there = files_in(self.folder) & set(record.files) if record else files_in(self.folder)
            return [self.folder / file for file in sorted(filter(names.fullmatch, there))]
        with explaining_hub_errors(self.name):
            files = sorted(filter(names.fullmatch, with_repo_files(self.name, self.folder, set)))
            if missing := [file for file in files if not (self.folder / file).exists()]:
                download(self.name, self.folder, missing)
        return [self.folder / file for file in files]

    def fetch_code(self) -> list[Path]:
        """Fetches the model's custom Python modules, if its config or its tokenizer's config has an `auto_map`."""
        configs = filter(None, map(self.fetch_file, ("config.json", "tokenizer_config.json")))
        if not any("auto_map" in read_json(path) for path in configs):
            return []
        self.fetch_files(re.compile(r"\w+\.py"))
        return [self.folder / name for name in sorted(own_code(self.folder))]

    def stop_tokens(self, trained: Sequence[int] = ()) -> list[int]:
        """Returns the tokens that were trained to end an answer, and then the base model's own."""
        config = read_json(self.folder / "config.json")
        path = self.fetch_file(GENERATION)
        places = (read_json(path) if path else {}, config, config.get("text_config") or {})
        own: Any = next((place["eos_token_id"] for place in places if place.get("eos_token_id") is not None), [])
        return list(dict.fromkeys([*trained, *(own if isinstance(own, list) else [own])]))

    def check_room(self) -> None:
        """Refuses a download that the disk cannot hold."""
        if missing := self.missing():
            with explaining_hub_errors(self.name):
                check_room(self.name, self.folder, missing)

    def download_sizes(self) -> dict[str, int]:
        if not (missing := self.missing()):
            return {}
        with explaining_hub_errors(self.name):
            return download_sizes(self.name, self.folder, missing)

    def fetch_weights(self, only: Collection[str] | None = None) -> list[Path]:
        wanted = [file for file in self.weights if only is None or file in only]
        if missing := [file for file in self.missing() if file in wanted]:
            log.info(f"Downloading {counted(len(missing), 'weight file')} of {self.name}")
            with explaining_hub_errors(self.name):
                check_room(self.name, self.folder, missing)
                download(self.name, self.folder, missing)
        return [self.folder / file for file in wanted]

    def index_before_download(self) -> dict[str, str]:
        """Returns each tensor's file by its key, if the model has an index and its weights are still to be fetched."""
        if not self.missing() or self.weights[0] in WEIGHT_FILES:
            return {}
        index = next(path for single in WEIGHT_FILES if (path := self.fetch_file(f"{single}.index.json")))
        return read_json(index)["weight_map"]

    def missing(self) -> list[str]:
        return [file for file in self.weights if self.commit and not (self.folder / file).exists()]


def _weight_files(name: str, available: set[str], fetch: Callable[[str], Path], wanted: bool) -> list[str]:
    if "config.json" not in available:
        _refuse_gguf(name, available)
        if "adapter_config.json" in available:
            raise UserError(f"{name} is an adapter.", "Pass it as --init_adapter, and its base model as --model_name.")
        raise UserError(f"{name} has no config.json.", "Pass the folder of a transformers model.")
    if quantization := read_json(fetch("config.json")).get("quantization_config"):
        refuse_unreadable(name, quantization)
    elif "hf_quant_config.json" in available:
        refuse_unreadable(name, {"quant_method": "modelopt"})
    if not wanted:
        return []
    for single in WEIGHT_FILES:
        if single in available:
            return [single]
        if (index := f"{single}.index.json") in available:
            listed = set(read_json(fetch(index)).get("weight_map", {}).values())
            if missing := listed - available:
                raise UserError(
                    f"{name} lacks {short_list(missing)}, which {index} lists.", "Download or copy the model again."
                )
            return sorted(listed)
    _refuse_gguf(name, available)
    raise UserError(
        f"{name} has no weights: no {' or '.join(WEIGHT_FILES)}, nor an index.", "Download or copy it again."
    )


def _refuse_gguf(name: str, files: set[str]) -> None:
    if any(file.lower().endswith(".gguf") for file in files):
        raise UserError(f"{name} is in GGUF format, which cannot be trained.", FORMAT_HINT)
