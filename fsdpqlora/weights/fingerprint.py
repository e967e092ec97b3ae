"""Tells a model from its fine-tunes by a few values of each tensor, without reading it."""

import hashlib

from fsdpqlora.runs.migrations import fingerprint_like
from fsdpqlora.weights.bnb_checkpoint import BnbTensor
from fsdpqlora.weights.lazy import LazyStateDict, LazyTensor, numel
from fsdpqlora.weights.mxfp4_checkpoint import Mxfp4Tensor

VALUES = 64
PREFIX = "all:"  # names the method


def fingerprint(tensors: LazyStateDict) -> str:
    """Returns a hash that depends neither on the tensors' names nor on whether a tied one is stored twice."""
    samples = {
        _sample(source.codes if isinstance(source, BnbTensor | Mxfp4Tensor) else source) for source in tensors.values()
    }
    return PREFIX + hashlib.sha256("".join(sorted(samples)).encode()).hexdigest()


def has_fingerprint(tensors: LazyStateDict, recorded: str | None) -> bool:
    return recorded is None or recorded == fingerprint_like(recorded, tensors, fingerprint)


def _sample(source: LazyTensor) -> str:
    """Reads from the middle, as a table's first rows are those of special tokens, which training may never touch."""
    span = range(numel(source))[numel(source) // 2 :][:VALUES]
    return str(source.read(span).float().tolist()) if span else ""
