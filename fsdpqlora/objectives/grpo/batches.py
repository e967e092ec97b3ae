"""Packs a step's sampled answers into micro-batches, in which the answers to one prompt share it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from fsdpqlora.data.batch import Array, MicroBatch, Step, collate
from fsdpqlora.data.document import IGNORED, Document, Side
from fsdpqlora.data.images.image import Image, images_in
from fsdpqlora.data.loader import Loader, StepRows, fill_bins


@dataclass(frozen=True)
class PromptStep(Step):
    prompts: list[Document] = field(default_factory=list)  # only on rank 0


@dataclass(frozen=True, kw_only=True)
class RolloutBatch(MicroBatch[Array]):
    """Each of these is [targets]."""

    advantages: Array
    token_weights: Array
    sampled_logprobs: Array
    ref_logprobs: Array  # zeros without a KL term


class Answer(NamedTuple):
    tokens: list[int]  # with the end token, if it has one
    logprobs: list[float]  # by the sampler
    advantage: float
    token_weight: float


class Limits(NamedTuple):
    """Says what the plan has room for in a micro-batch. A shared prompt counts in each of its sequences."""

    tokens: int
    sequences: int

    def hold(self, documents: list[Document]) -> bool:
        sequences = sum(max(1, len(document.branches)) for document in documents)
        return sum(len(document.tokens) for document in documents) <= self.tokens and sequences <= self.sequences


def split_answers(
    groups: list[tuple[list[int], list[Answer]]], loader: Loader, limits: Limits, images: Sequence[Image] = ()
) -> list[Step]:
    """Returns each rank's micro-batches for these prompts and answers. If there are no answers, each gets a filler."""
    if not loader.supports_varlen:
        limits = limits._replace(sequences=1)
    by_offset: dict[int, Answer] = {}
    documents = []
    offset = 0
    least_parts = math.ceil(loader.ranks / max(1, sum(bool(answers) for _, answers in groups)))
    for prompt, answers in groups:
        for part in _parts(len(prompt), answers, limits, least_parts):
            sequences = [_sequence(prompt, answer.tokens) for answer in part]
            document = Document.from_sequences(sequences, [Side.NONE] * len(part), offset)
            documents.append(document._replace(images=images_in(prompt, images)))
            by_offset |= zip((each.offset for each in documents[-1].sequences()), part, strict=True)
            offset += len(documents[-1].tokens)
    first_token = next(token for token in groups[0][0] if token >= 0)
    rows = [[document] for document in documents or [Document(_sequence([first_token] * 2, []), 0)]]
    counts = count(loader.ranks, loader.ranks)
    bins = next(bins for bins in (fill_bins(rows, each) for each in counts) if _fit(bins, limits))

    def collate_answers(documents: list[Document], salt: int, shares_prefixes: bool) -> RolloutBatch[np.ndarray]:
        sequences = (each for document in documents for each in document.sequences())
        answers = [by_offset[each.offset] for each in sequences if each.targets]
        lengths = [len(answer.tokens) for answer in answers]
        return replace(
            without_answers(collate(documents, salt, shares_prefixes)),
            advantages=np.repeat([answer.advantage for answer in answers], lengths).astype(np.float32),
            token_weights=np.repeat([answer.token_weight for answer in answers], lengths).astype(np.float32),
            sampled_logprobs=np.array([each for answer in answers for each in answer.logprobs], np.float32),
        )

    return replace(loader, batch_size=1).split_step(StepRows(list(filter(None, bins))), collate_answers)


def without_answers(batch: MicroBatch[np.ndarray]) -> RolloutBatch[np.ndarray]:
    names = ("advantages", "token_weights", "sampled_logprobs", "ref_logprobs")
    zeros: dict[str, Any] = {name: np.zeros(len(batch.targets), np.float32) for name in names}
    return RolloutBatch(**vars(batch), **zeros)


def _parts(prompt: int, answers: list[Answer], limits: Limits, least: int) -> list[list[Answer]]:
    """Splits a group, only as far as a micro-batch cannot hold it or some ranks would have no work."""
    answers = sorted(answers, key=lambda answer: -len(answer.tokens))
    for number in range(least, len(answers)):
        parts = [answers[first::number] for first in range(number)]
        tokens = (sum(prompt + len(answer.tokens) for answer in part) for part in parts)
        if max(tokens) <= limits.tokens and len(parts[0]) <= limits.sequences:
            return parts
    return [[answer] for answer in answers]


def _fit(bins: list[list[Document]], limits: Limits) -> bool:
    return all(len(documents) < 2 or limits.hold(documents) for documents in bins)


def _sequence(prompt: list[int], answer: list[int]) -> np.ndarray:
    return np.array([prompt + answer, [IGNORED] * len(prompt) + answer], np.int32).T.copy()
