"""Reads a table as one prompt for each row, in a run's own prompt format. Any answers in the table play no part."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from fsdpqlora.data.chat.fallbacks import adapt_chat
from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.dataset import CHAT_FORMATS
from fsdpqlora.data.document import IGNORED
from fsdpqlora.data.formats.examples import Example, Pair, PlainText, Preference, SkippedRow, Tokens
from fsdpqlora.data.readers.cells import check_text
from fsdpqlora.data.readers.rows import BadRow, Row, or_bad_row
from fsdpqlora.data.source_examples import SourceExamples
from fsdpqlora.data.stats import UNUSED, DataStats
from fsdpqlora.errors import UserError, counted, short_list
from fsdpqlora.evaluation.asking import RETRIED_REASONS, EvalPromptEncoder, EvalPromptParser
from fsdpqlora.evaluation.questions import prompt_style, reading_config, sources_of, with_prompt_files
from fsdpqlora.evaluation.run_data import encoder_of
from fsdpqlora.evaluation.source_rows import cells_of
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.prompts import encode_chat_prompt, encode_pair_prompt
from fsdpqlora.system.logging import log

NOT_ASKED = (UNUSED, "answer", "candidate", "chosen", "rejected", "label", "reasoning", "winner", "weight", "filter")


class PromptRow(NamedTuple):
    cells: Row
    prompt: list[int] | None  # None for a row that cannot be asked


def read_prompt_rows(run: TrainedRun, dataset: str, explicit: Row, system: str | None) -> list[PromptRow]:
    formats = run.record.prompt_formats
    style = prompt_style(formats, dataset, explicit)
    if system is not None and (style or explicit.get("prompt_format")) not in CHAT_FORMATS:
        raise UserError("With --dataset, --system is for a run on chats.", "Put its text into a --prompt_template.")
    # The filter that chose the training examples would drop rows that the user wants answered.
    config = replace(reading_config(run, dataset, explicit, style), filter=explicit.get("filter"))
    encoder = EvalPromptEncoder.like(encoder_of(run, config), formats=formats, style=style, explicit=list(explicit))
    (source,) = sources_of(config, has_dataset=True).evaluation
    stats = DataStats()
    parser = _PromptParser(encoder, source.rows.format, stats.note)
    limit = run.spec.pretrained.max_positions
    rows = []
    problems = []
    for row, (place, example, _) in SourceExamples(config, with_prompt_files(source), parser, stats).with_rows():
        prompt = example if isinstance(example, BadRow) else or_bad_row(_prompt_of, example, encoder, system, limit)
        if isinstance(prompt, BadRow):
            if config.on_bad_rows == "error" and prompt.reason != "empty":
                raise UserError(f"{place}: {prompt}", "--on_bad_rows skip leaves such rows without an answer.")
            problems.append(f"{place}: {prompt}")
        rows.append(PromptRow(cells_of(row), None if isinstance(prompt, BadRow) else prompt))
    roles = stats.roles_by_column()
    used = [column for column, role in roles.items() if role not in NOT_ASKED]
    others = f", and not from {short_list(roles.keys() - set(used), 8)}" if len(used) < len(roles) else ""
    log.info(f"{source.name}: {counted(len(rows), 'row')}. The prompts come from {short_list(used, 8)}{others}")
    for warning in stats.warnings:
        log.warning(warning)
    if len(problems) == len(rows):
        raise UserError(f"No row of {source.name} has a prompt.", *problems[:1])
    if problems:
        log.warning(f"{counted(len(problems), 'row')} cannot be asked, and will have no answer, such as {problems[0]}")
    return rows


class _PromptParser(EvalPromptParser):
    """Also asks the rows that training would skip because of their answers, such as ties."""

    uses_answers = False

    def example(self, row: Any) -> Example:
        try:
            example = super().example(row)
        except BadRow as problem:  # its message may be about the answer's column
            if problem.reason not in RETRIED_REASONS or self._explicit_columns or not isinstance(row, dict):
                raise
            columns = short_list(map(str, row), 8)
            raise BadRow(problem.reason, f"no prompt is found among {columns}. Pass --prompt_column.") from None
        if isinstance(example, SkippedRow) and isinstance(row, dict):
            shape = self.state.shape
            marks = {shape.parts[part]: True for part in ("verdict", "weight") if part in shape.parts}
            judged = {shape.parts.get("winner"), shape.parts.get("rejected")} if "winner" in shape.parts else set()
            with suppress(BadRow):
                unjudged = {column: cell for column, cell in row.items() if column not in judged} | marks
                example = self._parse_relaxed(unjudged, may_have_an_answer=True)
            self.state.shape = shape
        return example


def _prompt_of(example: Example, encoder: EvalPromptEncoder, system: str | None, limit: int | None) -> list[int]:
    if isinstance(example, Preference):
        example = next(iter(example.answers.values()))
    if isinstance(example, Tokens):
        labels = example.labels
        answers = (at for at in range(len(labels) - 1, 1, -1) if labels[at - 1] == IGNORED != labels[at])
        prompt = list(example.input_ids[: next(answers, None)])
    elif isinstance(example, Chat) and example.messages[:-1]:
        messages = example.messages[:-1]
        if system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        text = encoder.writer.prompt(adapt_chat(encoder.template, replace(example, messages=messages), log.debug))
        check_text(text)
        prompt = encode_chat_prompt(encoder.plain_tokenizing, text)
    elif isinstance(example, Pair | PlainText):
        text = example.prompt if isinstance(example, Pair) else "".join(example.text)
        check_text(text)
        prompt = encode_pair_prompt(encoder.plain_tokenizing, text, getattr(example, "format", "raw"))
    else:
        raise BadRow("empty", "it has no prompt.")
    if not all(0 <= token < encoder.vocab_size for token in prompt):
        raise BadRow("bad token", f"it has a token outside the model's vocabulary of {encoder.vocab_size:,}.")
    if limit and len(prompt) >= limit:
        raise BadRow("too long", f"its prompt has {len(prompt):,} tokens, and the model has {limit:,} positions.")
    return prompt
