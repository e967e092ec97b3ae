"""Turns a source's rows into documents that fit the context, and counts what becomes of each row."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..config import Config
from ..errors import UserError
from .chats import REASONING_KEYS, Chat
from .formats import Formats, Prose, Text, Tokens
from .rows import IGNORED, BadRow, check_text, is_empty
from .sources import DummyRows, Source
from .summary import Summary
from .templates import Template, choose_template
from .tokenizing import PIECE, Tokenizing
from .turns import TurnFinder, Written

BATCH_ROWS, BATCH_CHARACTERS = 1024, 2**20
THINK_TAGS = re.compile("</?think>")

Ready = Text | Prose | Written | Tokens | BadRow


class Document(NamedTuple):
    """Has at least one target."""

    tokens: np.ndarray  # int32 pairs of an id and its label: unshifted, and IGNORED at the first, which none predicts
    offset: int  # the tokens before it in its source

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.tokens[:, 1] != IGNORED))


@dataclass(frozen=True)
class Encoder:
    config: Config
    tokenizer: Any
    context_length: int
    vocabulary: int

    @cached_property
    def tokenizing(self) -> Tokenizing:
        return Tokenizing(self.tokenizer)

    @cached_property
    def template(self) -> Template:
        start = self.tokenizing.start
        return choose_template(self.config, self.tokenizer, self.tokenizer.decode(start))

    @cached_property
    def turns(self) -> TurnFinder:
        try:
            return TurnFinder(self.template)
        except BadRow as problem:
            raise UserError(f"On a short trial chat, {problem} Give another --chat_template.") from None

    def documents(
        self, source: Source, summary: Summary, advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[Document]:
        """Counts into `summary` as it goes. `advance` is told of the progress, in the units of the source's size."""
        yield from islice(self._documents(source, summary, advance), source.samples)
        if not summary.rows:
            raise UserError(self._why_nothing_is_left(source.name, summary))

    def _documents(self, source: Source, summary: Summary, advance: Callable[[int], None]) -> Iterator[Document]:
        for batch in _batches(islice(self._examples(source, summary, advance), source.samples)):
            for (place, _), encoded in zip(batch, self._tokenized([example for _, example in batch]), strict=True):
                try:
                    if isinstance(encoded, BadRow):
                        raise encoded
                    for tokens in encoded:
                        if document := self._cut(tokens, summary):
                            yield document
                except BadRow as problem:
                    self._skip(place, problem, summary)

    def _examples(
        self, source: Source, summary: Summary, advance: Callable[[int], None]
    ) -> Iterator[tuple[str, Ready]]:
        def warn(warning: str) -> None:
            summary.warnings[warning] += 1

        formats, rows = Formats(self.config, source.rows.format, summary.note), source.rows
        if isinstance(rows, DummyRows):
            rows = replace(rows, length=self.context_length, vocabulary=self.vocabulary)
        for place, row in rows.read(formats.flags.is_header, warn, advance):
            if isinstance(row, BadRow):
                yield place, row
            elif not is_empty(row) and not (isinstance(row, dict) and all(map(is_empty, row.values()))):
                try:
                    example = formats.example(row)
                    if len(formats.unused) > len(summary.unused_columns):
                        summary.unused_columns = sorted(formats.unused)
                    ready = self._written(example, summary) if isinstance(example, Chat) else example
                    check_text(_text_of(ready))
                    yield place, ready
                except BadRow as problem:
                    yield place, problem

    def _written(self, chat: Chat, summary: Summary) -> Written | Tokens:
        if not chat.messages:
            return Tokens("empty", [], [])
        if self.template.format == "plain" and self.config.prompt_format != "plain":
            summary.note(
                "The model has no chat template, so turns go under plain headings. --chat_template gives it one"
            )
        is_all_trained = self.config.train_on == "all_but_prompts" and not chat.has_prompt
        written = self.turns.write(chat := self.template.adapt(chat, summary.note))
        turns = [(index, turn) for index, turn in written.turns.items() if index not in chat.untrained]
        turns = turns[-1:] if self.config.train_on == "last_turn" else turns
        for index, turn in turns:
            said = (
                part
                for key in ("content", *REASONING_KEYS)
                for part in THINK_TAGS.split(chat.messages[index].get(key, ""))
            )
            text, called = (
                written.text[turn.start : turn.stop],
                Counter(call["function"]["name"] for call in chat.messages[index].get("tool_calls", ())),
            )
            if not all(part.strip() in text for part in said) or any(
                text.count(name) < called[name] for name in called
            ):
                summary.warnings[
                    "The chat template leaves out some of what the assistant wrote, as many do with the reasoning of "
                    "earlier turns. That is not trained. `fsdpqlora data` shows what is."
                ] += 1
        return replace(written, turns={0: range(len(written.text))} if is_all_trained else dict(turns))

    def _tokenized(self, batch: list[Ready]) -> Iterator[Iterable[Tokens] | BadRow]:
        if not all(isinstance(each, Tokens | BadRow) for each in batch):
            pairs = self.tokenizing.pairs([each for each in batch if isinstance(each, Text)])
            chats = self.tokenizing.chats([each for each in batch if isinstance(each, Written)])
            texts = iter(self.tokenizing.short_texts([_text_of(each) for each in batch if _is_short_prose(each)]))
        for each in batch:
            if isinstance(each, Prose):
                parts = [each.text] if isinstance(each.text, str) else each.text
                yield self._windows([next(texts)] if _is_short_prose(each) else self.tokenizing.long_text(parts))
            elif isinstance(each, Text | Written):
                yield [next(pairs if isinstance(each, Text) else chats)]
            else:
                yield each if isinstance(each, BadRow) else [each]

    def _windows(self, pieces: Iterable[list[int]]) -> Iterator[Tokens]:
        """A later window has the start token and the token before it as context, so every token is a target once."""
        length, held = self.context_length, list[int]()
        start = self.tokenizing.start if length > len(self.tokenizing.start) + 1 else []
        lead: list[int] = []
        for piece in pieces:
            held, at = held + piece, 0
            while len(held) - at > (room := max(1, length - len(lead))):
                yield Tokens("text", lead + (window := held[at : at + room]), [IGNORED] * len(lead) + window)
                lead, at = [*start, window[-1]], at + room
            held = held[at:]
        yield Tokens("text", lead + held, [IGNORED] * len(lead) + held)

    def _cut(self, tokens: Tokens, summary: Summary) -> Document | None:
        ids, length = tokens.input_ids, self.context_length
        labels = ids if self.config.train_on == "all" and tokens.format != "text" else tokens.labels
        self._check_vocabulary(ids, labels)
        kept, lost = [IGNORED, *labels[1:length]], labels[max(1, length) :]
        targets, lost_targets = (len(part) - part.count(IGNORED) for part in (kept, lost))
        summary.lost_targets += lost_targets
        summary.truncated += bool(targets and lost)
        if ids:
            summary.lengths[str(2 ** (len(ids) - 1).bit_length())] += 1
        if not targets:
            summary.skipped["empty" if not ids else "cut before its targets" if lost_targets else "no targets"] += 1
            return None
        document = Document(np.array([ids[:length], kept], dtype=np.int32).T, summary.tokens)
        summary.rows += 1
        summary.formats[tokens.format] += 1
        summary.tokens += len(kept)
        summary.target_tokens += targets
        summary.longest = max(summary.longest, len(kept))
        return document

    def _check_vocabulary(self, ids: list[int], labels: list[int]) -> None:
        """On a GPU an id out of range is a device-side assertion that names nothing."""
        used = {*ids, *(set(labels) - {IGNORED})}
        for token in (min(used, default=0), max(used, default=0)):
            if not 0 <= token < self.vocabulary:
                raise BadRow(
                    "outside the vocabulary",
                    f"token {token} is outside the model's vocabulary of {self.vocabulary}. "
                    "Use the tokenizer that belongs to this model.",
                )

    def _skip(self, place: str, problem: BadRow, summary: Summary) -> None:
        if self.config.on_bad_rows == "error":
            is_one_of_many = summary.rows or "column" not in problem.reason
            raise UserError(f"{place}: {problem}" + " --on_bad_rows skip leaves such rows out." * bool(is_one_of_many))
        summary.skipped[problem.reason] += 1
        summary.first_bad_row = summary.first_bad_row or f"{place}: {problem}"

    def _why_nothing_is_left(self, name: str, summary: Summary) -> str:
        if summary.lost_targets:
            return f"A --context_length of {self.context_length} cuts every row of {name} before its targets. Raise it."
        if summary.first_bad_row:
            return f"No row of {name} can be used. The first is at {summary.first_bad_row}"
        if summary.skipped.keys() - {"empty"}:
            return f"No row of {name} has a target: an assistant's turn, or a label other than -100 after the first."
        return f"{name} has no rows. Check that it is the right file, and whole."


def _text_of(example: Ready) -> str:
    if isinstance(example, Text):
        return example.prompt + example.completion
    return example.text if isinstance(example, Prose | Written) and isinstance(example.text, str) else ""


def _is_short_prose(example: Ready) -> bool:
    return isinstance(example, Prose) and isinstance(example.text, str) and len(example.text) <= PIECE


def _batches(examples: Iterator[tuple[str, Ready]]) -> Iterator[list[tuple[str, Ready]]]:
    batch, size = [], 0
    for place, example in examples:
        batch.append((place, example))
        size += len(example.input_ids if isinstance(example, Tokens) else _text_of(example))
        is_still_being_read = isinstance(example, Prose) and not isinstance(example.text, str)
        if len(batch) == BATCH_ROWS or size > BATCH_CHARACTERS or is_still_being_read:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
