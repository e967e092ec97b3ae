"""Turns examples into tokens and targets, cut to the context length."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from operator import eq
from typing import Any

import numpy as np

from ..console import log
from ..errors import UserError
from .formats import IGNORED, Example, Text, Tokens
from .sources import read_examples

LOST_TARGETS_WARNING = 0.05


class NoTokenizer(UserError):
    pass


@dataclass(frozen=True)
class Documents:
    """All rows end to end. Row i is `[starts[i], starts[i + 1])`, and has at least one target."""

    input_ids: np.ndarray
    labels: np.ndarray  # unshifted, and IGNORED at a row's first token, which nothing predicts
    starts: np.ndarray
    formats: list[str]

    def __len__(self) -> int:
        return len(self.starts) - 1

    def span(self, row: int) -> slice:
        return slice(int(self.starts[row]), int(self.starts[row + 1]))

    def length(self, row: int) -> int:
        return int(self.starts[row + 1] - self.starts[row])

    def target_count(self, row: int) -> int:
        return int(np.count_nonzero(self.labels[self.span(row)] != IGNORED))


def load_documents(name: str, samples: int | None, tokenizer: Any, context_length: int, vocabulary: int) -> Documents:
    input_ids, labels, starts = array("i"), array("i"), [0]
    formats: set[str] = set()
    rows = cut_rows = all_targets = kept_targets = 0
    for place, tokens in _tokenize(read_examples(name, samples, context_length, vocabulary), tokenizer):
        _check_vocabulary(tokens, vocabulary, place)
        kept_labels = [IGNORED, *tokens.labels[1:context_length]]
        rows += 1
        cut_rows += len(tokens.labels) > context_length
        all_targets += _count_targets(tokens.labels[1:])
        if targets := _count_targets(kept_labels):
            kept_targets += targets
            input_ids.extend(tokens.input_ids[:context_length])
            labels.extend(kept_labels)
            starts.append(len(input_ids))
            formats.add(tokens.format)
    if not rows:
        raise UserError(f"{name} has no rows. Give a file with one JSON object on each line.")
    if not all_targets and context_length > 1:
        raise UserError(f"No row of {name} has a target. Give each a label other than -100 after its first token.")
    if not kept_targets:
        raise UserError(
            f"A --context_length of {context_length} cuts every row of {name} before its first target. Raise it."
        )
    documents = Documents(np.array(input_ids), np.array(labels), np.array(starts), sorted(formats))
    log.info(
        f"{name}: {len(documents):,} rows, {len(input_ids):,} tokens, {kept_targets:,} targets"
        + (f"; {cut_rows:,} cut to {context_length} tokens" if cut_rows else "")
        + (f"; {rows - len(documents):,} left out for having no target" if rows > len(documents) else "")
    )
    if (lost := 1 - kept_targets / all_targets) > LOST_TARGETS_WARNING:
        log.warning(f"A --context_length of {context_length} cuts off {lost:.0%} of the targets in {name}.")
    return documents


def _count_targets(labels: list[int]) -> int:
    return len(labels) - labels.count(IGNORED)


def _check_vocabulary(tokens: Tokens, vocabulary: int, place: str) -> None:
    """On a GPU an id out of range is a device-side assertion that names nothing."""
    used = {*tokens.input_ids, *(set(tokens.labels) - {IGNORED})}
    for token in (min(used, default=0), max(used, default=0)):
        if not 0 <= token < vocabulary:
            raise UserError(
                f"{place}: token {token} is outside the model's vocabulary of {vocabulary}. "
                "Use the tokenizer that belongs to this model."
            )


def _tokenize(examples: Iterator[tuple[str, Example]], tokenizer: Any) -> Iterator[tuple[str, Tokens]]:
    while batch := list(islice(examples, 1024)):
        texts = [example for _, example in batch if isinstance(example, Text)]
        encoded = iter(_encode_texts(texts, tokenizer) if texts else [])
        for place, example in batch:
            yield place, next(encoded) if isinstance(example, Text) else example


def _start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text by itself. What it puts after is not wanted."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    added = marked["special_tokens_mask"]
    return marked["input_ids"][: added.index(0)] if 0 in added else []


def _encode_texts(texts: list[Text], tokenizer: Any) -> Iterator[Tokens]:
    if tokenizer is None:
        raise NoTokenizer("The model has no tokenizer to read text with. Give --dataset dummy, or a --tokenizer_name.")
    start, end = _start_tokens(tokenizer), tokenizer.eos_token_id
    if end is None:
        raise UserError("The tokenizer has no end token. Set eos_token in the model's tokenizer_config.json.")

    def encode(strings: list[str]) -> list[list[int]]:
        return tokenizer(strings, add_special_tokens=False, verbose=False)["input_ids"]

    prompts, wholes = encode([text.prompt for text in texts]), encode([text.prompt + text.completion for text in texts])
    for text, prompt, whole in zip(texts, prompts, wholes, strict=True):
        # The two are tokenized as one, as they are at inference. A token that spans the join is a target.
        context = sum(1 for _ in takewhile(bool, map(eq, prompt, whole)))
        head = [] if whole[: len(start)] == start else start
        completion = whole[context:] + ([] if whole[context:][-1:] == [end] else [end])
        yield Tokens(text.format, head + whole[:context] + completion, [IGNORED] * (len(head) + context) + completion)
