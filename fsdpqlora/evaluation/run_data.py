"""Opens a run's training data again, and makes sure that it is what the run had."""

from copy import copy
from dataclasses import replace
from typing import Any

from fsdpqlora.config.flags import DEFAULT_CONTEXT_LENGTH, RESULT_FLAGS, Config, EvaluationFlags, flags_without_effect
from fsdpqlora.config.sections import DataConfig, section
from fsdpqlora.data.dataset import TrainingData, open_data
from fsdpqlora.data.encode import Encoder
from fsdpqlora.data.readers.rows import Row
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.weights.stop_tokens import stop_tokens


def recorded_flags(run: TrainedRun) -> dict[str, Any]:
    """Returns the flags that the run's data was read by. The run's tokenizer has the template that it trained."""
    saved = vars(run.record.config)
    flags = {
        flag: saved[flag] for flag in (*RESULT_FLAGS, *EvaluationFlags.__annotations__, "on_bad_rows", "check_columns")
    }
    return flags | {"chat_template": None, "packing": False, "test_split": None, "eval_steps": None}


def config_of(recorded: Row, typed: Row) -> DataConfig:
    """Drops the recorded flags that have no effect any more."""
    flags = recorded | typed
    dropped = flags_without_effect(flags).keys() - typed.keys()
    return section(DataConfig, Config(**{flag: flags[flag] for flag in flags.keys() - dropped}))


def encoder_of(run: TrainedRun, config: DataConfig) -> Encoder:
    pretrained = run.spec.pretrained
    context_length = run.record.config.context_length or DEFAULT_CONTEXT_LENGTH
    stops = stop_tokens([], pretrained.files)
    return Encoder(config, pretrained.tokenizer, context_length, pretrained.vocab_size, stops)


def training_config(run: TrainedRun, typed: Row) -> DataConfig:
    flags = recorded_flags(run) | {"eval_dataset": None, "eval_split": None}
    if run.record.prompt_formats == ["alpaca"] and not flags["init_adapter"]:
        flags["prompt_format"] = "alpaca"  # the record says what auto came to, whatever template the run has saved
    return config_of(flags, typed)


def open_training_data(run: TrainedRun, config: DataConfig) -> TrainingData | None:
    """Returns None if the data no longer gives the run's tokens. Of a stream, only the start is read."""
    encoder = encoder_of(run, config)
    if "plain" in run.record.prompt_formats:  # the model had no template, and the run has saved its headings as one
        encoder = replace(encoder, tokenizer=copy(encoder.tokenizer))
        encoder.tokenizer.chat_template = None
    data = open_data(encoder, counts_a_stream=False)
    # Which examples are trained and which are held out does not depend on how later epochs repeat them.
    known = data.training.fingerprint, data.training.first_epoch_fingerprint
    return data if run.record.data_fingerprint in known else None
