"""Fills a cache entry layer by layer, each as soon as its files have arrived."""

import shutil
from collections import defaultdict
from pathlib import Path

import torch

from fsdpqlora.errors import UserError
from fsdpqlora.model.cache.convert import Converter
from fsdpqlora.model.cache.describe import FILES_AHEAD, base_on_meta
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.system.logging import Progress
from fsdpqlora.weights.bnb_checkpoint import STATE
from fsdpqlora.weights.cache.entry import Entry, layer_of
from fsdpqlora.weights.downloader import Downloader
from fsdpqlora.weights.lazy import LazyStateDict
from fsdpqlora.weights.random_init import random_sources
from fsdpqlora.weights.readers import list_tensors


class OutdatedIndex(Exception):
    """A file holds other tensors than the index lists, so the model cannot be converted a few files at a time."""


class FillOrder:
    """Orders the missing layers so that few files are needed at once. Some models scatter a layer over their files."""

    def __init__(self, index: dict[str, str], written: set[str]) -> None:
        """`index` has each tensor's file by its key."""
        self.index = index
        files: dict[str, set[str]] = defaultdict(set)
        for key, file in index.items():
            files[layer_of(key)].add(file)
        self.all_layers = sorted(files)
        waiting = [layer for layer in self.all_layers if layer not in written]
        # Which layers a bitsandbytes checkpoint leaves in 16 bits shows only in all its files. They are small.
        self.is_at_once = any(STATE in key for key in index)
        self.files_by_layer: dict[str, list[str]] = {}
        self.files: list[str] = []  # in the order of their first use
        while waiting:
            seen = set(self.files)
            layer = min(waiting, key=lambda layer: (len(files[layer] - seen), min(files[layer] - seen, default="")))
            waiting.remove(layer)
            self.files_by_layer[layer] = sorted(files[layer])
            self.files += sorted(files[layer] - seen)
        if self.is_at_once and self.files:
            self.files = sorted(set(index.values()))

    def files_to_request(self, layer: str) -> list[str]:
        last = max(map(self.files.index, self.files_by_layer[layer]))
        return self.files if self.is_at_once else self.files[: last + 1 + FILES_AHEAD]

    def files_needed_after(self, layer: str) -> set[str]:
        layers = list(self.files_by_layer)
        return {file for later in layers[layers.index(layer) + 1 :] for file in self.files_by_layer[later]}

    def peak_bytes(self, sizes: dict[str, int]) -> int:
        """Returns the most that the downloads take at once, if each is deleted after its last use."""
        peak = 0
        needed = set(self.files)
        for layer in self.files_by_layer:
            peak = max(peak, sum(sizes.get(file, 0) for file in self.files_to_request(layer) if file in needed))
            needed = self.files_needed_after(layer)
        return peak


def fill(spec: ModelSpec, entry: Entry, downloader: Downloader, device: torch.device) -> None:
    """Writes the files that the entry lacks. The caller has locked it for writing."""
    if spec.config.random_weights:
        sources = random_sources(base_on_meta(spec), spec.config.seed, device)
        all_layers = sorted(set(map(layer_of, sources)))
        missing = [layer for layer in all_layers if layer not in entry.written()]
        with Progress("Filling the weight cache", len(missing)) as progress:
            for _ in Converter(spec, entry, all_layers, device).write(sources, missing):
                progress.advance()
        return
    files = spec.pretrained.files
    index = files.index_before_download()
    if not index:
        listings = {name: _list(name, downloader) for name in files.weights}
        index = {key: name for name, tensors in listings.items() for key in tensors}
    order = FillOrder(index, entry.written())
    converter = Converter(spec, entry, order.all_layers, device)
    layers = list(order.files_by_layer)
    discarded: set[str] = set()
    with Progress("Filling the weight cache", len(layers)) as progress:
        for batch in [layers] if order.is_at_once and layers else ([layer] for layer in layers):
            wanted = order.files_to_request(batch[0]) if downloader.own_folder else order.files
            downloader.request(name for name in wanted if name not in discarded)
            for layer in converter.write(_tensors_of(batch, order, downloader), batch):
                for name in set(order.files_by_layer[layer]) - order.files_needed_after(layer):
                    downloader.discard(name)
                    discarded.add(name)
                progress.advance()
    shutil.rmtree(entry.sources, ignore_errors=True)


def _tensors_of(layers: list[str], order: FillOrder, downloader: Downloader) -> LazyStateDict:
    raw: LazyStateDict = {}
    for name in order.files if order.is_at_once else order.files_by_layer[layers[0]]:
        tensors = _list(name, downloader)
        if any(key not in order.index for key in tensors):
            raise OutdatedIndex(f"{name} holds tensors that the model's index does not list")
        raw |= {key: each for key, each in tensors.items() if order.is_at_once or layer_of(key) == layers[0]}
    if lacking := [key for key in order.index if key not in raw and layer_of(key) in layers]:
        raise OutdatedIndex(f"{lacking[0]} is not in the file that the model's index names")
    return raw


def _list(name: str, downloader: Downloader) -> LazyStateDict:
    paths: list[Path] = downloader.fetch([name])
    try:
        return list_tensors(paths)
    except UserError:
        downloader.discard(name)  # so that the next start downloads it again
        raise
