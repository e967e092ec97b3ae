"""Opens a run's training and evaluation data, and says what it found."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np

from ..config import Config, is_given, recipe_of
from ..console import log
from ..errors import UserError, some
from .cache import Cached, tokenize_once
from .corpus import Corpus, Order, Stored, Streamed, part_of
from .encode import Document, Encoder
from .rows import IGNORED
from .sources import Source, find_sources, find_test_source

TEMPLATED = {"chat", "plain"}
# The formats that each flag has an effect on.
EFFECTS = {"chat_template": {"chat"}, "response_template": {"response"}, "prompt_format": {"raw", *TEMPLATED}}
SHOWN_CHARACTERS = 160


@dataclass(frozen=True)
class Data:
    training: Corpus
    evaluation: Stored | None
    test: Stored | None
    encoder: Encoder

    @property
    def held_out(self) -> dict[str, Stored]:
        return {kind: rows for kind, rows in (("eval", self.evaluation), ("test", self.test)) if rows}

    @property
    def formats(self) -> list[str]:
        return sorted(self.training.summary.formats)

    @property
    def is_templated(self) -> bool:
        return bool(TEMPLATED & set(self.formats))

    def end_tokens(self) -> list[int]:
        """Those that the model learns to stop with."""
        tokenizer = self.encoder.tokenizer
        if tokenizer is None:
            return []
        turns = self.encoder.turns if self.is_templated else None
        tags = [tag for tag in turns.ends if tag != turns.inner_end] if turns else []
        spelled = (tokenizer.encode(tag, add_special_tokens=False) for tag in tags)
        ends = [*(ids[0] for ids in spelled if len(ids) == 1), tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(ends) if token is not None]

    def template_tokens(self) -> dict[str, int]:
        """The tokenizer's own tokens that the template puts around turns, without the start token."""
        if "chat" not in self.formats:
            return {}
        tokenizer, tags = self.encoder.tokenizer, {*self.encoder.turns.tags, *self.encoder.turns.ends}
        usual = self.encoder.tokenizing.start
        return {tag: index for tag, index in tokenizer.get_added_vocab().items() if tag in tags and index not in usual}


def open_data(encoder: Encoder, counts_a_stream: bool) -> Data:
    config, (source, eval_source) = encoder.config, find_sources(encoder.config)
    test_source = find_test_source(config)
    order = Order(config.seed if config.shuffle else None, encoder.context_length if config.packing else None)
    training: Corpus
    held: Cached | None = None
    if config.streaming:
        if counts_a_stream and config.max_steps == -1:
            log.info("The stream is read through once, to count its steps. --max_steps would save that")
        training = Streamed(source, encoder, config.eval_fraction, order, counts_a_stream)
    else:
        held = tokenize_once(source, encoder)
        training = Stored(held, _indices(held, config.eval_fraction, held_out=False), order)
    if not training.rows:
        raise UserError(f"--eval_fraction leaves no row of {source.name} to train on. Lower it, or give more rows.")
    is_whole = counts_a_stream or not config.streaming
    training.summary.report(source.name if is_whole else f"The start of {source.name}", encoder.context_length)
    if config.packing:
        fill = training.tokens / training.rows / encoder.context_length
        log.info(f"Packed into {training.rows:,} rows of {encoder.context_length} tokens, {fill:.1%} full")
    evaluation = _evaluation(source, eval_source, held, encoder, replace(order, seed=None))
    test = _evaluation(source, test_source, None, encoder, replace(order, seed=None)) if test_source else None
    _comment(data := Data(training, evaluation, test, encoder), config)
    return data


def show_first_row(data: Data) -> None:
    if data.encoder.tokenizer is None or data.encoder.config.dataset == "dummy":
        return
    parts = []
    for text, is_target in stretches(next(data.training.documents()), data.encoder)[:4]:
        half = SHOWN_CHARACTERS // 2
        text = repr(text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}")
        parts.append(f"\n  {'target ' if is_target else 'context'} {text}")
    log.info(f"The first row begins as follows. `fsdpqlora data` shows more.{''.join(parts)}")


def stretches(document: Document, encoder: Encoder) -> list[tuple[str, bool]]:
    """Its text, in stretches that are all targets or all context."""
    is_target, tokenizer = document.tokens[:, 1] != IGNORED, encoder.tokenizer
    edges = [0, *(np.flatnonzero(np.diff(is_target)) + 1), len(is_target)]
    found, before = [], ""
    for start, stop in pairwise(edges):
        ids = document.tokens[:stop, 0].tolist()
        if tokenizer is None:
            text = " ".join(map(str, ids))
        else:  # from the start, as a stretch by itself may lose its first space
            text = tokenizer.decode(ids, clean_up_tokenization_spaces=False).rstrip("\ufffd")
        found.append((text[len(before) :], bool(is_target[start])))
        before = text
    return found


def _indices(cached: Cached, fraction: float | None, held_out: bool) -> np.ndarray:
    return np.fromiter(part_of(range(len(cached)), fraction, held_out), np.int32)


def _evaluation(
    training: Source, source: Source | None, held: Cached | None, encoder: Encoder, order: Order
) -> Stored | None:
    """It is read many times, so it is stored even beside a stream."""
    fraction, samples = encoder.config.eval_fraction, encoder.config.eval_samples

    def hold_out(documents: Iterator[Document]) -> Iterator[Document]:
        return islice(part_of(documents, fraction, held_out=True), samples)

    if source:
        cached = tokenize_once(source, encoder)
        cached.summary.report(source.name, encoder.context_length)
        return Stored(cached, _indices(cached, None, held_out=False), order)
    if not fraction:
        return None
    cached = held or tokenize_once(training, encoder, hold_out, (fraction, samples))
    chosen = _indices(cached, fraction, held_out=True)[:samples] if held else _indices(cached, None, held_out=False)
    log.info(f"Evaluating on {len(chosen):,} of those rows, which are held out")
    return Stored(cached, chosen, order)


def _comment(data: Data, config: Config) -> None:
    formats = {*data.formats, *(data.evaluation.summary.formats if data.evaluation else ())}
    for flag, effects in EFFECTS.items():
        if is_given(config, flag) and not effects & formats:
            fix = " Give --prompt_format chat too." if flag == "chat_template" and formats & {"raw", "alpaca"} else ""
            log.warning(f"--{flag} has no effect on {' or '.join(sorted(formats))} rows.{fix}")
    if data.is_templated and config.chat_template and not data.encoder.tokenizer.chat_template:
        tokens = data.template_tokens().keys() - {data.encoder.tokenizer.eos_token}
        warn_of_untrained(tokens, config, "The model has no template of its own, so it probably")
    if data.is_templated and config.chat_template:
        known = data.encoder.tokenizer.get_vocab()
        if pieces := [tag for tag in data.encoder.turns.ends if tag not in known]:
            log.warning(
                f"The template ends a turn with {some(pieces)}, which the tokenizer spells in pieces, so no one token "
                f"can stop generation. Give --add_tokens '{' '.join(pieces)}'."
            )


def warn_of_untrained(tokens: Iterable[str], config: Config, evidence: str) -> None:
    added = str(config.add_tokens or "").split(",")
    if (frozen := sorted(token for token in tokens if token not in added)) and not recipe_of(config).trains_all:
        log.warning(
            f"{evidence} has not been trained on the template's {', '.join(frozen)}. Adapters cannot mend that, and "
            f"it may never learn to stop. Give --add_tokens '{' '.join(frozen)}', or --prompt_format plain."
        )
