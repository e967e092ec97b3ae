"""Finds a model's files, in a folder or on the hub, and fetches its weights. Nothing here imports torch."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from ..config import Config
from ..console import log
from ..errors import UserError, first_line, some
from .download import available_files, check_room, download, failed_download, files_in

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
INSTEAD = "Give the original model, or a bitsandbytes 4-bit copy of it."


@dataclass(frozen=True)
class ModelFiles:
    name: str  # what `from_pretrained` takes: a hub id or an absolute path
    commit: str | None  # None for a folder
    folder: Path
    weights: list[str]  # none if only the description was asked for

    @classmethod
    def locate(cls, config: Config, description_only: bool = False) -> "ModelFiles":
        """Checks that the files exist and are of a kind that trains. Downloads only two small ones."""
        flag, name = (
            ("llama_pro_path", config.llama_pro_path) if config.llama_pro_path else ("model_name", config.model_name)
        )
        folder = Path(name).expanduser().absolute()
        _refuse_gguf(name, {name})
        check = partial(_weight_files, name, wanted=not (description_only or config.random_weights))
        if folder.is_dir():
            if config.revision:
                raise UserError(f"--revision is for models on the hub, and {name} is a folder. Remove it.")
            return cls(str(folder), None, folder, check(files_in(folder), folder.joinpath))
        if folder.exists() or name.startswith(("/", ".", "~")) or config.llama_pro_path:
            raise UserError(f"--{flag} {name} is not a folder. Give the folder that holds the model's config.json.")
        with _explaining_hub_errors(name):
            try:
                folder = Path(hub.hf_hub_download(name, "config.json", revision=config.revision)).parent
            except hub_errors.RemoteEntryNotFoundError:
                _refuse_gguf(name, set(hub.list_repo_files(name, revision=config.revision)))
                raise
            commit, available = folder.name, available_files(name, folder)
            weights = check(available, lambda file: Path(hub.hf_hub_download(name, file, revision=commit)))
        return cls(name, commit, folder, weights)

    def check_room(self) -> None:
        """Refuses a download that the disk cannot hold."""
        if self._missing():
            with _explaining_hub_errors(self.name):
                check_room(self.name, self.folder, self._missing())

    def fetch_weights(self) -> list[Path]:
        if missing := self._missing():
            log.info(f"Downloading {len(missing)} weight file{'s' * (len(missing) > 1)} of {self.name}")
            with _explaining_hub_errors(self.name):
                download(self.name, self.folder, missing)
        return [self.folder / file for file in self.weights]

    def _missing(self) -> list[str]:
        return [file for file in self.weights if self.commit and not (self.folder / file).exists()]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Download or copy it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object. Download or copy it again.")
    return content


def _weight_files(name: str, available: set[str], fetch: Callable[[str], Path], wanted: bool) -> list[str]:
    if "config.json" not in available:
        _refuse_gguf(name, available)
        if "adapter_config.json" in available:
            raise UserError(f"{name} is an adapter. Give it as --init_adapter, and its base model as --model_name.")
        raise UserError(f"{name} has no config.json. Give the folder of a transformers model.")
    _refuse_other_quantizations(name, read_json(fetch("config.json")).get("quantization_config"))
    if not wanted:
        return []
    for single in WEIGHTS:
        if single in available:
            return [single]
        if (index := f"{single}.index.json") in available:
            listed = set(read_json(fetch(index)).get("weight_map", {}).values())
            if missing := listed - available:
                raise UserError(f"{name} lacks {some(missing)}, which {index} lists. Download or copy the model again.")
            return sorted(listed)
    _refuse_gguf(name, available)
    raise UserError(f"{name} has no weights: no {' or '.join(WEIGHTS)}, nor an index. Download or copy it again.")


def _refuse_gguf(name: str, files: set[str]) -> None:
    if any(file.lower().endswith(".gguf") for file in files):
        raise UserError(f"{name} is in GGUF format, which cannot be trained. {INSTEAD}")


def _refuse_other_quantizations(name: str, quantization: dict[str, Any] | None) -> None:
    if not quantization:
        return
    method = str(
        quantization.get("quant_method", "bitsandbytes" if "load_in_4bit" in quantization else "its own method")
    )
    if method != "bitsandbytes":
        floats = method == "compressed-tensors" and "float" in str(quantization.get("format"))
        raise UserError(f"{name} is quantized by {'FP8 ' * floats}{method.upper()}, which cannot be trained. {INSTEAD}")
    if not (quantization.get("load_in_4bit") or quantization.get("_load_in_4bit")):
        raise UserError(f"{name} is quantized to 8 bits by bitsandbytes, which cannot be trained. {INSTEAD}")


@contextmanager
def _explaining_hub_errors(name: str) -> Iterator[None]:
    sign_in = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except UserError:
        raise
    except hub_errors.GatedRepoError:
        raise UserError(f"{name} is gated. Ask for access at https://huggingface.co/{name}, then {sign_in}.") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise UserError(
            f"--model_name {name} is neither a folder in {os.getcwd()} nor a model on the Hugging Face hub. "
            f"Check the spelling; for a private model, {sign_in}."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise UserError(f"{name} has no such --revision. Give one of its branches, tags or commits.") from None
    except hub_errors.RemoteEntryNotFoundError:
        raise UserError(f"{name} on the hub has no config.json. Give --model_name a transformers model.") from None
    except Exception as error:  # the hub's client passes on the errors of its HTTP and file layers
        raise failed_download(name, error) from None
