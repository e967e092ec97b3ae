"""Truncates an example's sequences to the context length, groups them into documents, and counts what is cut."""

from dataclasses import dataclass

import numpy as np

from fsdpqlora.config.objectives import objective_class
from fsdpqlora.config.sections import DataConfig
from fsdpqlora.data.document import IGNORED, Document, Side, first_target, hash64
from fsdpqlora.data.formats.examples import Tokens
from fsdpqlora.data.formats.preferences import equal_answers
from fsdpqlora.data.images.image import Image, find_images, images_in
from fsdpqlora.data.readers.rows import BadRow
from fsdpqlora.data.stats import DataStats


@dataclass(frozen=True)
class Cutter:
    config: DataConfig
    context_length: int
    vocab_size: int
    added_ids: set[int]
    stats: DataStats
    images: tuple[Image, ...] = ()  # of the example

    def supervised(self, sequences: list[Tokens]) -> list[Document]:
        """Joins neighbouring sequences that share a prefix, as long as they fit the context even unshared."""
        groups: list[list[np.ndarray]] = []
        uncut = list(map(self._as_array, sequences))
        for full, kept in zip(uncut, self._cut(uncut), strict=True):
            if kept is None:
                self._count_skipped(full)
                continue
            self._count_example(sequences[0].format, [full], [kept])
            fits = groups and sum(map(len, groups[-1])) + len(kept) <= self.context_length
            if fits and Document.from_sequences([groups[-1][-1], kept], [Side.NONE] * 2, 0).shared_tokens:
                groups[-1].append(kept)
            else:
                groups.append([kept])
        return _with_shared_key([self._document(group, [Side.NONE] * len(group)) for group in groups])

    def preference(self, answers: dict[Side, list[Tokens]], is_joined: bool) -> list[Document]:
        """Keeps both answers of a preference pair or neither. For KTO, each answer becomes its own document.

        `is_joined` means that each answer was tokenized together with its prompt, as one text.
        """
        format = next(iter(answers.values()))[0].format
        sides = [side for side, sequences in answers.items() for _ in sequences]
        uncut = [self._as_array(tokens) for sequences in answers.values() for tokens in sequences]
        if len(answers) == 2 and is_joined:
            _align_targets(*uncut)
        if _are_equal(sides, uncut):
            raise equal_answers()
        cut = [(side, tokens) for side, tokens in zip(sides, self._cut(uncut), strict=True) if tokens is not None]
        kept_sides = [side for side, _ in cut]
        kept = [tokens for _, tokens in cut]
        if lost := answers.keys() - kept_sides:
            self._count_skipped(uncut[sides.index(lost.pop())])
            return []
        if _are_equal(kept_sides, kept):
            self.stats.skipped["cut before its answers differ"] += 1
            return []
        if objective_class(self.stats.objective or "sft").examples != "labelled":
            self._count_example(format, uncut, kept)
            return _with_shared_key([self._document(kept, kept_sides)])
        documents = []
        for side in answers:
            own = _of_side(side, kept_sides, kept)
            self._count_example(format, _of_side(side, sides, uncut), own)
            self.stats.labels["good" if side == Side.CHOSEN else "bad"] += 1
            documents.append(self._document(own, [side] * len(own)))
        return _with_shared_key(documents)

    def _as_array(self, tokens: Tokens) -> np.ndarray:
        """Returns (id, label) pairs. It refuses an id out of range, which on a GPU is an opaque device-side assert."""
        used = {*tokens.input_ids, *(set(tokens.labels) - {IGNORED})}
        lowest = min(used, default=0) if tokens.format == "tokenized" else 0  # only an image's ids are negative
        for token in (lowest, max(used | {0})):
            if not 0 <= token < self.vocab_size:
                raise BadRow(
                    "outside the vocabulary",
                    f"token {token} is outside the model's vocabulary of {self.vocab_size}. "
                    "Use the tokenizer that belongs to this model.",
                )
        ids = np.asarray(tokens.input_ids, np.int32)
        trains_all = self.config.train_on == "all" and tokens.format != "text"
        labels = np.array(ids if trains_all else tokens.labels, np.int32)
        labels[:1] = IGNORED
        labels[ids < 0] = IGNORED
        return np.stack([ids, labels], axis=1)

    def _cut(self, uncut: list[np.ndarray]) -> list[np.ndarray | None]:
        """Truncates each sequence. The result has None for a sequence with no target tokens left."""
        stats = self.stats
        lost_before = stats.lost_targets
        for full in uncut:
            stats.count_length(len(full), np.flatnonzero(full[:, 1] != IGNORED), self.context_length)
        if stats.lost_targets > lost_before:
            stats.cut_rows += 1
        kept = (full[: self._kept_length(full)] for full in uncut)
        return [tokens if _has_targets(tokens) else None for tokens in kept]

    def _kept_length(self, full: np.ndarray) -> int:
        """Returns the context length, or less if that would cut inside an image."""
        for _, indices in find_images(full[:, 0], self.images) if self.images else ():
            if indices[0] < self.context_length <= indices[-1]:
                return int(indices[0])
        return self.context_length

    def _count_skipped(self, full: np.ndarray) -> None:
        reason = "cut before its targets" if _has_targets(full) else "no targets"
        self.stats.skipped[reason if len(full) else "empty"] += 1

    def _count_example(self, format: str, uncut: list[np.ndarray], kept: list[np.ndarray]) -> None:
        stats = self.stats
        stats.rows += 1
        stats.formats[format] += 1
        if sum(map(len, uncut)) > sum(map(len, kept)):
            stats.truncated += 1
        stats.count_tokens(format, self.added_ids.intersection(np.concatenate(uncut).ravel().tolist()))

    def _document(self, sequences: list[np.ndarray], sides: list[Side]) -> Document:
        stats = self.stats
        document = Document.from_sequences(sequences, sides, stats.tokens)
        if self.images:
            document = document._replace(images=images_in(document.tokens[:, 0], self.images))
            stats.count_images(document.images)
        stats.tokens += len(document.tokens)
        stats.target_tokens += document.targets
        stats.shared_tokens += document.shared_tokens
        stats.longest = max(stats.longest, len(document.tokens))
        stats.longest_sequence = max(stats.longest_sequence, *map(len, sequences))
        stats.most_sequences = max(stats.most_sequences, len(sequences))
        return document


def _has_targets(tokens: np.ndarray) -> bool:
    return bool((tokens[:, 1] != IGNORED).any())


def _align_targets(chosen: np.ndarray, rejected: np.ndarray) -> None:
    """Starts both answers' targets at the same position, in case one merged with the prompt's last token."""
    first = min(first_target(chosen), first_target(rejected))
    for tokens in (chosen, rejected):
        tokens[first:, 1] = tokens[first:, 0]


def _of_side(side: Side, sides: list[Side], sequences: list[np.ndarray]) -> list[np.ndarray]:
    return [tokens for own, tokens in zip(sides, sequences, strict=True) if own == side]


def _are_equal(sides: list[Side], sequences: list[np.ndarray]) -> bool:
    chosen, rejected = (_of_side(side, sides, sequences) for side in (Side.CHOSEN, Side.REJECTED))
    return len(chosen) == len(rejected) and all(map(np.array_equal, chosen, rejected))


def _with_shared_key(documents: list[Document]) -> list[Document]:
    key = hash64(b"".join(document.tokens.tobytes() for document in documents))
    return [document._replace(key=key) for document in documents]
