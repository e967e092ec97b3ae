"""Defines a step and its micro-batches, whose documents lie end to end without padding."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from itertools import islice, pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fsdpqlora.data.document import IGNORED, Branch, Document, Side, common_length
from fsdpqlora.data.images.image import Expansion, Image

Array = TypeVar("Array")
Other = TypeVar("Other")
MIN_COMMON_PREFIX = 16  # sharing fewer tokens between examples would not pay for the copies around attention


@dataclass(frozen=True)
class MicroBatch(Generic[Array]):
    """Holds numpy arrays, which are cheaper to send to a rank, until `map` converts them to tensors.

    A prefix that several sequences share is stored once. `seq_lens` and `cu_seqlens` count it in every sequence.
    """

    # The lengths are Python integers, because reading a tensor back would wait for the GPU at every layer.
    seq_lens: tuple[int, ...]
    target_counts: tuple[int, ...]  # for each sequence, unless the objective groups them
    host_input_ids: np.ndarray  # for an embedding that is on the host

    input_ids: Array  # [tokens]
    position_ids: Array  # [tokens], from 0 in each sequence
    cu_seqlens: Array  # [sequences + 1]
    seq_targets: Array  # [sequences]: the number of target tokens
    dropout_keys: Array  # [tokens], fixed by the seed, the epoch and the token's place in the data
    logit_indices: Array  # [targets]: the positions whose next token is a target
    targets: Array  # [targets]

    # For each call of the decoder, the most tokens on any rank. Empty if all ranks have equally many.
    padded_lens: tuple[int, ...] = ()

    # These are set only if a prefix is shared.
    shared_lens: tuple[int, ...] = ()  # for each sequence, how many leading tokens are stored in another sequence
    unshare_indices: Array | None = None  # [sum(seq_lens)]: gathers the full sequences from the stored tokens
    share_indices: Array | None = None  # [tokens]: gathers the stored tokens from the full sequences

    # The images whose placeholders are in `input_ids`, where their ids are negative.
    images: tuple[Image, ...] = ()

    def map(self, convert: Callable[[Array], Other]) -> "MicroBatch[Other]":
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "host_input_ids"}
        converted: Any = {name: convert(value) for name, value in values.items() if not isinstance(value, tuple | None)}
        return replace(self, **converted)  # type: ignore[return-value]


class Position(NamedTuple):
    """Says how far training has read the data."""

    epoch: int = 0
    rows: int = 0  # rows already read in this epoch


START = Position()


@dataclass(frozen=True)
class Step:
    """Holds one rank's part of an optimizer step. The counts are over all ranks."""

    micro_batches: list[MicroBatch[np.ndarray]]  # every rank has equally many
    tokens: int
    target_tokens: int
    examples: int
    after: Position = START
    metrics: dict[str, float] = field(default_factory=dict)  # what is known of the step before its loss


def collate(documents: list[Document], salt: int, shares_prefixes: bool = False) -> MicroBatch[np.ndarray]:
    """Builds a micro-batch from the documents. `salt` gives each epoch its own dropout masks."""
    sequences = [sequence for document in documents for sequence in document.sequences()]
    seq_lens = tuple(len(sequence.tokens) for sequence in sequences)
    input_ids, labels = np.concatenate([document.tokens for document in documents]).T.astype(np.int64, order="C")
    position_ids = np.concatenate([np.arange(length) for length in seq_lens])
    places_in_data = position_ids + np.repeat([sequence.offset for sequence in sequences], seq_lens)
    target_indices = np.flatnonzero(labels != IGNORED)
    target_counts = tuple(sequence.targets for sequence in sequences)
    batch = MicroBatch(
        seq_lens=seq_lens,
        target_counts=target_counts,
        host_input_ids=input_ids,
        input_ids=input_ids,
        position_ids=position_ids,
        cu_seqlens=np.cumsum([0, *seq_lens], dtype=np.int32),
        seq_targets=np.array(target_counts),
        dropout_keys=_hash(places_in_data.astype(np.uint64) + np.uint64(salt << 32)) | 1,
        logit_indices=target_indices - 1,
        targets=labels[target_indices],
        images=tuple(dict.fromkeys(image for document in documents for image in document.images)),
    )
    if shares_prefixes and any(document.shared_tokens for document in documents):
        return _with_shared_prefixes(batch, documents)
    return batch


def _with_shared_prefixes(batch: MicroBatch[np.ndarray], documents: list[Document]) -> MicroBatch[np.ndarray]:
    originals = np.arange(len(batch.input_ids))  # for each token, the index of its first copy in a shared prefix
    first = 0
    for document in documents:
        for earlier, later in pairwise(document.branches):
            originals[first + later.start :][: later.shared] = originals[first + earlier.start :][: later.shared]
        first += len(document.tokens)
    return _sharing(batch, originals)


def with_common_prefixes(batch: MicroBatch[np.ndarray]) -> MicroBatch[np.ndarray]:
    """Stores the tokens that several examples begin with only once, such as a system prompt."""
    unshare_indices, share_indices = _sharing_indices(batch)
    sequences = np.split(batch.input_ids[unshare_indices], batch.cu_seqlens[1:-1])
    originals = share_indices[unshare_indices]
    prefixes = common_prefixes(sequences)
    for earlier, later, length in prefixes:
        originals[batch.cu_seqlens[later] :][:length] = originals[batch.cu_seqlens[earlier] :][:length]
    return _sharing(batch, originals) if prefixes else batch


def common_prefixes(sequences: list[np.ndarray]) -> list[tuple[int, int, int]]:
    """Returns (earlier, later, length) for the sequences that begin like the one before them in sorted order."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    found = [(one, other, common_length(sequences[one], sequences[other])) for one, other in pairwise(order)]
    return [prefix for prefix in found if prefix[2] >= MIN_COMMON_PREFIX]


def _sharing_indices(batch: MicroBatch[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    if batch.unshare_indices is None or batch.share_indices is None:
        return np.arange(len(batch.input_ids)), np.arange(len(batch.input_ids))
    return batch.unshare_indices, batch.share_indices


def _sharing(batch: MicroBatch[np.ndarray], originals: np.ndarray) -> MicroBatch[np.ndarray]:
    """Keeps only the original tokens. `originals` says for each token of the full sequences which one it copies."""
    stored_at, full_at = _sharing_indices(batch)
    share_indices, unshare_indices = np.unique(originals, return_inverse=True)
    kept = stored_at[share_indices]
    starts = batch.cu_seqlens[:-1]
    first_kept = np.append(share_indices, len(originals))[np.searchsorted(share_indices, starts)]
    input_ids = batch.input_ids[kept]
    return replace(
        batch,
        host_input_ids=input_ids,
        input_ids=input_ids,
        position_ids=batch.position_ids[kept],
        dropout_keys=batch.dropout_keys[kept],
        logit_indices=unshare_indices[full_at[batch.logit_indices]],
        shared_lens=tuple(np.minimum(first_kept - starts, batch.seq_lens).tolist()),
        unshare_indices=unshare_indices,
        share_indices=share_indices,
    )


def worst_case_batch(
    tokens: int,
    max_seqlen: int,
    vocab_size: int,
    documents: int = 1,
    shares_prefixes: bool = False,
    image_tokens: int = 0,
) -> MicroBatch[np.ndarray]:
    """Builds the micro-batch of `tokens` tokens that needs the most memory: the longest documents, all target tokens.

    One-token documents are split off the end until the batch has `documents` documents. With `shares_prefixes`, the
    batch has the overhead of prefix sharing but saves no tokens. With `image_tokens`, its inputs are all images.
    """
    starts = set(range(0, tokens, max_seqlen))
    others = (start for start in reversed(range(tokens)) if start % max_seqlen)
    starts.update(islice(others, max(0, documents - len(starts))))
    ids = np.arange(tokens) % vocab_size
    pairs = np.stack([ids, ids], axis=1)
    pairs[list(starts), 1] = IGNORED
    whole = [Document(pairs, 0, 0, tuple(Branch(start, 0, Side.NONE) for start in sorted(starts)))]
    batch = collate(whole, salt=0)
    if image_tokens:
        sizes = [min(image_tokens, length - at) for length in batch.seq_lens for at in range(0, length, image_tokens)]
        images = [Image(str(number), (0, 0), "", b"", Expansion(size)) for number, size in enumerate(sizes)]
        ids = np.concatenate([image.placeholder_ids for image in images], dtype=np.int64)
        batch = replace(batch, input_ids=ids, host_input_ids=ids, images=tuple(images))
    return _with_shared_prefixes(batch, whole) if shares_prefixes else batch


def _hash(numbers: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's mixing function, and keeps 32 bits."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return (numbers >> np.uint64(32)).astype(np.int32)
