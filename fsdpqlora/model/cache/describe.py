"""Works out from a model's config which cache entry it needs, and how large that is."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsdpqlora.config.flags import recipe_of
from fsdpqlora.model.hf.meta_model import init_on_meta
from fsdpqlora.model.hf.modules import find_layers, linear_layers, linear_shape, within_layer
from fsdpqlora.model.hf.moe import find_experts
from fsdpqlora.model.quantization.apply import is_sensitive, quantizer_of
from fsdpqlora.model.quantization.mxfp4 import Mxfp4Linear
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.weights.quant_methods import bytes_per_value

LARGE_MODEL_VALUES = 10**10  # a smaller model is quantized in seconds
MAX_WORTHWHILE_SHARE = 0.8  # of the files' size. Files that are 4-bit already load as fast as the cache
USUAL_FILE_BYTES = 5 * 10**9
FILES_AHEAD = 1  # downloaded beyond those that a layer needs


def base_on_meta(spec: ModelSpec) -> Any:
    """Returns transformers' model as its files describe it, without new layers or tokens."""
    return init_on_meta(spec.pretrained.hf_config, spec.precision.frozen, "eager", spec.config.trust_remote_code)


@dataclass(frozen=True)
class ModelSizes:
    """Holds estimates in bytes."""

    files: int
    cache: int  # 0 if nothing is quantized
    few_files: int  # the most that a download which deletes its files as it goes has on the disk
    merged: int
    is_worth_caching: bool

    @classmethod
    def of(cls, spec: ModelSpec, model: Any) -> "ModelSizes":
        pretrained = spec.pretrained
        itemsize = getattr(getattr(pretrained.hf_config, "dtype", None), "itemsize", 2)
        values = sum(weight.numel() for weight in model.parameters())
        layouts = find_experts(model).values()
        in_experts = sum(each.num_experts * math.prod(shape) for each in layouts for shape in each.shapes.values())
        in_linears = sum(math.prod(linear_shape(each)) for each in _quantized_linears(spec, model).values())
        files = values * itemsize
        if pretrained.quantization:
            packed = in_experts + (0 if pretrained.has_mxfp4_experts else in_linears)
            files -= packed * (itemsize - bytes_per_value(pretrained.quantization))
        cache = 0.0
        if quantizer_of(spec.config):
            in_experts *= spec.config.quantized_experts
            cache = (values - in_linears - in_experts) * itemsize * (not spec.config.random_weights)
            cache += in_linears * _bytes_per_value(spec) + in_experts * _bytes_per_value(spec, of_experts=True)
        layer = files / len(find_layers(model)[1])
        if spec.config.random_weights:
            files = 0
        elif drafts := getattr(pretrained.hf_config.get_text_config(), "num_nextn_predict_layers", 0):
            # A draft layer is no part of the model. It has its own embedding and head, and is cached as it is stored.
            unused = drafts * (layer + 2 * model.get_input_embeddings().weight.numel() * itemsize)
            files += unused
            cache += unused if cache else 0
        # A layer's files may begin and end inside other layers, and the head's file is kept for the last layer.
        few_files = min(files, layer + (FILES_AHEAD + 2) * USUAL_FILE_BYTES)
        is_worth_caching = values >= LARGE_MODEL_VALUES and 0 < cache <= MAX_WORTHWHILE_SHARE * files
        return cls(int(files), int(cache), int(few_files), values * spec.precision.compute.itemsize, is_worth_caching)


def manifest_of(spec: ModelSpec, model: Any, device: torch.device) -> dict[str, Any]:
    """Returns everything that decides an entry's content, and nothing else, so that many runs can share it."""
    config = spec.config
    files = spec.pretrained.files
    quantizer = quantizer_of(config)
    assert quantizer
    linears = {name: linear_shape(linear) for name, linear in _quantized_linears(spec, model).items()}
    experts = find_experts(model) if config.quantized_experts else {}
    sample = _sample_layer(spec)
    return {
        "model": files.name if files.commit else str(files.folder.resolve()),
        "origin": "random" if config.random_weights else "hub" if files.commit else "folder",
        "source": source_of(spec),
        "source_format": spec.pretrained.quantization,
        "quantizer": recipe_of(config).quantizer,
        "bits": sample.bits,
        "tensors": {name: str(each.dtype) for name, each in (*sample.named_parameters(), *sample.named_buffers())},
        "device": device.type if quantizer.depends_on_device else None,
        "layers": _digest(repr((linears, {name: tuple(layout) for name, layout in experts.items()}))),
    }


def source_of(spec: ModelSpec) -> Any:
    """Returns what identifies the model's weights, without reading them."""
    files = spec.pretrained.files
    if spec.config.random_weights:
        return {"seed": spec.config.seed, "config": _digest(spec.pretrained.hf_config.to_json_string())}
    if files.commit:
        return files.hashes  # and not the commit, which also changes with the README
    return {name: _stamp(files.folder / name) for name in ("config.json", *files.weights)}


def _quantized_linears(spec: ModelSpec, model: Any) -> dict[str, Any]:
    kept = spec.config.unquantized_linears
    bnb_settings = spec.pretrained.bnb_settings
    prefix, _ = find_layers(model)

    def is_kept(name: str) -> bool:
        if kept is not None:
            return within_layer(name, prefix) in kept
        return not bnb_settings and is_sensitive(model, name)

    linears = linear_layers(model, spec.probe.nonstandard_linears)
    return {name: linear for name, linear in linears.items() if not is_kept(name)}


def _sample_layer(spec: ModelSpec, of_experts: bool = False) -> Any:
    quantizer = quantizer_of(spec.config)
    assert quantizer
    with torch.device("meta"):
        linear = nn.Linear(4096, 4096, bias=False)
        if of_experts and spec.pretrained.has_mxfp4_experts:
            return Mxfp4Linear(linear, spec.precision.compute)
        return quantizer.replacing(linear, spec.config, spec.precision.compute)


def _bytes_per_value(spec: ModelSpec, of_experts: bool = False) -> float:
    sample = _sample_layer(spec, of_experts)
    return sum(each.nbytes for each in (*sample.parameters(), *sample.buffers())) / math.prod(sample.shape)


def _stamp(path: Path) -> list[int]:
    """Changes whenever the file does. A program can set the time of modification back, but not the time of change."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
