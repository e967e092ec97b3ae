"""Defines a step of generation, which rank 0 sends to the ranks that hold one copy of the model."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fsdpqlora.data.images.layout import ImageLayout
from fsdpqlora.generation.request import Sampling

PAGE_TOKENS = 16


class Draw(NamedTuple):
    """Says how to choose a sequence's next token."""

    sampling: Sampling
    uniform: float  # from the request's own random numbers, so that an answer does not depend on its batch
    seen: list[int]  # the tokens that a repetition penalty applies to


@dataclass(frozen=True)
class Chunk:
    """Holds a sequence's next tokens: a part of its prompt, or its latest token."""

    sequence: int
    start: int  # the position of the first token. The earlier ones are in the cache
    tokens: list[int]
    text_len: int  # the tokens that the sequence has so far, on which some kinds of RoPE depend
    pages: list[int]  # in the KV cache, for all tokens up to the chunk's last
    draw: Draw | None = None
    targets: list[tuple[int, int]] = field(default_factory=list)  # to score: (index in `tokens`, the token after it)
    layout: ImageLayout | None = None  # of the tokens, if the sequence has images

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


def layout_of(chunks: list[Chunk]) -> ImageLayout | None:
    """Returns the layout of all chunks end to end, if any is of a sequence with images."""
    if not any(chunk.layout for chunk in chunks):
        return None
    return ImageLayout.joined([chunk.layout or ImageLayout.of_text(chunk.start, len(chunk.tokens)) for chunk in chunks])


class Step(NamedTuple):
    chunks: list[Chunk]
    live: set[int]  # the sequences whose states are still needed


class ChunkResult(NamedTuple):
    token: int | None  # if the chunk has a `draw`
    logprobs: list[float]  # of that token, or of the chunk's targets


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Copies a step's numbers to the device without waiting for it."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)
