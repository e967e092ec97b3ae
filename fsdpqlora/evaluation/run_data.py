"""Opens a run's training data again, and checks that it has not changed."""

from copy import copy
from dataclasses import replace
from typing import Any

from fsdpqlora.config.defaults import MAX_CONTEXT_LENGTH
from fsdpqlora.config.flags import DEFAULT_CONTEXT_LENGTH, RESULT_FLAGS, Config, EvaluationFlags, flags_without_effect
from fsdpqlora.config.sections import DataConfig, section
from fsdpqlora.data.dataset import TrainingData, open_data
from fsdpqlora.data.encode import Encoder
from fsdpqlora.data.prompts.encoder import PromptEncoder, encoder_class
from fsdpqlora.data.readers.rows import Row
from fsdpqlora.export.trained_run import TrainedRun


def recorded_flags(run: TrainedRun) -> dict[str, Any]:
    """Returns the flags that read the run's data. The chat template is unset, because the run's tokenizer has it."""
    names = (*RESULT_FLAGS, *EvaluationFlags.__annotations__, "on_bad_rows", "check_columns")
    flags = {flag: getattr(run.record.config, flag) for flag in names}
    flags["fetch_images"] = False  # a run may be a stranger's, and must not make this machine ask for any address
    return flags | {"chat_template": None, "packing": False, "test_split": None, "eval_steps": None}


def config_of(recorded: Row, explicit: Row) -> DataConfig:
    """Returns the recorded flags with the explicit ones applied, dropping recorded flags that no longer have effect."""
    flags = recorded | explicit
    dropped = flags_without_effect(flags).keys() - explicit.keys()
    return section(DataConfig, Config(**{flag: flags[flag] for flag in flags.keys() - dropped}))


def encoder_of(run: TrainedRun, config: DataConfig) -> Encoder:
    pretrained = run.spec.pretrained
    context_length = run.record.config.context_length or DEFAULT_CONTEXT_LENGTH
    stops = pretrained.files.stop_tokens()
    return encoder_class(config)(
        config, pretrained.tokenizer, context_length, pretrained.vocab_size, stops, pretrained.image_processor
    )


def prompt_encoder_of(run: TrainedRun, config: DataConfig, style: str | None, explicit: Row) -> PromptEncoder:
    """Returns an encoder for new prompts, which may be as long as the model allows."""
    pretrained = run.spec.pretrained
    longest = (pretrained.max_positions or MAX_CONTEXT_LENGTH) - 1
    shape = (longest, pretrained.vocab_size, pretrained.files.stop_tokens(), pretrained.image_processor)
    return PromptEncoder(config, pretrained.tokenizer, *shape, run.record.prompt_formats, style, list(explicit))


def training_config(run: TrainedRun, explicit: Row) -> DataConfig:
    flags = recorded_flags(run) | {"eval_dataset": None, "eval_split": None}
    if run.record.prompt_formats == ["alpaca"] and not flags["init_adapter"]:
        flags["prompt_format"] = "alpaca"  # "auto" resolved to alpaca, whatever template the run has saved since
    return config_of(flags, explicit)


def open_training_data(run: TrainedRun, config: DataConfig) -> TrainingData | None:
    """Returns the data, or None if it no longer gives the run's tokens. Only the start of a stream is read."""
    encoder = encoder_of(run, config)
    if "plain" in run.record.prompt_formats:  # the base had no chat template, and the run saved its headings as one
        encoder = replace(encoder, tokenizer=copy(encoder.tokenizer))
        encoder.tokenizer.chat_template = None
    data = open_data(encoder, count_stream=False)
    # Which examples are trained and which are held out does not depend on how later epochs repeat them.
    known = data.training.fingerprint, data.training.first_epoch_fingerprint
    return data if run.record.data_fingerprint in known else None
