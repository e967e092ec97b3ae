"""Opens a run's training and evaluation data, and says what it found."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any

import numpy as np

from fsdpqlora.config.flags import is_non_default
from fsdpqlora.config.sections import DataConfig
from fsdpqlora.config.types import listed
from fsdpqlora.data.cache import CachedDocuments, tokenize_once
from fsdpqlora.data.chat.chat_template import TemplateSource, own_template
from fsdpqlora.data.chat.prompt_formats import USER_TURNS, as_chat_template
from fsdpqlora.data.columns.advice import Way, offered
from fsdpqlora.data.columns.named_columns import check_flags_found_columns, resolve_reasoning_column
from fsdpqlora.data.document import IGNORED, Document
from fsdpqlora.data.encode import Encoder, NoUsableRows
from fsdpqlora.data.hold_out import check_enough_prompts, held_out_by_examples, held_out_by_prompts, too_few_prompts
from fsdpqlora.data.images.image import decode_with_images
from fsdpqlora.data.mixing import CachedMix
from fsdpqlora.data.readers.resolve import DataSource, find_sources
from fsdpqlora.data.sampler import CachedSampler, Order, Sampler, StreamingSampler
from fsdpqlora.data.stats import DataStats
from fsdpqlora.errors import UserError, counted, short_list
from fsdpqlora.system.logging import log

CHAT_FORMATS = {"chat", "plain"}
FORMAT_PRIORITY = ("chat", "plain", *USER_TURNS)  # prompts use the first of these that the run trained on
# The formats that each flag has an effect on.
FORMATS_BY_FLAG = {
    "chat_template": {"chat"},
    "chat_template_kwargs": {"chat"},
    "response_template": {"response"},
    "prompt_format": {"raw", "alpaca", *CHAT_FORMATS},
}
MAX_LOST_SHARE = 0.01  # an automatic context length grows until it cuts off less than this share of the targets
REFUSED_LOST_SHARE = 0.5  # a context length that the user did not choose may cut off at most this share
SHOWN_CHARACTERS = 160
DECODE_PREFIX = 8  # tokens decoded before a span, because a span decoded alone may lose its leading space


@dataclass(frozen=True)
class TrainingData:
    training: Sampler
    evaluation: CachedSampler | None
    test: CachedSampler | None
    encoder: Encoder  # its config has the resolved objective, never auto
    names: list[str]  # of the training sets

    @property
    def held_out(self) -> dict[str, CachedSampler]:
        return {kind: rows for kind, rows in (("eval", self.evaluation), ("test", self.test)) if rows}

    @property
    def formats(self) -> list[str]:
        return sorted(self.training.stats.formats)

    @property
    def most_image_tokens(self) -> int:
        """Returns the tokens of the largest image, or 0 if the rows that were read have none."""
        return max(each.stats.most_image_tokens for each in (self.training, *self.held_out.values()))

    @property
    def reasoning_column(self) -> str | None:
        """Returns the value of --reasoning_column to record in the run."""
        config = self.encoder.config
        if not self.training.is_counted:
            return config.reasoning_column
        return resolve_reasoning_column(config, self.training.stats, [each.stats for each in self.held_out.values()])

    def trained_template(self) -> TemplateSource | None:
        """Returns a template that renders prompts as they were trained, or None to keep the model's own template."""
        encoder = self.encoder
        stats = self.training.stats
        style = style_of(self.formats)
        if style in CHAT_FORMATS:
            return encoder.template.with_defaults(stats.usual_mode)
        if style is None or self._is_prerendered(style):
            return None
        marker = (encoder.config.response_template or "").replace("\\n", "\n")
        return as_chat_template(style, marker, encoder.tokenizing.start_text, encoder.tokenizing.joins_spaces)

    def end_tokens(self) -> list[int]:
        """Returns the tokens that the model learns to stop with."""
        encoder = self.encoder
        if encoder.tokenizer is None:
            return []
        is_chat = any(style in CHAT_FORMATS or self._is_prerendered(style) for style in self.formats)
        stops = encoder.tokenizer.convert_tokens_to_ids(encoder.answers.stops) if is_chat else []
        return [token for token in dict.fromkeys([*stops, encoder.tokenizer.eos_token_id]) if token is not None]

    def template_tokens(self) -> dict[str, int]:
        """Returns the tokenizer's added tokens that occur in the chats, except the start token."""
        if not (used := self.training.stats.added_ids("chat")):
            return {}
        used -= set(self.encoder.tokenizing.start)
        return {token: index for token, index in self.encoder.added_tokens.items() if index in used}

    def _is_prerendered(self, style: str) -> bool:
        """Returns whether this format's examples have turn tokens, and so were rendered by the model's template."""
        encoder = self.encoder
        if style == "tokenized" or not own_template(encoder.tokenizer):
            return False
        used = self.training.stats.added_ids(style) - {encoder.tokenizing.end, *encoder.tokenizing.start}
        return bool(used) and any(encoder.added_tokens.get(token) in used for token in encoder.answers.turn_tokens)


def style_of(formats: list[str]) -> str | None:
    """Returns the one prompt format to use for a run that was trained on these formats, or None for plain text."""
    return next((style for style in FORMAT_PRIORITY if style in formats), None)


def open_data(encoder: Encoder, count_stream: bool, longest_context: int = 0) -> TrainingData:
    """Opens the data. If the examples need it, the returned encoder's context length grows up to `longest_context`."""
    config = encoder.config
    sources = find_sources(encoder.config)
    if config.streaming and count_stream:
        log.info("The whole stream is read once to count its steps. Pass --max_steps to skip the count")
    while True:
        try:
            training, held = _open_training(sources.training, encoder, count_stream)
            stats = training.stats
        except NoUsableRows as error:
            stats = error.stats
            if not stats.lost_targets or encoder.context_length >= longest_context:
                raise
        if stats.lost_share() < MAX_LOST_SHARE or encoder.context_length >= longest_context:
            break
        encoder = _with_a_longer_context(encoder, stats, longest_context)
    is_limited_by_model = longest_context or (config.context_length or 0) > encoder.context_length
    if is_limited_by_model and stats.lost_share() > REFUSED_LOST_SHARE:
        length = encoder.context_length
        raise UserError(
            f"The model's longest context, {length} tokens, cuts off {stats.lost_share():.0%} of the targets.",
            f"Shorten the examples, choose a model with a longer context, or pass --context_length {length} "
            "to train on what fits.",
        )
    names = [source.name for source in sources.training]
    if not training.rows:
        raise UserError(f"--eval_fraction leaves no row of {names[0]} to train on.", "Lower it, or add rows.")
    _report(training, names, encoder, is_whole=count_stream or not config.streaming)
    objective = _resolve_objective(training.all_stats, names, encoder)
    resolved = replace(encoder, config=replace(config, objective=objective))
    evaluation = _open_evaluation(sources.evaluation, resolved)
    evaluation = evaluation or _open_held_out(sources.training, training, held, resolved)
    data = TrainingData(training, evaluation, _open_evaluation(sources.test, resolved), resolved, names)
    check_flags_found_columns(config, DataStats.total([stats, *(each.stats for each in data.held_out.values())]))
    for others, sampler in ((sources.evaluation, data.evaluation), (sources.test, data.test)):
        if others and sampler:
            _warn_of_trained_prompts(" and ".join(source.name for source in others), sampler, training)
    _warn_of_unused_flags(data, config)
    return data


def show_first_row(data: TrainingData) -> None:
    if data.encoder.tokenizer is None or data.encoder.config.dataset == "dummy":
        return
    parts = []
    for text, is_target in islice(target_spans(next(data.training.documents()).sequences()[0], data.encoder), 4):
        half = SHOWN_CHARACTERS // 2
        text = repr(text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}")
        parts.append(f"\n  {'target ' if is_target else 'context'} {text}")
    log.info(f"The first row begins as follows. `fsdpqlora data` shows more.{''.join(parts)}")


def target_spans(document: Document, encoder: Encoder) -> Iterator[tuple[str, bool]]:
    """Yields a document's text, in spans that are all targets or all context."""

    def decode(ids: np.ndarray) -> str:
        if encoder.tokenizer is None:
            return " ".join(map(str, ids))
        return decode_with_images(encoder.tokenizer, ids.tolist()).rstrip("\ufffd")

    ids = document.tokens[:, 0]
    is_target = document.tokens[:, 1] != IGNORED
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(is_target)) + 1), len(ids)]):
        lead = max(0, start - DECODE_PREFIX)
        yield decode(ids[lead:stop])[len(decode(ids[lead:start])) :], bool(is_target[start])


def _order(encoder: Encoder, shuffles: bool) -> Order:
    return Order(encoder.config.seed if shuffles else None, encoder.context_length if encoder.config.packing else None)


def _open_training(
    sources: list[DataSource], encoder: Encoder, count_stream: bool
) -> tuple[Sampler, CachedSampler | None]:
    """Returns the training sampler and, unless the data is streamed, the sampler that --eval_fraction holds out."""
    config = encoder.config
    order = _order(encoder, config.shuffle)
    if config.streaming:
        return StreamingSampler(sources, encoder, order, count_stream), None
    cached = CachedDocuments([tokenize_once([source], encoder) for source in sources])
    is_held, variant = _split(cached, config)
    kept = np.flatnonzero(~is_held).astype(np.int32)
    mix = CachedMix(np.split(kept, np.searchsorted(kept, cached.firsts[1:])), config.dataset_weights)
    held = np.flatnonzero(is_held)[: config.eval_samples]
    return CachedSampler(cached, mix, order, variant), _unshuffled(cached, encoder, held) if len(held) else None


def _split(cached: CachedDocuments, config: DataConfig) -> tuple[np.ndarray, str]:
    """Returns whether each document is held out, and a suffix for the fingerprint if grouping changed the split."""
    if not (fraction := config.eval_fraction):
        return np.zeros(len(cached), bool), ""
    if config.eval_grouping == "prompts":
        keys = cached.prompt_keys()
        is_held = held_out_by_prompts(keys, fraction)
        check_enough_prompts(keys, is_held, fraction)
        variant = " held out by prompts"
    else:
        keys = cached.keys()
        is_held = held_out_by_examples(keys, fraction)
        variant = " held out by rows"
    return is_held, variant if len(np.unique(keys)) < len(keys) else ""


def _unshuffled(cached: CachedDocuments, encoder: Encoder, chosen: np.ndarray | None = None) -> CachedSampler:
    chosen = np.arange(len(cached), dtype=np.int32) if chosen is None else chosen
    return CachedSampler(cached, CachedMix([chosen]), _order(encoder, shuffles=False))


def _resolve_objective(all_stats: list[DataStats], names: list[str], encoder: Encoder) -> Any:
    """Returns the explicit --objective, or else the objective that the data implies."""
    implied = {stats.objective: name for stats, name in zip(all_stats, names, strict=True) if stats.objective}
    if len(implied) > 1:
        found = ", and ".join(f"{name} calls for {objective}" for objective, name in implied.items())
        other = " --objective kto takes pairs too." if "sft" not in implied else ""
        raise UserError(f"{found}.", f"Pass --objective sft to train on all good answers.{other}")
    (objective,) = implied
    config = encoder.config
    total = DataStats.total(all_stats)
    good, bad = total.labels.get("good", 0), total.labels.get("bad", 0)
    if config.objective == "auto" and objective == "kto" and not (good and bad):
        raise _single_label_error(config, total.columns_with("label"), are_good=bool(good))
    if config.objective == "auto" and objective != "sft":
        log.info(f"The rows are preference data, so --objective is {objective}. With sft, only the good answers train")
    return objective


def _single_label_error(config: DataConfig, columns: list[str], are_good: bool) -> UserError:
    ways: list[Way] = [({"objective": "sft"}, "To train on the good answers")] if are_good else []
    if not are_good and not config.label_column:
        ways.append(({"ignore_columns": [*listed(config.ignore_columns), *columns]}, "If the column holds a class"))
    ways.append(({"objective": "kto"}, "To train with KTO anyway"))
    cause = f"{short_list(columns)} marks every answer that was read as {'good' if are_good else 'bad'}"
    return UserError(f"{cause}, and KTO needs both kinds.{offered(ways)}")


def _with_a_longer_context(encoder: Encoder, stats: DataStats, longest: int) -> Encoder:
    length = 2 * encoder.context_length
    while stats.lost_share(length) >= MAX_LOST_SHARE and length < longest:
        length *= 2
    length = min(length, longest)
    log.info(
        f"A context of {encoder.context_length} tokens would cut off {stats.lost_share():.0%} of the targets, "
        f"so --context_length is {length}"
    )
    return replace(encoder, context_length=length)


def _report(training: Sampler, names: list[str], encoder: Encoder, is_whole: bool) -> None:
    for name, stats in zip(names, training.all_stats, strict=True):
        stats.report(name if is_whole else f"The start of {name}", encoder.context_length, with_roles=True)
    if encoder.config.dataset_weights and isinstance(training, CachedSampler):
        shares = (f"{rows:,} of {name}" for name, rows in zip(names, training.rows_of_each_set, strict=True))
        log.info(f"By --dataset_weights, an epoch has these rows: {', '.join(shares)}")
    if encoder.config.packing:
        fill = training.tokens / training.rows / encoder.context_length
        log.info(f"Packed into {counted(training.rows, 'row')} of {encoder.context_length} tokens, {fill:.1%} full")


def _open_evaluation(sources: list[DataSource], encoder: Encoder) -> CachedSampler | None:
    """Caches evaluation data even with --streaming, because it is read many times."""
    if not sources:
        return None
    cached = CachedDocuments([tokenize_once([source], encoder) for source in sources])
    for source, stats in zip(sources, cached.all_stats, strict=True):
        stats.report(source.name, encoder.context_length)
    return _unshuffled(cached, encoder)


def _open_held_out(
    sources: list[DataSource], training: Sampler, held: CachedSampler | None, encoder: Encoder
) -> CachedSampler | None:
    config = encoder.config
    if config.eval_fraction and isinstance(training, StreamingSampler):
        is_held = training.hold_out.for_one_pass()

        def hold_out(documents: Iterator[Document]) -> Iterator[Document]:
            return islice(filter(is_held, documents), config.eval_samples)

        key = config.eval_fraction, config.eval_grouping, config.eval_samples
        cached = CachedDocuments([tokenize_once(sources, encoder, hold_out, key)])
        if not len(cached):
            raise too_few_prompts(config.eval_fraction, "none of them is held out")
        held = _unshuffled(cached, encoder)
    if held:
        log.info(f"Evaluating on {sum(held.rows_of_each_set):,} rows held out from the training data")
    return held


def _warn_of_trained_prompts(name: str, evaluated: CachedSampler, training: Sampler) -> None:
    keys = evaluated.prompt_keys()
    if trained := int(np.isin(keys, training.prompt_keys()).sum()):
        noun = "text" if evaluated.stats.format == "text" else "prompt"
        log.warning(
            f"The training data has {'' if training.is_counted else 'at least '}{trained:,} of the "
            f"{counted(len(keys), noun)} in {name}, so the scores there may be better than on unseen {noun}s."
        )


def _warn_of_unused_flags(data: TrainingData, config: DataConfig) -> None:
    formats = {*data.formats, *(data.evaluation.stats.formats if data.evaluation else ())}
    for flag, affected in FORMATS_BY_FLAG.items():
        if is_non_default(config, flag) and not affected & formats:
            fix = " Pass --prompt_format chat too." if flag == "chat_template" and "raw" in formats else ""
            log.warning(f"--{flag} has no effect on {' or '.join(sorted(formats))} rows.{fix}")
