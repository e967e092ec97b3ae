"""Chooses the documents that `--eval_fraction` holds out."""

import math
import zlib
from collections.abc import Iterator
from fractions import Fraction
from itertools import count

import numpy as np

from fsdpqlora.data.document import Document
from fsdpqlora.data.encode import Encoder
from fsdpqlora.data.mixing import IsHeld, interleaved
from fsdpqlora.data.packing import pools
from fsdpqlora.data.readers.resolve import DataSource
from fsdpqlora.data.stats import DataStats
from fsdpqlora.errors import UserError, counted


def held_out_by_examples(keys: np.ndarray, fraction: float) -> np.ndarray:
    """Returns whether each document is held out: one of every 1 / fraction distinct examples."""
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    flags = np.empty(len(firsts), bool)
    flags[np.argsort(firsts)] = np.fromiter(_held_out_flags(fraction), bool, len(firsts))
    return flags[groups]


def held_out_by_prompts(keys: np.ndarray, fraction: float) -> np.ndarray:
    """Returns whether each document is held out. Whole prompts are held out, with about `fraction` of the documents.

    If no prompt repeats, the result equals that of `held_out_by_examples`.
    """
    _, firsts, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    order = np.lexsort((firsts, -sizes))  # the largest first, so that small prompts can make up the remainder
    due = np.cumsum(np.fromiter(_held_out_flags(fraction), bool, len(keys)))[np.cumsum(sizes[order]) - 1]
    flags = np.zeros(len(firsts), bool)
    held = 0
    for group, size, wanted in zip(order.tolist(), sizes[order].tolist(), due.tolist(), strict=True):
        if 2 * (wanted - held) >= size:
            flags[group] = True
            held += size
    return flags[groups]


def check_enough_prompts(keys: np.ndarray, is_held: np.ndarray, fraction: float) -> None:
    """Refuses a split by prompts that holds out everything, or under half of the share that was asked for."""
    prompts = len(np.unique(keys))
    if prompts < len(keys) and (is_held.all() or is_held.mean() < fraction / 2):
        raise too_few_prompts(fraction, f"its {len(keys):,} rows have {counted(prompts, 'prompt')}")


def too_few_prompts(fraction: float, found: str) -> UserError:
    return UserError(
        f"The data has too few prompts for --eval_fraction {fraction:g}, which holds out whole prompts: {found}.",
        "Pass an --eval_dataset, or --eval_grouping examples to evaluate on other answers to trained prompts.",
    )


class StreamHoldOut:
    """Chooses the held-out documents of a stream, independently of `--dataset_weights` and `--eval_samples`."""

    def __init__(self, sources: list[DataSource], encoder: Encoder) -> None:
        self._sources = sources
        self._encoder = encoder
        self._fraction = encoder.config.eval_fraction or 0
        self._by_prompts = encoder.config.eval_grouping == "prompts"
        self._first_prompts = self._split_first_pools() if self._fraction and self._by_prompts else {}

    def for_one_pass(self, is_weighted: bool = False) -> IsHeld:
        """Returns a predicate that must be called on each document in order, from the stream's start."""
        if not self._fraction:
            return lambda _: False
        return self._is_prompt_held if self._by_prompts else self._by_examples(is_weighted)

    def _split_first_pools(self) -> dict[int, bool]:
        """Splits each dataset's first pool as cached data is split, so that small data gets its share too."""
        first_keys = []
        is_whole = True
        for source in self._sources:
            documents = self._encoder.documents(source, DataStats())
            pool = next(pools(documents, lambda document: len(document.tokens), 0))
            first_keys += [document.prompt_key for document in pool]
            is_whole &= next(documents, None) is None
        keys = np.array(first_keys, np.int64)
        is_held = held_out_by_prompts(keys, self._fraction)
        if is_whole:
            check_enough_prompts(keys, is_held, self._fraction)
        return dict(zip(first_keys, is_held.tolist(), strict=True))

    def _is_prompt_held(self, document: Document) -> bool:
        """Decides a prompt outside the first pools by its hash, which needs no memory and no order."""
        return self._first_prompts.get(document.prompt_key, document.prompt_key % 2**32 < self._fraction * 2**32)

    def _by_examples(self, is_weighted: bool) -> IsHeld:
        """Returns a predicate that follows the unweighted order, so a weighted stream is read a second time."""
        all_stats = [DataStats() for _ in self._sources]
        unweighted = interleaved(self._encoder, self._sources, all_stats) if is_weighted else iter(())
        flags = _held_out_flags(self._fraction)
        seen = dict[int, bool]()

        def is_held(document: Document) -> bool:
            while document.key not in seen:
                if (key := next(unweighted, document).key) not in seen:
                    seen[key] = next(flags)
            return seen[document.key]

        return is_held


def _held_out_flags(fraction: float) -> Iterator[bool]:
    """Yields True once in every 1 / fraction items, starting with the first. It needs no total and no seed."""
    share = Fraction(str(fraction))
    start = 0
    for stratum in count():
        stop = math.ceil((stratum + 1) / share)
        chosen = start + zlib.crc32(b"%d" % stratum) % (stop - start) if stratum else 0
        yield from (index == chosen for index in range(start, stop))
        start = stop
