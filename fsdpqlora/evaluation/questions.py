"""Reads the prompts and expected answers for an evaluation, in the format that the run was trained on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, zip_longest
from typing import Any, NamedTuple

import numpy as np

from fsdpqlora.config.defaults import MAX_CONTEXT_LENGTH
from fsdpqlora.config.flags import evaluates
from fsdpqlora.config.objectives import trains_on_prompts
from fsdpqlora.config.sections import DataConfig
from fsdpqlora.data.chat.prompt_formats import USER_TURNS
from fsdpqlora.data.columns.named_columns import check_flags_found_columns
from fsdpqlora.data.dataset import CHAT_FORMATS, TrainingData, style_of
from fsdpqlora.data.document import IGNORED, Document, Side
from fsdpqlora.data.images.image import Image
from fsdpqlora.data.prompts.encoder import row_of
from fsdpqlora.data.prompts.parser import ANSWER_FLAGS, PROMPT_FLAGS
from fsdpqlora.data.prompts.source_rows import source_rows
from fsdpqlora.data.prompts.text_files import with_prompt_files
from fsdpqlora.data.readers.resolve import DataSource, DataSources, find_sources
from fsdpqlora.data.readers.rows import Row, SourceRow
from fsdpqlora.data.stats import DataStats
from fsdpqlora.errors import UserError, counted, short_list
from fsdpqlora.evaluation.asking import EvalPromptEncoder
from fsdpqlora.evaluation.run_data import (
    config_of,
    encoder_of,
    open_training_data,
    prompt_encoder_of,
    recorded_flags,
    training_config,
)
from fsdpqlora.evaluation.served_prompts import Question, ServedPromptEncoder, key_of, target_spans
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.system.logging import log

HELD_OUT = "the run's held-out rows"

RowSequence = tuple[Document, list[SourceRow]]  # a sequence, and a row for each of its answers


@dataclass(frozen=True)
class Questions:
    asked: list[Question]
    sequences: list[np.ndarray]  # the loss is computed over these
    name: str
    prompt_keys: frozenset[int]
    rows: list[SourceRow | None]  # for each question. Held-out examples have them only if they were asked for
    expected: list[str | None] | None = None  # for a run on a reward, whose expected answers have no tokens
    images: tuple[Image, ...] = ()  # of all prompts and sequences

    def equals(self, other: "Questions") -> bool:
        ours, theirs = (list(map(key_of, each.sequences)) for each in (self, other))
        return (self.asked, self.expected) == (other.asked, other.expected) and ours == theirs


class AskedSequence(NamedTuple):
    tokens: np.ndarray  # tokenized as in training
    questions: list[Question]  # with the prompts that a server would build
    prompt_key: int  # 0 for a cached document
    rows: Sequence[SourceRow] = ()  # for each question
    images: tuple[Image, ...] = ()


def read_questions(run: TrainedRun, dataset: str | list[str] | None, flags: Row, needs_rows: bool = False) -> Questions:
    """Reads `dataset`, or the run's own evaluation examples. `flags` are the explicit flags for reading data."""
    pretrained = run.spec.pretrained
    formats = run.record.prompt_formats
    style = prompt_style(formats, dataset, flags)
    config = reading_config(run, dataset, flags, style)
    sources = sources_of(config, has_dataset=bool(dataset))
    if trains_on_prompts(run.record.config.objective):
        return _prompts(run, config, sources, style, flags)
    encoder = encoder_of(run, config)
    if sources.evaluation and "text" not in formats:  # so that no expected answer is cut short
        encoder = replace(encoder, context_length=pretrained.max_positions or MAX_CONTEXT_LENGTH)
    stops = pretrained.files.stop_tokens(run.end_tokens)
    if sources.evaluation:
        name = " and ".join(source.name for source in sources.evaluation)
        asking = EvalPromptEncoder.like(encoder, formats=formats, style=style, explicit=list(flags))
        all_stats = [DataStats() for _ in sources.evaluation]
        sequences = [each for pair in zip(sources.evaluation, all_stats, strict=True) for each in _read(asking, *pair)]
        check_flags_found_columns(config, DataStats.total(all_stats), list(flags))
        prompt_keys = frozenset(each.prompt_key for each in sequences)
    else:
        name = HELD_OUT
        data = _held_out(run, flags)
        sequences = _held_out_questions(data, sources.training, needs_rows)
        prompt_keys = frozenset(data.held_out["eval"].prompt_keys().tolist())
    if not sequences:
        raise UserError(f"No good answer is among {name}.", "Pass a --dataset.")

    # A later window of a plain text starts with one token of context, which is too short to count as a prompt.
    has_texts = "text" in formats or "tokenized" in formats or "text_column" in flags
    shortest = len(encoder.tokenizing.start) + 2 if has_texts else 1
    asked = []
    answered = []
    rows = []
    for tokens, questions, _, own_rows, _ in sequences:
        found = [each for each in questions if len(each.prompt) >= shortest]
        rows += [row for each, row in zip_longest(questions, own_rows) if len(each.prompt) >= shortest]
        if questions[-1].expected:
            answered.append(tokens)
        if found and len(tokens) == encoder.context_length and tokens[-1, 1] not in (IGNORED, *stops):
            log.warning("An expected answer that the context cuts short gets no score.")
            found[-1] = Question(found[-1].prompt, None)
        asked += found
    return Questions(asked, answered, name, prompt_keys, rows, images=_distinct_images(sequences))


def _prompts(run: TrainedRun, config: DataConfig, sources: DataSources, style: str | None, flags: Row) -> Questions:
    """Reads one prompt from each row, as a run on a reward did. The expected answers get no loss."""
    if sources.evaluation:
        name = " and ".join(source.name for source in sources.evaluation)
        encoder = prompt_encoder_of(run, config, style, flags)
        documents: list[Document] = []
        for source in sources.evaluation:
            documents += encoder.documents(source, stats := DataStats())
            stats.report(source.name, encoder.context_length)
        prompt_keys = [document.prompt_key for document in documents]
    else:
        name = HELD_OUT
        held_out = _held_out(run, flags).held_out["eval"]
        documents = list(held_out.documents())
        prompt_keys = held_out.prompt_keys().tolist()
    rows, expected = zip(*map(row_of, documents), strict=True)
    asked = [Question(document.tokens[:, 0].tolist(), None) for document in documents]
    return Questions(asked, [], name, frozenset(prompt_keys), list(rows), list(expected), _distinct_images(documents))


def _distinct_images(owners: Sequence[Document | AskedSequence]) -> tuple[Image, ...]:
    return tuple(dict.fromkeys(image for each in owners for image in each.images))


def reading_flags(dataset: Any, dataset_split: str | None, dataset_samples: int | None, flags: Row) -> Row:
    """Returns those of a command's flags for reading data that were given, by their names in training."""
    if dataset_split and not dataset:
        raise UserError("--dataset_split needs a --dataset.")
    flags = flags | {"eval_split": dataset_split, "eval_samples": dataset_samples}
    return {flag: value for flag, value in flags.items() if value is not None}


def sources_of(config: DataConfig, has_dataset: bool) -> DataSources:
    try:
        return find_sources(config)
    except UserError as error:
        if has_dataset:
            raise UserError(error.cause.replace("--eval_dataset", "--dataset"), error.fix) from None
        fix = "Run this in the folder where it was trained, or pass a --dataset."
        raise UserError(f"The run's own {error.cause}", fix) from None


def prompt_style(formats: list[str], dataset: str | list[str] | None, explicit: Row) -> str | None:
    """Returns the prompt format that `generate` uses, or None if each example keeps its training format."""
    styles = set(formats) - {"text", "tokenized"}
    if "prompt_format" in explicit or (len(styles) > 1 and not dataset):
        return None
    return style_of(formats)


def _answers_only(train_on: Any) -> Any:
    return "auto" if train_on in ("all", "all_but_prompts") else train_on


def reading_config(
    run: TrainedRun | None, dataset: str | list[str] | None, explicit: Row, style: str | None
) -> DataConfig:
    flags = recorded_flags(run) if run else {}
    flags["train_on"] = _answers_only(flags.get("train_on", "auto"))
    is_on_prompts = trains_on_prompts(flags.get("objective", "sft"))
    if style in (*CHAT_FORMATS, "raw", "alpaca"):
        flags["prompt_format"] = "chat" if style in CHAT_FORMATS else style
    if dataset:
        flags |= dict.fromkeys(("eval_split", "eval_fraction", "eval_samples", "dataset_config", "dataset_split"))
        flags |= dict.fromkeys(("dataset_weights", "encoding", "column_names"))
        flags |= {"dataset": "dummy", "eval_dataset": dataset, "objective": "sft"}
        flags |= {"streaming": False, "check_columns": True, "column_order": "auto"}
        if run and is_on_prompts:  # whose other columns must stay out of the prompt, as in training
            flags |= {"train_on": "last_turn", "column_order": run.record.config.column_order}
    elif run and not evaluates(config_of(flags, {})):
        raise UserError(f"{run.folder} has no evaluation rows of its own.", "Pass a --dataset.")
    for group in (PROMPT_FLAGS, ANSWER_FLAGS):
        if not explicit.keys().isdisjoint(group):
            flags |= dict.fromkeys((*group, "text_column"))
    return config_of(flags, explicit)


def _with_questions(encoder: ServedPromptEncoder, sequences: list[RowSequence]) -> list[AskedSequence]:
    """Returns each sequence with its questions, except for rejected answers."""
    asked = [(each, encoder.questions(each.tokens), rows) for each, rows in sequences]
    return [
        AskedSequence(each.tokens, found, each.prompt_key, rows[-len(found) :], each.images)
        for each, found, rows in asked
        if each.side != Side.REJECTED
    ]


def _sequences(encoder: ServedPromptEncoder, source: DataSource, stats: DataStats) -> Iterator[RowSequence]:
    for origin, documents in encoder.by_row(source, stats):
        rows = source_rows(origin, encoder.config.train_on)
        for each in (each for document in documents for each in document.sequences()):
            yield each, [next(rows) for _ in target_spans(each.tokens)]


def _read(encoder: EvalPromptEncoder, source: DataSource, stats: DataStats) -> list[AskedSequence]:
    if "text" not in encoder.formats and "text_column" not in encoder.explicit:
        source = with_prompt_files(source)
    sequences = _with_questions(encoder, list(_sequences(encoder, source, stats)))
    stats.report(source.name, encoder.context_length)
    if stats.unused_columns and sequences and not sequences[-1].questions[-1].expected:
        log.warning(read_as_prompts(source.name, stats))
    return sequences


def read_as_prompts(name: str, stats: DataStats) -> str:
    unused = short_list(stats.unused_columns)
    return f"{name} is read as prompts alone. If its answers are in {unused}, pass --completion_column."


def _held_out(run: TrainedRun, explicit: Row) -> TrainingData:
    """Repeats the run's train/eval split, which requires the data to give exactly the same tokens."""
    if others := explicit.keys() - {"eval_samples", "fetch_images"}:
        raise UserError(f"--{min(others)} would change the run's held-out rows.", "Leave it out, or pass a --dataset.")
    data = open_training_data(run, training_config(run, explicit))
    if not data or not data.evaluation:
        raise UserError(
            "The run's data no longer gives the tokens that it gave, so which rows it held out is not known.",
            "Pass a --dataset of rows that it was not trained on.",
        )
    return data


def _held_out_questions(data: TrainingData, sources: list[DataSource], needs_rows: bool) -> list[AskedSequence]:
    held = [each for document in data.held_out["eval"].documents() for each in document.sequences()]
    stats = data.training.stats
    config = data.encoder.config
    encoder = ServedPromptEncoder.like(data.encoder, config=replace(config, train_on=_answers_only(config.train_on)))
    trained_prompts = config.train_on != encoder.config.train_on
    # A prompt-completion pair that was rendered beforehand by a chat template counts as a chat with no turns.
    has_pairs = not USER_TURNS.keys().isdisjoint(stats.formats) or stats.turns < stats.formats.get("chat", 0)
    has_several_modes = any(turns < stats.turns for turns in stats.modes.values())
    if not (trained_prompts or has_pairs or has_several_modes or needs_rows):
        return _with_questions(encoder, [(each, []) for each in held])

    # The cached tokens do not show their row, or where an answer begins and how it is prompted. So they are read again.
    def identity(sequence: Document) -> bytes:
        return key_of(sequence.tokens[:, 0] if trained_prompts else sequence.tokens)

    wanted = {key_of(each.tokens[:, 0]) for each in held}
    wanted |= {key_of(question.prompt) for each in held for question in target_spans(each.tokens)}
    encoder = replace(encoder, wanted=None if trained_prompts and has_several_modes else wanted)
    streams = [_sequences(encoder, source, DataStats()) for source in sources]
    missing = Counter(map(identity, held))  # equal examples may differ in their other columns
    again: dict[bytes, list[RowSequence]] = {}
    for sequence, rows in filter(None, chain.from_iterable(zip_longest(*streams))):
        if (key := identity(sequence)) in missing:
            again.setdefault(key, []).append((sequence, rows))
            if len(again[key]) == missing[key]:
                del missing[key]
        if not missing:  # a stream may go on for far longer
            break
    if lost := missing.keys() - again.keys():
        log.warning(f"No answer can be asked for in {counted(len(lost), 'held-out sequence')}, which get no score.")
    copies = {key: cycle(found) for key, found in again.items()}
    found = [(each, *next(copies[identity(each)])) for each in held if identity(each) in copies]
    return _with_questions(encoder, [(each._replace(tokens=read.tokens), rows) for each, read, rows in found])
