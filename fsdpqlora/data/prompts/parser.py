"""Parses any row into a prompt in a run's own prompt format, whether or not the row has an answer."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fsdpqlora.config.types import listed
from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.chat.prompt_formats import USER_TURNS, format_prompt
from fsdpqlora.data.columns.paths import ABSENT, cell_at
from fsdpqlora.data.encode import Encoder
from fsdpqlora.data.formats.examples import NO_ANSWER, Example, Pair, PlainText, Preference, Supervised
from fsdpqlora.data.formats.parse_row import ExampleParser, ParserState
from fsdpqlora.data.prompts.tokens import response_marker
from fsdpqlora.data.readers.resolve import DataSource
from fsdpqlora.data.readers.rows import BadColumn, BadRow, Row
from fsdpqlora.data.stats import DataStats
from fsdpqlora.errors import UserError

PROMPT_FLAGS = ("text_column", "prompt_column", "prompt_template")
ANSWER_FLAGS = [f"{part}_{way}" for part in ("completion", "chosen", "rejected") for way in ("column", "template")]
ANSWER_FLAGS += ["candidate_columns", "winner_column", "winner_values"]
SENTENCE = re.compile(r"\s.*\s|[?!.\u3002\uff01\uff1f]$")  # three words, or a mark that ends a sentence
RETRIED_REASONS = ("missing column", "unknown columns", "unnamed columns", "labelled columns", "blank answer")


@dataclass(frozen=True)
class AskingEncoder(Encoder):
    formats: Collection[str] = ()  # the prompt formats that the run was trained on
    style: str | None = None  # the format to put every prompt in
    explicit: Collection[str] = ()  # the flags on the command line, which the parser must not relax

    def parser(self, source: DataSource, stats: DataStats) -> ExampleParser:
        return AskingParser(self, source.rows.format, stats.note)


class AskingParser(ExampleParser):
    """Parses a row with the run's column flags, then with fewer flags and its column names, then as a bare prompt."""

    is_for_training = False
    retried_reasons: tuple[str, ...] = RETRIED_REASONS

    def __init__(
        self,
        encoder: AskingEncoder,
        preset: str | None,
        note: Callable[[str], None],
        state: ParserState | None = None,
    ) -> None:
        config = encoder.config
        self._run_style = encoder.style
        trained_on_text = "text" in encoder.formats or "tokenized" in encoder.formats
        self._accepts_text = trained_on_text or "text_column" in encoder.explicit
        column_flags = [flag for flag in encoder.explicit if flag.endswith("_column")]
        self._explicit_columns = [name for flag in column_flags for name in listed(getattr(config, flag))]
        preset = preset or (self._run_style if self._run_style in ("question", "guanaco") else None)
        super().__init__(config, encoder.tokenizer, preset, note)
        self.state = state or self.state

        def parser(changes: Row) -> ExampleParser:
            other = ExampleParser(replace(config, **changes), encoder.tokenizer, None, note)
            other.state = self.state
            return other

        def unset(flags: Collection[str]) -> Row:
            return {} if set(flags) & set(encoder.explicit) else dict.fromkeys(flags)

        no_prompt = unset(PROMPT_FLAGS)
        no_answer = unset(ANSWER_FLAGS)
        chosen_alone = {"completion_column": config.chosen_column} if config.chosen_column and no_answer else {}
        relaxed = no_answer | chosen_alone, no_prompt, no_answer, no_prompt | no_answer
        self._answer_parsers = list(map(parser, relaxed))
        asking = dict.fromkeys(ANSWER_FLAGS) | {"completion_column": NO_ANSWER, "text_column": None}
        prompts = [{"prompt_column": config.prompt_column or config.text_column}, no_prompt]
        prompts += [no_prompt | {"prompt_column": "text"}] if no_prompt else []
        self._prompt_parsers = [parser(asking | prompt) for prompt in prompts]
        self._chat_parser = None
        if self._run_style in USER_TURNS and config.prompt_format != "chat":
            chat_encoder = replace(encoder, config=replace(config, prompt_format="chat"))
            self._chat_parser = AskingParser(chat_encoder, None, note, self.state)

    def example(self, row: Any) -> Example:
        try:
            example = self._parse_with_fallbacks(row)
        except UserError:  # the run's format refuses a chat, so parse it as a chat and convert it afterwards
            if not self._chat_parser:
                raise
            return self._chat_parser.example(row)
        self._check_for_a_header(row)
        if isinstance(example, Pair) and example.completion.endswith(NO_ANSWER):
            return replace(example, completion="")
        return example

    def is_header(self, cells: list[str]) -> bool:
        """Also takes the header of prompts alone, so that a title above it is skipped."""
        with_an_answer = [*cells, NO_ANSWER]
        return super().is_header(cells) or any(each.is_header(with_an_answer) for each in self._prompt_parsers)

    def prompt_and_answer(self, example: Example) -> tuple[str, str]:
        prompt, answer = super().prompt_and_answer(example)
        return prompt, answer.removesuffix(NO_ANSWER)

    def _check_for_a_header(self, row: Any) -> None:
        """Any name can head a column of prompts alone, so a table without a header would lose its first row."""
        parts = self.state.shape.parts
        column = parts.get("prompt")
        if not column or parts.get("completion") != NO_ANSWER or self._config.prompt_column == column:
            return
        if SENTENCE.search(column.strip()) or any(str(name).strip().isdigit() for name in row):
            raise BadColumn(
                f"the table seems to have no header, because {column!r} would name its prompts. Name its columns with "
                "--column_names, or pass that name as --prompt_column."
            )

    def _parse_with_fallbacks(self, row: Any) -> Example:
        row = {"text": row} if isinstance(row, str) else row
        try:
            return self._parse(row)
        except BadRow as problem:
            if problem.reason not in self.retried_reasons or not isinstance(row, dict):
                raise
            if any(cell_at(row, name) is ABSENT for name in self._explicit_columns):
                raise
            with suppress(BadRow):
                return self._parse_relaxed(row, may_have_an_answer=problem.reason != "blank answer")
            raise

    def _parse(self, row: Any) -> Example:
        return self._in_run_format(super().example(row))

    def _parse_relaxed(self, row: Row, may_have_an_answer: bool) -> Example:
        attempts = [(parser, row) for parser in self._answer_parsers] if may_have_an_answer else []
        attempts += [(parser, row | {NO_ANSWER: NO_ANSWER}) for parser in self._prompt_parsers]
        for parser, filled in attempts:
            with suppress(BadRow):
                return self._in_run_format(parser.example(filled))
        raise BadRow("unknown columns", "none of its columns is a prompt.")

    def _in_run_format(self, example: Example) -> Example:
        if isinstance(example, Preference):
            return Preference({side: self._answer_in_run_format(each) for side, each in example.answers.items()})
        return self._answer_in_run_format(example)

    def _answer_in_run_format(self, example: Supervised) -> Supervised:
        if isinstance(example, PlainText) and not self._accepts_text:
            raise BadRow("unknown columns", "it is a text, and the run was trained on answers to prompts.")
        if isinstance(example, Chat) and example.messages:
            example = _with_last_answer(example)
        if self._run_style not in USER_TURNS:
            return example
        if isinstance(example, Chat) and example.messages:
            *earlier, last = example.messages
            return Pair(self._run_style, self._prompt(self._run_style, earlier), last["content"])
        if isinstance(example, Pair) and example.format != self._run_style:
            asked = [{"role": "user", "content": example.prompt}]
            return Pair(self._run_style, self._prompt(self._run_style, asked), example.completion)
        return example

    def _prompt(self, style: str, messages: list[Row]) -> str:
        return format_prompt(style, messages, self._tokenizer.eos_token, response_marker(self._config, self._tokenizer))


def _with_last_answer(chat: Chat) -> Chat:
    """Returns the chat, ending with the NO_ANSWER placeholder if its last answer is missing or blank."""
    messages = list(chat.messages)
    while messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        if messages[-1]["content"].strip() not in ("", NO_ANSWER):
            break
        messages.pop()
    if messages and messages[-1]["role"] == "assistant":
        return chat
    return replace(chat, messages=[*messages, {"role": "assistant", "content": NO_ANSWER}])
