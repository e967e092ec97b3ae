"""Counts the evaluation prompts that are also in a run's training data, because scores on them are inflated."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsdpqlora.data.readers.hub import HubRows
from fsdpqlora.data.readers.resolve import find_sources
from fsdpqlora.data.sampler import Sampler
from fsdpqlora.errors import UserError, counted
from fsdpqlora.evaluation.questions import Questions
from fsdpqlora.evaluation.run_data import open_training_data, training_config
from fsdpqlora.export.trained_run import TrainedRun, find_starting_adapter
from fsdpqlora.runs.record import read_record
from fsdpqlora.system.logging import quiet_below


class TrainedPrompts(NamedTuple):
    found: int | None  # None if no training data could be read
    of: int  # the number of distinct prompts. A chat counts by its first prompt, and a plain text counts once
    is_complete: bool  # all of the training data was read

    def in_words(self, name: str, noun: str) -> str:
        evaluated = counted(self.of, f"distinct {noun}")
        if self.found is None:
            return f"The training data of {name} is missing or has changed, so it was not searched for these {noun}s."
        searched = "The training data" if self.is_complete else "The part that was searched of the training data"
        if not self.found:
            return f"{searched} of {name} has none of the {evaluated}."
        return f"{searched} of {name} has {self.found:,} of the {evaluated}, so unseen {noun}s may score worse."


def count_trained_prompts(run: TrainedRun, questions: Questions) -> TrainedPrompts:
    """Searches the run's data, and the data of the earlier runs that it continues through `--init_adapter`."""
    with quiet_below(logging.ERROR):  # training has already shown the warnings about this data
        stages = list(_data_of_each_stage(run))
    keys = np.array(sorted(questions.prompt_keys), np.int64)
    read = [stage for stage in stages if stage]
    if not read:
        return TrainedPrompts(None, len(keys), False)
    found = np.isin(keys, np.concatenate([stage.prompt_keys() for stage in read]))
    return TrainedPrompts(int(found.sum()), len(keys), all(stage and stage.is_counted for stage in stages))


def _data_of_each_stage(run: TrainedRun, later: tuple[Path, ...] = ()) -> Iterator[Sampler | None]:
    """Yields None for a stage whose data is gone or has changed."""
    yield _training_data(run)
    if not run.record.config.init_adapter:
        return
    folder = find_starting_adapter(run.record)
    if not folder or folder.resolve() in later:
        yield None
    elif read_record(folder):  # an adapter from elsewhere counts as part of the base model
        try:
            files = run.spec.pretrained.files
            base = None if files.commit else files.name  # a local model may have moved since the earlier stage
            first = TrainedRun.open(str(folder.absolute()), base, run.spec.config.trust_remote_code)
        except UserError:
            yield None
        else:
            yield from _data_of_each_stage(first, (*later, folder.resolve()))


def _training_data(run: TrainedRun) -> Sampler | None:
    try:
        config = training_config(run, {})
        is_a_pushed_copy = not run.record.ranks
        if is_a_pushed_copy and any(isinstance(source.rows, HubRows) for source in find_sources(config).training):
            return None  # the count is not worth downloading someone else's training set
        data = open_training_data(run, config)
    except UserError:
        return None
    return data.training if data else None
