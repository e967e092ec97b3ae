"""Defines an image of a prompt, and the placeholder ids that stand for it among the tokens.

A placeholder's id is negative, and drawn from a hash of the image's bytes. So whatever compares or hashes tokens, such
as prefix sharing, the KV cache and the data's fingerprint, tells two images apart without knowing about images.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from fsdpqlora.errors import UserError

# What a rank is sent of an image: its content for the tower, or its digest for the cache. None if it can take no image.
Delivery = Literal["content", "digest"] | None


class Expansion(NamedTuple):
    """Says what a model's processor makes of an image of some size."""

    tokens: int = 0  # the placeholders, each of which the vision tower gives a feature
    grid: tuple[int, int] | None = None  # their rows and columns, for M-RoPE
    shrinks: bool = False  # whether the tower sees fewer pixels than the image has
    # The other fields are needed only until the image is tokenized.
    template_token: str = ""  # what the chat template writes for an image
    placeholder: str = ""
    text: str = ""  # what the processor puts in the place of `template_token`


class ExpandsImages(Protocol):
    def expand(self, size: tuple[int, int]) -> Expansion: ...


@dataclass(frozen=True)
class Image:
    digest: str  # of the file's bytes
    size: tuple[int, int] = field(compare=False)  # the width and height, after any EXIF rotation
    name: str = field(compare=False)  # for the user
    source: Path | bytes | Callable[[], bytes] = field(compare=False, repr=False)
    expansion: Expansion = field(default=Expansion(), compare=False)

    @property
    def placeholder_ids(self) -> np.ndarray:
        return placeholder_ids(self.digest, self.expansion.tokens)

    def read(self) -> bytes:
        if not isinstance(self.source, Path):
            return self.source if isinstance(self.source, bytes) else self.source()
        try:
            content = self.source.read_bytes()
        except OSError as error:
            raise UserError(f"{self.source} can no longer be read ({error.strerror}).", "Put it back.") from None
        if digest_of(content) != self.digest:
            raise UserError(f"{self.source} has changed since it was first read.", "Put the earlier image back.")
        return content

    def to_send(self, delivery: Delivery) -> "Image":
        """Returns a copy for another rank, whose machine may not have the file."""
        if not delivery:
            raise UserError(
                f"A row has {self.name}, and the first rows of the stream had no image, so no vision tower is loaded.",
                "Start the run with --max_image_tokens, which loads it.",
            )
        return replace(
            self, source=self.read() if delivery == "content" else b"", expansion=Expansion(*self.expansion[:3])
        )


ImageIndex = dict[int, list[Image]]


def digest_of(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def placeholder_ids(digest: str, tokens: int) -> np.ndarray:
    words = np.frombuffer(hashlib.shake_128(digest.encode()).digest(4 * tokens), "<u4")
    return ~(words >> 1).astype(np.int32)


def index_of(images: Iterable[Image]) -> ImageIndex:
    """Returns the images by their first placeholder's id, to search many sequences for them."""
    index = defaultdict(list)
    for image in images:
        index[int(placeholder_ids(image.digest, 1)[0])].append(image)
    return index


def find_images(
    ids: Sequence[int] | np.ndarray, candidates: Iterable[Image] | ImageIndex
) -> Iterator[tuple[Image, np.ndarray]]:
    """Yields each image among the tokens, with the indices of its placeholders. Other tokens may lie between them."""
    ids = np.asarray(ids)
    left = np.flatnonzero(ids < 0)
    by_first_id = candidates if isinstance(candidates, dict) else index_of(candidates if len(left) else ())
    while len(left):
        alike = by_first_id[int(ids[left[0]])]
        matches = [each for each in alike if np.array_equal(ids[left[: each.expansion.tokens]], each.placeholder_ids)]
        assert matches, "the tokens hold an unknown image, or only a part of one"
        indices, left = np.split(left, [matches[0].expansion.tokens])
        yield matches[0], indices


def images_in(ids: Sequence[int] | np.ndarray, candidates: Iterable[Image] | ImageIndex) -> tuple[Image, ...]:
    """Returns the distinct images among the tokens, in order."""
    return tuple(dict.fromkeys(image for image, _ in find_images(ids, candidates)))


def decode_with_images(tokenizer: Any, ids: Sequence[int]) -> str:
    """Decodes tokens for a reader, with a count in the place of each run of placeholders."""
    runs = ((is_image, list(run)) for is_image, run in groupby(ids, lambda token: token < 0))
    return "".join(
        f"[{len(run)} image tokens]" if is_image else tokenizer.decode(run, clean_up_tokenization_spaces=False)
        for is_image, run in runs
    )
