"""Reads a table as one prompt for each row, in a run's own prompt format. Any answers in the table play no part."""

from dataclasses import replace
from typing import NamedTuple

from fsdpqlora.data.dataset import CHAT_FORMATS
from fsdpqlora.data.formats.examples import Example
from fsdpqlora.data.formats.place_images import images_of
from fsdpqlora.data.images.image import Image
from fsdpqlora.data.prompts.encoder import PromptEncoder
from fsdpqlora.data.prompts.source_rows import cells_of
from fsdpqlora.data.prompts.text_files import with_prompt_files
from fsdpqlora.data.readers.rows import BadRow, Row, or_bad_row
from fsdpqlora.data.source_examples import SourceExamples
from fsdpqlora.data.stats import UNUSED, DataStats
from fsdpqlora.errors import UserError, counted, short_list
from fsdpqlora.evaluation.questions import prompt_style, reading_config, sources_of
from fsdpqlora.evaluation.run_data import prompt_encoder_of
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.system.logging import log

NOT_ASKED = (UNUSED, "answer", "candidate", "chosen", "rejected", "label", "reasoning", "winner", "weight", "filter")


class PromptRow(NamedTuple):
    cells: Row
    prompt: list[int] | None  # None for a row that cannot be asked
    images: tuple[Image, ...]


def read_prompt_rows(run: TrainedRun, dataset: str, explicit: Row, system: str | None) -> list[PromptRow]:
    formats = run.record.prompt_formats
    style = prompt_style(formats, dataset, explicit)
    if system is not None and (style or explicit.get("prompt_format")) not in CHAT_FORMATS:
        raise UserError("With --dataset, --system is for a run on chats.", "Put its text into a --prompt_template.")
    # The filter that chose the training examples would drop rows that the user wants answered.
    config = replace(reading_config(run, dataset, explicit, style), filter=explicit.get("filter"))
    encoder = prompt_encoder_of(run, config, style, explicit)
    (source,) = sources_of(config, has_dataset=True).evaluation
    stats = DataStats()
    parser = encoder.parser(source, stats)
    limit = run.spec.pretrained.max_positions
    rows = []
    problems = []
    examples = SourceExamples(config, with_prompt_files(source), parser, stats, encoder.image_processor)
    for row, (place, example, _) in examples.with_rows():
        prompt = example if isinstance(example, BadRow) else or_bad_row(_prompt_of, example, encoder, system, limit)
        if isinstance(prompt, BadRow):
            if config.on_bad_rows == "error" and prompt.reason != "empty":
                raise UserError(f"{place}: {prompt}", "--on_bad_rows skip leaves such rows without an answer.")
            problems.append(f"{place}: {prompt}")
        rows.append(PromptRow(cells_of(row), None if isinstance(prompt, BadRow) else prompt, tuple(images_of(example))))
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


def _prompt_of(example: Example, encoder: PromptEncoder, system: str | None, limit: int | None) -> list[int]:
    prompt = list(encoder.prompt_of(example, DataStats(), system).input_ids)
    if limit and len(prompt) >= limit:
        raise BadRow("too long", f"its prompt has {len(prompt):,} tokens, and the model has {limit:,} positions.")
    return prompt
