"""Gathers the parts of a run that an objective may use."""

from dataclasses import dataclass

from fsdpqlora.data.step_source import StepSource
from fsdpqlora.distributed.watchdog import Watchdog
from fsdpqlora.distributed.world import World
from fsdpqlora.generation.generator import Generator
from fsdpqlora.model.build import Model
from fsdpqlora.model.runner import ModelRunner
from fsdpqlora.objectives.grpo.rewards import Rewards
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.resume import ResumeState


@dataclass(kw_only=True)
class RunContext:
    model: Model
    runner: ModelRunner
    source: StepSource
    steps: int  # of the whole run
    steps_per_epoch: int | None  # None for a stream that was not counted
    held_out_steps: dict[str, int]  # for "eval" and "test", where the run has that data
    folder: RunFolder
    resume: ResumeState | None
    save_minutes: float
    watchdog: Watchdog
    world: World
    step: int  # the optimizer steps that are done
    generator: Generator | None  # for a run that generates between its steps
    rewards: Rewards | None  # only on rank 0
    max_tokens: int  # of a micro-batch, as planned. A shared prefix counts in each of its sequences
    max_sequences: int
