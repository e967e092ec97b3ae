"""Finds a model's files, in a folder or on the hub, and fetches its weights. Nothing here imports torch."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from ..config import Config
from ..errors import UserError, first_line, some

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"


@dataclass(frozen=True)
class ModelFiles:
    name: str  # what `from_pretrained` takes: a hub id or an absolute path
    commit: str | None  # None for a folder
    folder: Path
    weights: list[str]

    @classmethod
    def locate(cls, config: Config) -> "ModelFiles":
        """Checks that the files exist, and downloads only two small ones."""
        name, folder = config.model_name, Path(config.model_name).expanduser().absolute()
        if folder.is_dir():
            if not (folder / "config.json").is_file():
                raise UserError(f"{name} has no config.json. Give --model_name the folder of a transformers model.")
            return cls(str(folder), None, folder, _weight_files(name, _files_in(folder), folder.joinpath))
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise UserError(
                f"--model_name {name} is not a folder. Give the folder that holds config.json, or a hub id."
            )
        with _explaining_hub_errors(name):
            folder = Path(hub.hf_hub_download(name, "config.json")).parent
            commit = folder.name
            try:
                available = set(hub.list_repo_files(name, revision=commit))
            except Exception:  # without the hub, the cache may still hold the whole model
                available = _files_in(folder)
            weights = _weight_files(
                name, available, lambda file: Path(hub.hf_hub_download(name, file, revision=commit))
            )
        return cls(name, commit, folder, weights)

    def fetch_weights(self) -> list[Path]:
        paths = [self.folder / file for file in self.weights]
        if self.commit and not all(path.exists() for path in paths):
            with _explaining_hub_errors(self.name):
                hub.snapshot_download(self.name, revision=self.commit, allow_patterns=self.weights)
        return paths


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Download or copy it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object. Download or copy it again.")
    return content


def _files_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def _weight_files(name: str, available: set[str], fetch: Callable[[str], Path]) -> list[str]:
    if WEIGHTS in available:
        return [WEIGHTS]
    if INDEX not in available:
        raise UserError(f"{name} has no weights: neither {WEIGHTS} nor {INDEX}. Download or copy the model again.")
    listed = set(read_json(fetch(INDEX)).get("weight_map", {}).values())
    if missing := listed - available:
        raise UserError(f"{name} lacks {some(missing)}, which {INDEX} lists. Download or copy the model again.")
    return sorted(listed)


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
    except hub_errors.RemoteEntryNotFoundError:
        raise UserError(f"{name} on the hub has no config.json. Give --model_name a transformers model.") from None
    except Exception as error:  # the hub's client passes on the errors of its HTTP and file layers
        raise UserError(
            f"{name} is not a folder here and could not be downloaded ({first_line(error.__cause__ or error)}). "
            "Check the name, the network and the free disk space."
        ) from None
