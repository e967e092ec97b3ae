"""Works out, for each token of a sequence with images, its feature, its M-RoPE position and how far it may look."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fsdpqlora.data.images.image import Image, find_images


class ImageLayout(NamedTuple):
    """Each array has the tokens on its last axis."""

    images: tuple[Image, ...]
    owners: np.ndarray  # the index of a placeholder's image, or -1 for any other token
    rows: np.ndarray  # a placeholder's row among its image's features
    positions: np.ndarray  # [3, tokens]: the time, row and column under M-RoPE
    ahead: np.ndarray  # how many placeholders follow a placeholder without a gap. In Gemma, it sees these too

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int] | np.ndarray], candidates: Sequence[Image]) -> "ImageLayout":
        """Lays out whole sequences end to end."""
        numbers: dict[Image, int] = {}
        parts = [_lay_out(np.asarray(ids), candidates, numbers) for ids in sequences]
        return cls(tuple(numbers), *(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))

    @classmethod
    def of_text(cls, first_position: int, tokens: int) -> "ImageLayout":
        zeros = np.zeros(tokens, int)
        return cls((), zeros - 1, zeros, np.tile(first_position + np.arange(tokens), (3, 1)), zeros)

    @classmethod
    def joined(cls, layouts: Sequence["ImageLayout"]) -> "ImageLayout":
        firsts = np.cumsum([0, *(len(each.images) for each in layouts)])
        owners = [np.where(each.owners < 0, -1, each.owners + firsts[at]) for at, each in enumerate(layouts)]
        others = (np.concatenate(arrays, axis=-1) for arrays in list(zip(*layouts, strict=True))[2:])
        return cls(tuple(image for each in layouts for image in each.images), np.concatenate(owners), *others)

    @property
    def next_position(self) -> int:
        """Returns the position of a text token that follows a single sequence."""
        return int(self.positions.max()) + 1

    def take(self, tokens: slice | np.ndarray) -> "ImageLayout":
        """Returns the layout of some tokens, with only the images that they belong to."""
        owners = self.owners[tokens]
        used = np.unique(owners[owners >= 0])
        owners = np.where(owners < 0, -1, np.searchsorted(used, owners))
        images = tuple(self.images[number] for number in used)
        return ImageLayout(images, owners, self.rows[tokens], self.positions[:, tokens], self.ahead[tokens])

    def runs(self) -> list[range]:
        """Returns the tokens of each run of placeholders."""
        is_image = self.owners >= 0
        starts = np.flatnonzero(is_image & (np.append(0, self.ahead[:-1]) == 0)).tolist()
        return [range(start, start + int(self.ahead[start]) + 1) for start in starts]


def _lay_out(ids: np.ndarray, candidates: Sequence[Image], numbers: dict[Image, int]) -> tuple[np.ndarray, ...]:
    tokens = np.arange(len(ids))
    owners = np.full(len(ids), -1)
    rows = np.zeros(len(ids), int)
    positions = np.tile(tokens, (3, 1))
    for image, indices in find_images(ids, candidates):
        owners[indices] = numbers.setdefault(image, len(numbers))
        rows[indices] = np.arange(len(indices))
        if grid := image.expansion.grid:  # the text after an image continues from the image's largest position
            positions[:, indices] = positions[0, indices[0]] + np.indices((1, *grid)).reshape(3, -1)
            positions[:, indices[-1] + 1 :] -= len(indices) - max(grid)
    texts = np.append(np.flatnonzero(owners < 0), len(ids))
    ahead = np.maximum(0, texts[np.searchsorted(texts, tokens)] - tokens - 1)
    return owners, rows, positions, ahead
