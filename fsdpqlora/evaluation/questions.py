"""Reads the rows that a run is to be asked, in the format that it was trained on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fsdpqlora.config.flags import (
    DEFAULT_CONTEXT_LENGTH,
    RESULT_FLAGS,
    Config,
    EvaluationFlags,
    evaluates,
    flags_without_effect,
)
from fsdpqlora.data.dataset import TEMPLATED, open_data
from fsdpqlora.data.document import IGNORED, Document, Side
from fsdpqlora.data.encode import Encoder
from fsdpqlora.data.readers.file_names import inner_suffix
from fsdpqlora.data.readers.resolve import DataSource, FileRows, find_sources
from fsdpqlora.data.readers.rows import ReadOptions, Row, RowIterator
from fsdpqlora.data.stats import DataStats
from fsdpqlora.errors import UserError, short_list
from fsdpqlora.evaluation.asking import NO_ANSWER, OF_THE_ANSWER, OF_THE_PROMPT, AskingEncoder
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.prompts import style_of
from fsdpqlora.system.logging import log
from fsdpqlora.weights.stop_tokens import stop_tokens

MAX_CONTEXT_LENGTH = 2**17


class Question(NamedTuple):
    prompt: list[int]
    expected: list[int] | None  # with its end token


@dataclass(frozen=True)
class Questions:
    asked: list[Question]
    sequences: list[np.ndarray]  # that the loss is over
    name: str


def read_questions(run: TrainedRun, dataset: str | list[str] | None, flags: Row) -> Questions:
    """Reads the `dataset`, or else the run's own evaluation rows. `flags` are typed ones, on how to read."""
    pretrained = run.spec.pretrained
    formats = run.record["prompt_formats"]
    config = _config(run, dataset, flags)
    try:
        sources = find_sources(config)
    except UserError as error:
        if dataset:
            raise UserError(error.cause.replace("--eval_dataset", "--dataset"), error.fix) from None
        fix = "Run this in the folder where it was trained, or pass a --dataset."
        raise UserError(f"The run's own {error.cause}", fix) from None
    context_length = run.record["config"]["context_length"] or DEFAULT_CONTEXT_LENGTH
    if sources.evaluation and "text" not in formats:  # so that no expected answer is cut short
        context_length = pretrained.max_positions or MAX_CONTEXT_LENGTH
    stops = stop_tokens(run.end_tokens, pretrained.files)
    own = config, pretrained.tokenizer, context_length, pretrained.vocab_size, stop_tokens([], pretrained.files)
    if sources.evaluation:
        name = " and ".join(source.name for source in sources.evaluation)
        encoder = AskingEncoder(*own, formats, list(flags))
        documents = [document for source in sources.evaluation for document in _read(encoder, source)]
    else:
        name = "the run's held-out rows"
        documents = _held_out(run, Encoder(*own), sources.training, flags)
    sequences = [each.tokens for document in documents for each in document.sequences() if each.side != Side.REJECTED]
    if not sequences:
        raise UserError(f"No good answer is among {name}.", "Pass a --dataset.")

    # A later window of a plain text has a token of context, and that is no prompt.
    has_texts = "text" in formats or "tokenized" in formats or "text_column" in flags
    shortest = len(Encoder(*own).tokenizing.start) + 2 if has_texts else 1
    asked = []
    answered = []
    for tokens in sequences:
        found = [each for each in _stretches_of_targets(tokens) if len(each.prompt) >= shortest]
        if found and NO_ANSWER in pretrained.tokenizer.decode(found[-1].expected):
            found[-1] = Question(found[-1].prompt, None)
        else:
            answered.append(tokens)
        if found and len(tokens) == context_length and tokens[-1, 1] not in (IGNORED, *stops):
            log.warning("An expected answer that the context cuts short gets no score.")
            found[-1] = Question(found[-1].prompt, None)
        asked += found
    return Questions(asked, answered, name)


def _config(run: TrainedRun, dataset: str | list[str] | None, typed: Row) -> Config:
    saved = run.record["config"]
    flags = {flag: saved[flag] for flag in (*RESULT_FLAGS, *EvaluationFlags.__annotations__, "on_bad_rows")}
    # The run's tokenizer has the template that trained, and only an answer can be asked for.
    flags |= {"chat_template": None, "packing": False, "test_split": None, "eval_steps": None}
    if flags["train_on"] in ("all", "all_but_prompts"):
        flags["train_on"] = "auto"
    style = style_of(run.record["prompt_formats"])
    if len(run.record["prompt_formats"]) == 1 and style in (*TEMPLATED, "raw", "alpaca"):
        flags["prompt_format"] = "chat" if style in TEMPLATED else style
    if dataset:
        flags |= dict.fromkeys(("eval_split", "eval_fraction", "eval_samples", "dataset_config", "dataset_split"))
        flags |= {"dataset": "dummy", "dataset_weights": None, "eval_dataset": dataset, "objective": "sft"}
        flags |= {"streaming": False, "encoding": None, "column_order": "auto"}
    elif not evaluates(Config(**flags)):
        raise UserError(f"{run.folder} has no evaluation rows of its own.", "Pass a --dataset.")
    for group in (OF_THE_PROMPT, OF_THE_ANSWER):
        if not typed.keys().isdisjoint(group):
            flags |= dict.fromkeys((*group, "text_column"))
    flags |= typed
    return Config(**{flag: flags[flag] for flag in flags.keys() - (flags_without_effect(flags).keys() - typed.keys())})


def _read(encoder: AskingEncoder, source: DataSource) -> list[Document]:
    stats = DataStats()
    if isinstance(source.rows, FileRows) and "text" not in encoder.formats and "text_column" not in encoder.typed:
        source = replace(source, rows=_PromptFiles(**vars(source.rows)))
    documents = list(encoder.documents(source, stats))
    stats.report(source.name, encoder.context_length)
    if stats.unused_columns and NO_ANSWER in encoder.tokenizer.decode(documents[-1].tokens[-16:, 0].tolist()):
        unused = short_list(stats.unused_columns)
        log.warning(
            f"{source.name} is read as prompts alone. If its answers are in {unused}, pass --completion_column."
        )
    return documents


class _PromptFiles(FileRows):
    """Takes each line of a text file for a prompt."""

    def read(self, reading: ReadOptions) -> RowIterator:
        for path in self.paths:
            rows = FileRows((path,), self.remarks, self.sheets).read(reading)
            if inner_suffix(path.name) != ".txt":
                yield from rows
                continue
            for _, row in rows:
                for number, line in enumerate("".join(row["text"]).splitlines(), 1):
                    yield f"{path}, line {number}", {"text": line}


def _held_out(run: TrainedRun, encoder: Encoder, sources: list[DataSource], typed: Row) -> list[Document]:
    """Makes the run's split again, which needs its very tokens."""
    if others := typed.keys() - {"eval_samples"}:
        raise UserError(
            f"--{min(others)} would change which rows the run held out.", "Leave it out, or pass a --dataset."
        )
    train_on = run.record["config"]["train_on"]
    data = open_data(replace(encoder, config=replace(encoder.config, train_on=train_on)), counts_a_stream=False)
    if data.training.fingerprint != run.record["data_fingerprint"] or not data.evaluation:
        raise UserError(
            "The run's data no longer gives the tokens that it gave, so which rows it held out is not known.",
            "Pass a --dataset of rows that it was not trained on.",
        )
    if train_on == encoder.config.train_on:
        return list(data.evaluation.documents())
    # The run trained prompts too, so the same rows are read again to find where their answers begin.
    held = {each.tokens[:, 0].tobytes() for document in data.evaluation.documents() for each in document.sequences()}
    again = (each for source in sources for row in encoder.documents(source, DataStats()) for each in row.sequences())
    return [each for each in again if each.tokens[:, 0].tobytes() in held]


def _stretches_of_targets(tokens: np.ndarray) -> Iterator[Question]:
    ids = tokens[:, 0].tolist()
    start = 0
    for is_target, stretch in groupby(tokens[:, 1] != IGNORED):
        stop = start + len(list(stretch))
        if is_target:
            yield Question(ids[:start], ids[start:stop])
        start = stop
