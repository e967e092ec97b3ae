"""Tells a model from its fine-tunes by hashing a few values of each tensor."""

import hashlib

from fsdpqlora.runs.migrations import fingerprint_like
from fsdpqlora.weights.bnb_checkpoint import BnbTensor
from fsdpqlora.weights.cache.converted import ConvertedTensor
from fsdpqlora.weights.lazy import LazyStateDict, LazyTensor, numel
from fsdpqlora.weights.mxfp4_checkpoint import Mxfp4Tensor

VALUES = 64
PREFIX = "all:"  # names the hashing method


def fingerprint(tensors: LazyStateDict) -> str:
    """Returns a hash that depends neither on the tensors' names nor on whether a tied one is stored twice."""
    samples = set(map(sample_of, tensors.values()))
    return PREFIX + hashlib.sha256("".join(sorted(samples)).encode()).hexdigest()


def has_fingerprint(tensors: LazyStateDict, recorded: str | None) -> bool:
    return recorded is None or recorded == fingerprint_like(recorded, tensors, fingerprint)


def sample_of(source: LazyTensor) -> str:
    """Samples the middle, because an embedding's first rows belong to special tokens that training may never touch."""
    if isinstance(source, ConvertedTensor):
        return source.sample
    source = source.codes if isinstance(source, BnbTensor | Mxfp4Tensor) else source
    span = range(numel(source))[numel(source) // 2 :][:VALUES]
    return str(source.read(span).float().tolist()) if span else ""
