"""Turns a source's rows into documents that fit the context, and counts what becomes of each row."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from fsdpqlora.config.objectives import objective_class
from fsdpqlora.config.sections import DataConfig
from fsdpqlora.data.chat.answers import AnswerFormat
from fsdpqlora.data.chat.assistant_mask import RenderedChat, TurnWriter
from fsdpqlora.data.chat.chat_template import ChatTemplate, choose_template, own_template
from fsdpqlora.data.chat.fallbacks import adapt_chat
from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.cutting import Cutter
from fsdpqlora.data.document import Document, Side
from fsdpqlora.data.formats.examples import Example, Pair, PlainText, Preference, SkippedRow, Supervised, Tokens
from fsdpqlora.data.formats.parse_row import ExampleParser
from fsdpqlora.data.formats.place_images import images_of
from fsdpqlora.data.images.processor import ImageProcessor
from fsdpqlora.data.packing import batches
from fsdpqlora.data.readers.cells import check_text
from fsdpqlora.data.readers.resolve import DataSource, DummyRows
from fsdpqlora.data.readers.rows import BadRow
from fsdpqlora.data.source_examples import FILTERED, SourceExamples
from fsdpqlora.data.stats import DataStats
from fsdpqlora.data.tokenize import PIECE, TargetTokenizer
from fsdpqlora.errors import UserError
from fsdpqlora.system.logging import log

BATCH_ROWS = 1024
BATCH_CHARACTERS = 2**20
KINDS = ("an answer alone", "an answer with a true or false label", "a chosen and a rejected answer")

Advance = Callable[[int], None]  # reports progress, in the units of the source's size
Rendered = Pair | PlainText | RenderedChat | Tokens | SkippedRow
Prepared = Rendered | Preference[Rendered] | BadRow
Encoded = Iterable[Tokens] | SkippedRow | BadRow


class Origin(NamedTuple):
    """Holds the row that a document was made from."""

    place: str
    row: Any  # as it was read
    example: Example | BadRow


class _ReadRow(NamedTuple):
    origin: Origin
    example: Prepared
    prompt_key: int | None = None


class NoUsableRows(UserError):
    """No row of a source can be trained on. Its `stats` say why."""

    stats: DataStats


@dataclass(frozen=True)
class Encoder:
    config: DataConfig
    tokenizer: Any
    context_length: int = 0  # 0 for an encoder that only renders prompts
    vocab_size: int = 0
    stop_ids: Sequence[int] = ()  # the model's own stop tokens
    image_processor: ImageProcessor | None = None  # None if the model cannot see

    @cached_property
    def tokenizing(self) -> TargetTokenizer:
        return TargetTokenizer(self.tokenizer)

    @cached_property
    def template(self) -> ChatTemplate:
        start = self.tokenizing.start
        template = choose_template(self.config, self.tokenizer, self.tokenizer.decode(start))
        template.check_kwargs(json.loads(self.config.chat_template_kwargs or "{}"))
        return template

    @cached_property
    def answers(self) -> AnswerFormat:
        return AnswerFormat(self.template, self.added_tokens)

    @cached_property
    def writer(self) -> TurnWriter:
        named = (getattr(self.tokenizer, f"{name}_token") for name in ("bos", "eos", "pad", "unk"))
        stops = {*filter(None, named), *(token for token, index in self.added_tokens.items() if index in self.stop_ids)}
        return TurnWriter(
            self.template, self.answers, stops, lambda prompt: self.tokenizing.count(prompt) < self.context_length
        )

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return self.tokenizer.get_added_vocab() if self.tokenizer is not None else {}

    def documents(self, source: DataSource, stats: DataStats, advance: Advance = lambda _: None) -> Iterator[Document]:
        """Yields the source's documents, and updates `stats` as it reads."""
        return (document for _, documents in self.by_row(source, stats, advance) for document in documents)

    def by_row(
        self, source: DataSource, stats: DataStats, advance: Advance = lambda _: None
    ) -> Iterator[tuple[Origin, list[Document]]]:
        """Yields the documents of each row. Each window of a plain text is a row."""
        try:
            yield from islice(self._rows(source, stats, advance), source.samples)
        except UserError:
            for warning in stats.warnings:  # a warning, such as one about a hidden column, may explain the error
                log.warning(warning)
            raise
        if not stats.rows:
            error = self._nothing_left_error(source.name, stats)
            error.stats = stats
            raise error

    def _rows(self, source: DataSource, stats: DataStats, advance: Advance) -> Iterator[tuple[Origin, list[Document]]]:
        for_text = Cutter(self.config, self.context_length, self.vocab_size, set(self.added_tokens.values()), stats)
        for batch in batches(self._examples(source, stats, advance), _size_of, _is_full):
            results = list(self._tokenized([part for row in batch for part in _parts_of(row.example)]))
            has_good_rows = any(not isinstance(each, BadRow | SkippedRow) for each in results)
            upcoming = iter(results)
            for origin, example, key in batch:
                parts: list[Any] = [next(upcoming) for _ in _parts_of(example)]
                if skipped := [part for part in parts if isinstance(part, SkippedRow)]:
                    stats.skipped[skipped[0].reason] += 1
                elif isinstance(example, BadRow):
                    self._skip(origin.place, example, stats, has_good_rows)
                else:
                    images = tuple(images_of(origin.example))
                    cutter = replace(for_text, images=images) if images else for_text
                    try:
                        if isinstance(example, Preference):
                            answers = dict(zip(example.answers, parts, strict=True))
                            is_joined = all(isinstance(answer, Pair) for answer in example.answers.values())
                            rows = iter([cutter.preference(answers, is_joined)])
                        elif isinstance(example, PlainText):
                            rows = (cutter.supervised([window]) for window in parts[0])
                        else:
                            rows = iter([cutter.supervised(parts[0])])
                        for row in filter(None, rows):
                            yield origin, [each._replace(prompt_key=each.key if key is None else key) for each in row]
                    except BadRow as problem:
                        self._skip(origin.place, problem, stats, has_good_rows=False)

    def parser(self, source: DataSource, stats: DataStats) -> ExampleParser:
        return ExampleParser(self.config, self.tokenizer, source.rows.format, stats.note)

    def _examples(self, source: DataSource, stats: DataStats, advance: Advance) -> Iterator[_ReadRow]:
        if isinstance(source.rows, DummyRows):
            are_pairs = bool(objective_class(self.config.objective).examples)
            rows = replace(source.rows, length=self.context_length, vocab_size=self.vocab_size, are_pairs=are_pairs)
            source = replace(source, rows=rows)
        examples = SourceExamples(self.config, source, self.parser(source, stats), stats, self.image_processor)
        for row, (place, example, key) in examples.with_rows(advance):
            origin = Origin(place, row, example)
            if isinstance(example, BadRow):
                yield _ReadRow(origin, example)
                continue
            try:
                prepared: Prepared
                if isinstance(example, Preference):
                    answers = self._in_same_thinking_mode(example.answers)
                    prepared = Preference({side: self._prepare(each, stats) for side, each in answers.items()})
                else:
                    prepared = self._prepare(example, stats)
                if not isinstance(prepared, SkippedRow):
                    self._check_kind(place, prepared, stats)
                for text in _texts_of(prepared):
                    check_text(text)
                yield _ReadRow(origin, prepared, key)
            except BadRow as problem:
                yield _ReadRow(origin, problem)

    def _in_same_thinking_mode(self, answers: dict[Side, Supervised]) -> dict[Side, Supervised]:
        """Puts a pair in thinking mode if only one answer has reasoning, so that both follow the same prompt."""
        chats = {side: chat for side, chat in answers.items() if isinstance(chat, Chat) and chat.trained}
        if len({bool(chat.messages[chat.trained[0]].get("reasoning", "").strip()) for chat in chats.values()}) < 2:
            return answers
        mode = self.template.mode(thinks=True)
        return {side: replace(chat, kwargs=mode | chat.kwargs) for side, chat in chats.items()}

    def _prepare(self, example: Supervised, stats: DataStats) -> Rendered:
        if isinstance(example, Pair) and example.format == "chat":  # the text is already rendered by the chat template
            stats.count_modes([self.template.mode_of(example.prompt)])
        return self.written(example, stats) if isinstance(example, Chat) else self._mark_end_token(example)

    def written(self, chat: Chat, stats: DataStats) -> RenderedChat | SkippedRow:
        if not chat.messages:
            return SkippedRow("empty")
        if self.template.format == "plain" and self.config.prompt_format != "plain":
            stats.note("The model has no chat template, so turns go under plain headings. --chat_template gives it one")
        chat = adapt_chat(self.template, chat, stats.note)
        reasonings = [chat.messages[index].get("reasoning", "").strip() for index in chat.trained]
        trains_all = self.config.train_on == "all_but_prompts" and not chat.has_prompt
        if trains_all or (self.config.train_on == "all" and not chat.trained):
            written = self.writer.write_whole(chat)
            if not all(reasoning in written.documents[0][0].text for reasoning in reasonings):
                stats.warn(
                    "As in TRL, the chat template leaves out some reasoning, which is then not trained. "
                    "--train_on auto trains all of it."
                )
        else:
            trained = chat.trained[-1:] if self.config.train_on == "last_turn" else chat.trained
            written = self.writer.write(chat, trained)
            if written.documents and self.config.train_on != "all":
                stats.count_skipped("blank turn", chat.blank_answers)
                stats.count_skipped("turn without a prompt", len(trained) - len(written.modes))
            if any(reasonings) and not self.answers.may_think(self.template.mode(thinks=True) | chat.kwargs):
                stats.warn("Some reasoning is not trained, because chat_template_kwargs turn thinking off.")
        stats.count_modes(written.modes)
        return written if written.documents else SkippedRow("no targets")

    def _mark_end_token(self, example: Pair | PlainText | Tokens | SkippedRow) -> Rendered:
        """Marks pre-rendered text that already ends with its end token, and strips the whitespace after the token."""
        if isinstance(example, Pair) and self._has_end_token(example.completion):
            return replace(example, completion=example.completion.rstrip(), is_ended=True)
        if isinstance(example, PlainText) and isinstance(example.text, str) and self._has_end_token(example.text):
            return PlainText(example.text.rstrip(), is_ended=True)
        return example

    def _has_end_token(self, text: str) -> bool:
        text = text.rstrip()
        if text.endswith(self._end):
            return True
        has_template = self.config.chat_template or own_template(self.tokenizer)
        return bool(has_template) and text.endswith(">") and text.endswith(tuple(self.answers.stops))

    @cached_property
    def _end(self) -> str:
        end = self.tokenizing.end  # read first, because it raises a clear error if there is no tokenizer
        return self.tokenizer.decode(end)

    def _tokenized(self, batch: list[Rendered | BadRow]) -> Iterator[Encoded]:
        if any(isinstance(each, Pair | RenderedChat | PlainText) for each in batch):
            pairs = self.tokenizing.pairs([each for each in batch if isinstance(each, Pair)])
            rendered = [each for each in batch if isinstance(each, RenderedChat)]
            chats = self.tokenizing.chats(rendered, self.context_length)
            texts = self.tokenizing.short_texts([text for each in batch if (text := _short_text(each))])
        for each in batch:
            if isinstance(each, PlainText):
                parts = [each.text] if isinstance(each.text, str) else each.text
                pieces = [next(texts)] if _short_text(each) else self.tokenizing.long_text(parts)
                yield self.tokenizing.windows(pieces, self.context_length, each.is_ended)
            elif isinstance(each, Pair | RenderedChat):
                yield [next(pairs)] if isinstance(each, Pair) else next(chats)
            else:
                yield [each] if isinstance(each, Tokens) else each

    def _check_kind(self, place: str, example: Prepared, stats: DataStats) -> None:
        """Refuses a row that the objective cannot use. Under auto, the first row decides the objective."""
        objective = self.config.objective
        kind = len(example.answers) if isinstance(example, Preference) else 0
        implied = ("sft", "kto", "dpo")[kind]
        stats.objective = stats.objective or (implied if objective == "auto" else objective)
        needs = objective_class(stats.objective).examples
        if objective == "auto" and not needs and kind:
            raise UserError(
                f"{place}: it has {KINDS[kind]}, and the rows before it have {KINDS[0]}.",
                f"Pass --objective sft to train on all good answers, or --objective {implied} --on_bad_rows skip."
                + (" If the label does not rate the answer, pass it to --ignore_columns." if kind == 1 else ""),
            )
        if needs and kind < (2 if needs == "pairs" else 1):
            needed = KINDS[2] if needs == "pairs" else f"{KINDS[1]}, or {KINDS[2]}"
            cause = f"it has {KINDS[kind]}, and the objective {stats.objective} needs {needed}."
            if objective == "auto":
                cause += " The first row decided that. --objective sft trains on all good answers."
            raise BadRow("not preference data", cause)

    def _skip(self, place: str, problem: BadRow, stats: DataStats, has_good_rows: bool) -> None:
        if self.config.on_bad_rows == "error":
            can_skip = stats.rows or (has_good_rows and "column" not in problem.reason)
            raise UserError(f"{place}: {problem}", "--on_bad_rows skip leaves such rows out." if can_skip else None)
        stats.skipped[problem.reason] += 1
        stats.first_bad_row = stats.first_bad_row or f"{place}: {problem}"

    def _nothing_left_error(self, name: str, stats: DataStats) -> NoUsableRows:
        if stats.lost_targets:
            cause = f"A --context_length of {self.context_length} cuts every row of {name} before its targets."
            return NoUsableRows(cause, "Raise it.")
        if stats.first_bad_row:
            return NoUsableRows(f"No row of {name} can be used. The first is at {stats.first_bad_row}")
        if stats.skipped.keys() & {FILTERED, "tie", "no winner", "no label"}:
            counts = ", ".join(f"{count:,} left out ({reason})" for reason, count in stats.skipped.items())
            return NoUsableRows(f"No row of {name} is left to train on: {counts}.")
        if "marked bad" in stats.skipped:
            return NoUsableRows(f"Every answer in {name} is marked bad, so none is left to train on.")
        if stats.skipped.keys() - {"empty"}:
            return NoUsableRows(
                f"No row of {name} has a target: an assistant's turn, or a label other than -100 after the first."
            )
        return NoUsableRows(f"{name} has no rows.", "Check that it is the right file, and complete.")


def _parts_of(example: Prepared) -> list[Rendered | BadRow]:
    return list(example.answers.values()) if isinstance(example, Preference) else [example]


def _texts_of(example: Prepared) -> list[str]:
    if isinstance(example, Preference):
        return [text for answer in example.answers.values() for text in _texts_of(answer)]
    if isinstance(example, Pair):
        return [example.prompt, example.completion]
    if isinstance(example, RenderedChat):
        return [piece.text for document in example.documents for piece in document]
    return [example.text] if isinstance(example, PlainText) and isinstance(example.text, str) else []


def _short_text(example: Prepared) -> str:
    """Returns a plain text that is short enough to tokenize in a batch, and otherwise an empty string."""
    if isinstance(example, PlainText) and isinstance(example.text, str) and len(example.text) <= PIECE:
        return example.text
    return ""


def _size_of(row: _ReadRow) -> int:
    if isinstance(row.example, Tokens):
        return len(row.example.input_ids)
    embedded = (image.source for image in images_of(row.origin.example) if isinstance(image.source, bytes))
    return sum(map(len, [*_texts_of(row.example), *embedded]))


def _is_full(batch: list[_ReadRow], size: int) -> bool:
    last = batch[-1].example
    is_still_being_read = isinstance(last, PlainText) and not isinstance(last.text, str)
    return len(batch) == BATCH_ROWS or size > BATCH_CHARACTERS or is_still_being_read
