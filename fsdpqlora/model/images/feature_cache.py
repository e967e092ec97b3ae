"""Keeps the tower's features on each machine's disk, one file for each image."""

import hashlib
import json
from importlib.metadata import version

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from fsdpqlora.data.images.image import Image
from fsdpqlora.errors import UserError
from fsdpqlora.model.cache.describe import source_of
from fsdpqlora.model.images.tower import tower_dtype
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.system.atomic import atomic_write, write_json
from fsdpqlora.system.cache_locks import Lock, hold
from fsdpqlora.system.files import cache_folder

VERSION = 1  # raise it if an image's pixels or the files' layout change


def bytes_per_token(spec: ModelSpec) -> int:
    assert spec.images
    return spec.images.rules.levels * spec.pretrained.hidden_size * tower_dtype(spec).itemsize


class FeatureCache:
    """The folder's name is a hash of all that decides a feature, apart from the image."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        assert spec.pretrained.image_processor
        parts = [VERSION, source_of(spec), spec.pretrained.image_processor.identity, tower_dtype(spec), device.type]
        parts += map(version, ("transformers", "torch", "pillow"))
        name = hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]
        self.folder = cache_folder() / "features" / name
        self._model_name = spec.pretrained.files.name
        self._bytes_per_token = bytes_per_token(spec)
        self._in_use: Lock | None = None

    def hold(self) -> None:
        """Makes the folder, which only this user can read, and keeps `fsdpqlora cache remove` away from it."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._in_use = hold(self.folder)
        if not (self.folder / "about.json").exists():
            write_json(self.folder / "about.json", {"sources": [f"image features of {self._model_name}"]})

    def has(self, digest: str, tokens: int) -> bool:
        try:
            return (self.folder / digest).stat().st_size > tokens * self._bytes_per_token
        except OSError:
            return False

    def read(self, image: Image) -> Tensor:
        try:
            return load((self.folder / image.digest).read_bytes())["features"]
        except (OSError, SafetensorError):
            cause = f"The features of {image.name} are missing or damaged in {self.folder}."
            raise UserError(cause, f"Run `fsdpqlora cache remove {self.folder.name}`, and try again.") from None

    def write(self, image: Image, features: Tensor) -> None:
        with atomic_write(self.folder / image.digest) as path:
            path.write_bytes(save({"features": features.cpu().contiguous()}))
