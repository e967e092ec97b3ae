"""Carries a micro-batch's metadata to the modules inside transformers' layers, most of which get only their input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from fsdpqlora.kernels.dispatch import TORCH_KERNELS, Kernels
from fsdpqlora.model.segment_sum import CopyRows, Segments

Bidirectional = Literal["all", "sliding"] | None  # the layers in which an image's tokens all see each other


@dataclass(frozen=True, eq=False)
class ImageInputs:
    indices: Tensor  # [placeholders]: their places among the tokens
    features: Tensor | None  # [levels, placeholders, hidden_size]. Each level after the first follows a layer
    mrope_positions: Tensor | None  # [3, tokens]
    bidirectional: Bidirectional
    # For each run of placeholders: where its sequence starts, and where it starts and stops, among the full sequences.
    spans: tuple[tuple[int, int, int], ...] = ()

    def are_bidirectional(self, sliding_window: int | None) -> bool:
        return self.bidirectional == "all" or (self.bidirectional == "sliding" and bool(sliding_window))


@dataclass(frozen=True, eq=False)
class ForwardContext:
    """Describes one call of the decoder. The tensors have the shapes and meanings that they have in `MicroBatch`."""

    seq_lens: tuple[int, ...]
    input_ids: Any = None
    position_ids: Any = None
    dropout_keys: Any = None
    cu_seqlens: Tensor | None = None
    unshare_indices: Tensor | None = None
    share_indices: Tensor | None = None
    shared_lens: tuple[int, ...] = ()
    padded_len: int = 0  # the most tokens that any rank has in this call. 0 if all ranks have equally many
    host_input_ids: Any = None  # a copy in numpy, because reading `input_ids` back would wait for the device
    input_version: int = 0  # of `input_ids`, to notice a decoder that changes them in place
    kernels: Kernels = TORCH_KERNELS
    slice_tokens: int = 0  # if not 0, attention and recurrent layers spend time to save memory
    images: ImageInputs | None = None
    # While generating, a sequence here is a chunk of a longer text, whose earlier tokens are in a cache.
    starts: tuple[int, ...] = ()
    text_lens: tuple[int, ...] = ()
    cached_attention: Callable[..., Tensor] | None = None

    @cached_property
    def int64_cu_seqlens(self) -> tuple[Tensor, Tensor]:
        """Returns `cu_seqlens` on the device and on the host. fla's cache needs the same tensors in every layer."""
        on_host = torch.tensor([0, *accumulate(self.seq_lens)])
        return on_host.to(self.position_ids.device, non_blocking=True), on_host

    def unshare(self, x: Tensor) -> Tensor:
        """Copies x [tokens, ...] to the full sequences, each of which has its own copy of a shared prefix."""
        return CopyRows.apply(x, self.unshare_indices, self._copies)

    @cached_property
    def _copies(self) -> Segments:
        assert self.unshare_indices is not None
        return Segments.of_copies(self.unshare_indices, len(self.input_ids))


_CURRENT: ContextVar[ForwardContext | None] = ContextVar("fsdpqlora.forward_context", default=None)


@contextmanager
def forward_context(context: ForwardContext | None) -> Iterator[None]:
    previous = _CURRENT.set(context)
    try:
        yield
    finally:
        _CURRENT.reset(previous)


def current_context() -> ForwardContext | None:
    return _CURRENT.get()
