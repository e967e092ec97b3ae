"""Defines the stand-in for a tensor of a model's files whose quantized form is in the weight cache."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fsdpqlora.weights.cache.file import CachedTensor
from fsdpqlora.weights.lazy import LazyTensor, inputs_of, walk


@dataclass(frozen=True, eq=False)
class ConvertedTensor:
    """Has what building a model asks of the original tensor, so that the model is built just as from its files."""

    shape: tuple[int, ...]
    format: str  # the original's `stored_format`
    sample: str  # the original's part of the model's fingerprint
    module_state: dict[str, CachedTensor]  # the codes and scales of the module that the original went into
    original: Callable[[], LazyTensor]  # may download a file

    def read(self, span: range) -> Tensor:
        return self.original().read(span)


def cached_state(source: LazyTensor) -> dict[str, CachedTensor] | None:
    """Returns the tensors of the quantized module that `source` belongs in, if they are cached."""
    first = next(each for each in walk(source) if not inputs_of(each))
    return first.module_state if isinstance(first, ConvertedTensor) else None
