"""Turns rows into documents that hold a prompt alone, and carry their row for the rewards."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fsdpqlora.config.flags import is_non_default
from fsdpqlora.config.objectives import trains_on_prompts
from fsdpqlora.config.sections import DataConfig
from fsdpqlora.data.chat.fallbacks import adapt_chat
from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.document import IGNORED, Document, hash64
from fsdpqlora.data.encode import Advance, Encoder, Origin
from fsdpqlora.data.formats.examples import Example, Pair, PlainText, Preference, SkippedRow, Tokens
from fsdpqlora.data.formats.parse_row import ExampleParser
from fsdpqlora.data.formats.place_images import images_of
from fsdpqlora.data.images.image import images_in
from fsdpqlora.data.prompts.any_row import PromptParser, RewardPromptParser
from fsdpqlora.data.prompts.parser import ANSWER_FLAGS, PROMPT_FLAGS, AskingEncoder
from fsdpqlora.data.prompts.source_rows import source_rows
from fsdpqlora.data.prompts.text_files import with_prompt_files
from fsdpqlora.data.prompts.tokens import encode_chat_prompt, encode_pair_prompt
from fsdpqlora.data.readers.cells import as_json_text, check_text
from fsdpqlora.data.readers.resolve import DataSource, DummyRows
from fsdpqlora.data.readers.rows import BadRow, SourceRow
from fsdpqlora.data.source_examples import SourceExamples
from fsdpqlora.data.stats import DataStats


def encoder_class(config: DataConfig) -> type[Encoder]:
    return PromptEncoder if trains_on_prompts(config.objective) else Encoder


def row_of(document: Document) -> tuple[SourceRow, str | None]:
    """Returns the row that a prompt was made from, and its expected answer."""
    *row, expected = json.loads(document.row)
    return SourceRow(*row), expected


@dataclass(frozen=True)
class PromptEncoder(AskingEncoder):
    """Never cuts a prompt. One that is longer than the context is left out, and counts as one lost target."""

    def parser(self, source: DataSource, stats: DataStats) -> ExampleParser:
        config = replace(self.config, objective="sft")  # which keeps the good answer of preference data
        explicit = self.explicit
        if not self.formats:  # a new run has no recorded flags that could be relaxed
            explicit = [flag for flag in (*PROMPT_FLAGS, *ANSWER_FLAGS) if is_non_default(config, flag)]
        parser = RewardPromptParser if trains_on_prompts(self.config.objective) else PromptParser
        return parser(replace(self, config=config, explicit=explicit), source.rows.format, stats.note)

    def prompt_of(self, example: Example, stats: DataStats, system: str | None = None) -> Tokens:
        """Returns the tokens before the example's last answer."""
        if isinstance(example, Preference):
            example = next(iter(example.answers.values()))
        if isinstance(example, Tokens):
            labels = example.labels
            answers = (at for at in range(len(labels) - 1, 1, -1) if labels[at - 1] == IGNORED != labels[at])
            format, ids = example.format, list(example.input_ids[: next(answers, None)])
        elif isinstance(example, Chat) and example.messages[:-1]:
            messages = example.messages[:-1]
            if system is not None and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": system}, *messages]
            chat = adapt_chat(self.template, replace(example, messages=messages), stats.note)
            check_text(text := self.writer.prompt(chat))
            stats.count_modes([chat.kwargs])
            format, ids = self.template.format, encode_chat_prompt(self.tokenizing, text)
        elif isinstance(example, Pair | PlainText):
            check_text(text := example.prompt if isinstance(example, Pair) else "".join(example.text))
            format = getattr(example, "format", "raw")
            ids = encode_pair_prompt(self.tokenizing, text, format) if text.strip() else []
        else:
            format, ids = "", []
        if not ids:
            raise BadRow("empty", "it has no prompt.")
        if max(ids) >= self.vocab_size or (isinstance(example, Tokens) and min(ids) < 0):
            raise BadRow("bad token", f"it has a token outside the model's vocabulary of {self.vocab_size:,}.")
        return Tokens(format, ids, [IGNORED] * len(ids))

    def _rows(self, source: DataSource, stats: DataStats, advance: Advance) -> Iterator[tuple[Origin, list[Document]]]:
        if isinstance(source.rows, DummyRows):
            source = replace(source, rows=replace(source.rows, length=self.context_length, vocab_size=self.vocab_size))
        stats.objective = self.config.objective
        parser = self.parser(source, stats)
        examples = SourceExamples(self.config, with_prompt_files(source), parser, stats, self.image_processor)
        for row, (place, example, key) in examples.with_rows(advance):
            try:
                if isinstance(example, BadRow):
                    raise example
                if isinstance(example, SkippedRow):
                    stats.skipped[example.reason] += 1
                elif self._is_kept(prompt := self.prompt_of(example, stats), stats):
                    origin = Origin(place, row, example)
                    yield origin, [self._document(prompt, origin, self._expected(example, prompt, parser), key, stats)]
            except BadRow as problem:
                self._skip(place, problem, stats, has_good_rows=False)

    def _is_kept(self, prompt: Tokens, stats: DataStats) -> bool:
        length = len(prompt.input_ids)
        stats.count_length(length, np.array([length - 1]), self.context_length)
        stats.count_skipped("longer than --context_length", length > self.context_length)
        return length <= self.context_length

    def _expected(self, example: Example, prompt: Tokens, parser: ExampleParser) -> str | None:
        if not isinstance(example, Tokens):
            return parser.prompt_and_answer(example)[1].strip() or None
        answer = example.input_ids[len(prompt.input_ids) :]
        return self.tokenizer.decode(answer, skip_special_tokens=True) if answer and self.tokenizer else None

    def _document(
        self, prompt: Tokens, origin: Origin, expected: str | None, prompt_key: int | None, stats: DataStats
    ) -> Document:
        tokens = np.array([prompt.input_ids, prompt.labels], np.int32).T.copy()
        row = next(source_rows(origin, "last_turn"))
        key = hash64(tokens.tobytes() + json.dumps([row.columns, expected], default=str).encode())
        content = json.dumps([*row, expected], default=as_json_text).encode()
        images = images_in(prompt.input_ids, images_of(origin.example))
        document = Document(tokens, stats.tokens, key, (), prompt_key or hash64(tokens.tobytes()), content, images)
        stats.count_images(images)
        stats.rows += 1
        stats.formats[prompt.format] += 1
        stats.count_tokens(prompt.format, set(self.added_tokens.values()).intersection(prompt.input_ids))
        stats.tokens += len(tokens)
        stats.target_tokens += 1  # for the share that a short context loses
        stats.longest = stats.longest_sequence = max(stats.longest, len(tokens))
        return document
