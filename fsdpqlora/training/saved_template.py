"""Decides which chat template a second stage trains with, and which one a run saves with its result."""

from pathlib import Path
from typing import NamedTuple

from fsdpqlora.config.sections import DataConfig, ModelConfig
from fsdpqlora.data.chat.chat_template import TemplateSource, read_template
from fsdpqlora.data.chat.prompt_formats import is_prompt_format, prompt_format_of
from fsdpqlora.data.dataset import CHAT_FORMATS, FORMAT_PRIORITY, TrainingData
from fsdpqlora.errors import UserError, first_line
from fsdpqlora.runs.first_stage import keeps_template
from fsdpqlora.runs.record import RunRecord, read_record
from fsdpqlora.runs.resume import ResumeState
from fsdpqlora.system.logging import log


class FirstStage(NamedTuple):
    template: TemplateSource
    record: RunRecord | None  # None for an adapter from elsewhere


class SavedTemplate(NamedTuple):
    source: TemplateSource | None  # None keeps the model's own template
    formats: list[str]  # the prompt formats of both stages
    end_tokens: list[int]  # of both stages. The first token ends the saved template's answers


def find_first_stage(config: ModelConfig, data: DataConfig, resume: ResumeState | None) -> FirstStage | None:
    """Returns the template of `--init_adapter`, if it applies. If the adapter is gone, a checkpoint supplies it."""
    if not config.init_adapter:
        return None
    adapter = Path(config.init_adapter).expanduser()
    checkpoint = resume.checkpoints[-1] if resume and resume.checkpoints else None
    if not (folder := adapter if adapter.is_dir() else checkpoint):
        return None
    record = read_record(folder)
    if config.tokenizer_name not in (None, record and record.config.tokenizer_name):
        return None
    try:
        template = read_template(folder)
    except (OSError, ValueError) as error:
        raise UserError(f"The chat template in {folder} cannot be read ({first_line(error)}).") from None
    # A flag that asks for chats gets the base model's template instead of a prompt format.
    if not template or (is_prompt_format(template) and not keeps_template(data)):
        return None
    return FirstStage(template, record)


def template_to_save(data: TrainingData, first: FirstStage | None) -> SavedTemplate:
    """Returns the first stage's template if the flags keep it and its kwargs, and otherwise this run's template."""
    config = data.encoder.config
    own = SavedTemplate(data.trained_template(), data.formats, data.end_tokens())
    if not first or not keeps_template(config):
        return own
    if first.record:
        is_same_mode = config.chat_template_kwargs == first.record.config.chat_template_kwargs
        if not (first.record.has_own_template and is_same_mode):  # no template means no prompts were trained
            return own
    elif CHAT_FORMATS & set(data.formats):  # an adapter from elsewhere does not record its template kwargs
        return own
    prompt_format = prompt_format_of(first.template)
    saved_format = prompt_format.name if prompt_format else "chat"
    if others := sorted(set(data.formats) & set(FORMAT_PRIORITY) - {saved_format}):
        log.warning(
            f"Some examples are trained as {' and '.join(others)}, but the result keeps --init_adapter's template. "
            "--prompt_format chat trains examples through a chat template."
        )
    encoder = data.encoder
    stops = [] if prompt_format else encoder.tokenizer.convert_tokens_to_ids(encoder.answers.stops)
    end_tokens = dict.fromkeys([*(first.record.end_tokens if first.record else stops), *own.end_tokens])
    return SavedTemplate(first.template, sorted({*data.formats, saved_format}), list(end_tokens))
