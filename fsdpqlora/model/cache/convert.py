"""Turns a layer of a model's files into a file of the weight cache, and the cache back into the model's tensors.

A file's header has three tables. `modules` has the codes and scales of each quantized module. `converted` describes the
tensors that went into those modules. `kept` has all other tensors, as the model's files store them.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.model.cache.describe import base_on_meta
from fsdpqlora.model.experts.layer import replace_experts
from fsdpqlora.model.experts.quantize import quantize_experts
from fsdpqlora.model.hf.moe import find_experts
from fsdpqlora.model.hf.weight_mapping import map_weights
from fsdpqlora.model.load import LoadTarget, load_weights
from fsdpqlora.model.parallel.fsdp import allocate
from fsdpqlora.model.quantization.apply import quantize
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.model.quantization.mxfp4 import Mxfp4Linear
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.weights.cache.converted import ConvertedTensor
from fsdpqlora.weights.cache.entry import Entry, layer_of
from fsdpqlora.weights.fingerprint import sample_of
from fsdpqlora.weights.lazy import LazyStateDict, LazyTensor, chunk_ranges, numel, walk
from fsdpqlora.weights.quantized_files import group_quantized_tensors, stored_format
from fsdpqlora.weights.readers import list_tensors


class Converter:
    """Quantizes as a run from the files does, by the same code, one module at a time."""

    def __init__(self, spec: ModelSpec, entry: Entry, all_layers: list[str], device: torch.device) -> None:
        self._spec = spec
        self._entry = entry
        self._all_layers = all_layers
        self._device = device
        self._original = base_on_meta(spec)  # for finding the weights' names
        self._model = base_on_meta(spec)
        layouts = find_experts(self._model)
        replace_experts(self._model, layouts, spec.precision.compute)
        self._experts = {name: self._model.get_submodule(name) for name in layouts}

    def write(self, raw: LazyStateDict, layers: list[str]) -> Iterator[str]:
        """Writes the files of `layers`, and yields each name. `raw` has their tensors, and may have others too."""
        is_random = self._spec.config.random_weights
        pretrained = self._spec.pretrained
        stored = raw if is_random else group_quantized_tensors(raw, pretrained.quantization)
        sources = (
            dict(raw) if is_random else map_weights(self._original, stored, pretrained.files.name, is_partial=True)
        )
        keys = {id(source): key for key, source in stored.items()}
        targets: dict[str, list[tuple[LoadTarget, list[str]]]] = {layer: [] for layer in layers}
        for target, source in self._quantize(sources):
            used = [keys[id(part)] for part in walk(source) if id(part) in keys]
            targets.get(layer_of(used[0]), []).append((target, used))
        for layer in layers:
            with self._entry.writing(layer, self._all_layers) as (add, header):
                header |= {"modules": [], "converted": {}}
                for target, used in targets[layer]:
                    header["converted"] |= {key: _describe(stored[key], target, len(header["modules"])) for key in used}
                    header["modules"].append(self.write_module(target, add))
                own = [key for key in raw if layer_of(key) == layer and not is_random]
                kept = [key for key in own if _belongs_to(key, stored) not in (None, *header["converted"])]
                header["kept"] = {key: add(raw[key].shape, _chunks(raw[key])) for key in kept}
            yield layer

    def write_module(self, target: LoadTarget, add: Callable[..., Any]) -> dict[str, Any]:
        config = self._spec.config
        module = target.module
        allocate(module, lambda weight: torch.empty_like(weight, device=self._device))
        module.to(self._device)
        load_weights([target], self._device, 1, config.loading_workers, config.read_ahead, label=None)
        places = {name: add(each.shape, each.flatten().split(2**22)) for name, each in quantized_state(module).items()}
        module.to("meta")
        return places

    def _quantize(self, sources: LazyStateDict) -> list[tuple[LoadTarget, LazyTensor]]:
        """Replaces the modules that `sources` has. Returns each one's target and its original weight."""
        spec = self._spec
        pretrained = spec.pretrained
        nonstandard = spec.probe.nonstandard_linears
        quantize(self._model, sources, spec.config, spec.precision.compute, nonstandard, pretrained.bnb_settings)
        if spec.config.quantized_experts:
            quantize_experts(self._experts, sources, spec.config, pretrained.has_mxfp4_experts)
        names = [name.removesuffix(".codes") for name in sources if name.endswith(".codes")]
        targets = [
            LoadTarget(name, sources[f"{name}.codes"], self._model.get_submodule(name), "codes") for name in names
        ]
        return [(target, sources.get(target.name) or sources[f"{target.name}.weight"]) for target in targets]


def quantized_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in (*module.named_parameters(), *module.named_buffers()) if name != "bias"}


def read_entry(entry: Entry, spec: ModelSpec) -> LazyStateDict:
    """Returns the tensors of the model's files as `stored_tensors` does, or the quantized random weights."""
    kept: LazyStateDict = {}
    converted: LazyStateDict = {}
    originals = cache(partial(_fetch_originals, spec))
    for layer in entry.layers():
        file = entry.open(layer)
        header = file.header
        kept |= {key: file.tensor(place) for key, place in header["kept"].items()}
        states = [{name: file.tensor(place) for name, place in module.items()} for module in header["modules"]]
        for key, facts in header["converted"].items():
            original = partial(lambda key: originals(layer_of(key))[key], key)
            state = states[facts["module"]]
            converted[key] = ConvertedTensor(tuple(facts["shape"]), facts["format"], facts["sample"], state, original)
    return group_quantized_tensors(kept, spec.pretrained.quantization) | converted


def _fetch_originals(spec: ModelSpec, layer: str) -> LazyStateDict:
    """Returns a layer's unquantized tensors, which LLaMA-Pro's new layers start from."""
    files = spec.pretrained.files
    holding = {file for key, file in files.index_before_download().items() if layer_of(key) == layer}
    raw = list_tensors(files.fetch_weights(only=holding or None))
    own = {key: source for key, source in raw.items() if layer_of(key) == layer}
    return group_quantized_tensors(own, spec.pretrained.quantization)


def _describe(source: LazyTensor, target: LoadTarget, module: int) -> dict[str, Any]:
    is_mxfp4 = isinstance(target.module, QuantizedExperts) and isinstance(target.module.matrix, Mxfp4Linear)
    form = "mxfp4" if is_mxfp4 else stored_format(source)  # random weights have no format of their own
    return {"shape": source.shape, "format": form, "sample": sample_of(source), "module": module}


def _belongs_to(raw_key: str, stored: LazyStateDict) -> str | None:
    """Returns `X.weight` for `X.weight_scale_inv`, or None for a tensor that is never read."""
    return next((raw_key[:end] for end in range(len(raw_key), 0, -1) if raw_key[:end] in stored), None)


def _chunks(source: LazyTensor) -> Iterator[Tensor]:
    return map(source.read, chunk_ranges(range(numel(source))))
