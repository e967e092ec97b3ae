"""Defines the unit of training data: a sequence of tokens with its labels, or several that belong together."""

import hashlib
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fsdpqlora.data.images.image import Image

IGNORED = -100


class Side(IntEnum):
    """Says which answer of preference data a sequence is part of. An answer that is labelled good counts as chosen."""

    NONE = 0
    CHOSEN = 1
    REJECTED = 2


class Branch(NamedTuple):
    """Marks where one of a document's sequences begins."""

    start: int
    shared: int  # how many leading tokens equal those of the previous sequence and are no targets in this one
    side: int


class Document(NamedTuple):
    """Holds one sequence with at least one target token, several full sequences that `branches` marks, or a prompt.

    A preference pair has one sequence per answer. Some chat templates need one sequence per turn.
    """

    tokens: np.ndarray  # int32 (id, label) pairs. The labels are unshifted, so the first is IGNORED
    offset: int  # the number of tokens before this document in its dataset
    key: int = 0  # a hash that all documents of one example share, and so do equal examples
    branches: tuple[Branch, ...] = ()
    prompt_key: int = 0  # a hash of the prompt, or `key` if there is no prompt, as in plain text
    row: bytes = b""  # only for a prompt alone: what its rewards need, which `row_of` reads
    images: tuple[Image, ...] = ()  # at least those whose placeholders are among the tokens

    @classmethod
    def from_sequences(cls, sequences: Sequence[np.ndarray], sides: Sequence[Side], offset: int) -> "Document":
        if list(sides) == [Side.NONE]:
            return cls(sequences[0], offset)
        branches = [Branch(0, 0, sides[0])]
        for (earlier, later), side in zip(pairwise(sequences), sides[1:], strict=True):
            branches.append(Branch(branches[-1].start + len(earlier), _shared_prefix(earlier, later), side))
        return cls(np.concatenate(sequences), offset, 0, tuple(branches))

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.tokens[:, 1] != IGNORED))

    @property
    def side(self) -> Side:
        """Returns the first sequence's side."""
        return Side(self.branches[0].side) if self.branches else Side.NONE

    @property
    def shared_tokens(self) -> int:
        return sum(branch.shared for branch in self.branches)

    def sequences(self) -> list["Document"]:
        """Returns each sequence as a document of its own."""
        if not self.branches:
            return [self]
        stops = [*(branch.start for branch in self.branches[1:]), len(self.tokens)]
        return [
            self._replace(tokens=self.tokens[start:stop], offset=self.offset + start, branches=(Branch(0, 0, side),))
            for (start, _, side), stop in zip(self.branches, stops, strict=True)
        ]


def first_target(tokens: np.ndarray) -> int:
    return int(np.argmax(tokens[:, 1] != IGNORED))


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """Returns how many leading token ids two sequences have in common."""
    most = min(len(one), len(other))
    differing = np.flatnonzero(one[:most] != other[:most])
    return int(differing[0]) if len(differing) else most


def _shared_prefix(earlier: np.ndarray, later: np.ndarray) -> int:
    shared = common_length(earlier[:, 0], later[: first_target(later), 0])
    return shared if shared > 1 else 0  # a start token alone is not worth gathering for


def hash64(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
