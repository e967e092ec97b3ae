"""Tells a model from its fine-tunes by a few values of each tensor, without reading it."""

import hashlib

from fsdpqlora.weights.bnb_checkpoint import BnbTensor
from fsdpqlora.weights.lazy import LazyStateDict, LazyTensor, numel
from fsdpqlora.weights.mxfp4_checkpoint import Mxfp4Tensor

VALUES = 64
PREFIX = "all:"  # format 1's had none


def fingerprint(tensors: LazyStateDict) -> str:
    """Returns a hash that depends neither on the tensors' names nor on whether a tied one is stored twice."""
    samples = {
        _sample(source.codes if isinstance(source, BnbTensor | Mxfp4Tensor) else source) for source in tensors.values()
    }
    return PREFIX + hashlib.sha256("".join(sorted(samples)).encode()).hexdigest()


def has_fingerprint(tensors: LazyStateDict, recorded: str | None) -> bool:
    if recorded is None:
        return True
    return recorded == (fingerprint(tensors) if recorded.startswith(PREFIX) else _as_format_1_made_it(tensors))


def _sample(source: LazyTensor) -> str:
    """Reads from the middle, as a table's first rows are those of special tokens, which training may never touch."""
    span = range(numel(source))[numel(source) // 2 :][:VALUES]
    return str(source.read(span).float().tolist()) if span else ""


def _as_format_1_made_it(tensors: LazyStateDict) -> str:
    digest = hashlib.sha256()
    names = sorted(name for name, source in tensors.items() if len(source.shape) > 1)
    for name in names[:: max(1, len(names) // 16)]:
        digest.update(str(tensors[name].read(range(min(VALUES, numel(tensors[name])))).float().tolist()).encode())
    return digest.hexdigest()
