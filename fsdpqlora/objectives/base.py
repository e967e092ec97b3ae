"""Defines what an objective provides. Every default here suits supervised data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor as Tensor

    from fsdpqlora.config.sections import ObjectiveConfig
    from fsdpqlora.data.batch import MicroBatch, Step
    from fsdpqlora.data.loader import Loader, StepRows
    from fsdpqlora.data.stats import DataStats
    from fsdpqlora.model.runner import ModelRunner
    from fsdpqlora.objectives.context import RunContext
else:
    Tensor = Any  # for the annotations of objectives, which cannot import torch


class Loss(NamedTuple):
    """Holds sums over one micro-batch. The step adds them up over micro-batches and ranks, and then divides."""

    total: Tensor
    metrics: dict[str, Tensor]  # every micro-batch has the same keys, even one without targets


class RolloutShape(NamedTuple):
    """Says how much an objective samples for each prompt."""

    answers: int
    max_new_tokens: int


class Objective(ABC):
    """An objective's loss is a sum, so a step's gradient does not depend on how the step is split."""

    examples: Literal["pairs", "labelled", "prompts"] | None = None  # what it trains on, if not on good answers
    defaults: ClassVar[dict[str, Any]] = {}  # one entry for each field of `ObjectiveConfig` that the objective takes
    adapter_lr = 2e-4  # the default learning rate for adapters
    weight_lr = 1e-5  # the default learning rate for the model's own weights
    long_run_steps = 256  # a shorter run gets higher rates
    max_lr_factor = 2.5  # the most by which they are higher
    min_rows_per_step = 1  # a lower bound for the default --rows_per_step
    max_rows_per_step = 2**20  # and an upper bound
    may_lower_likelihood = False  # whether a healthy run may make the good answers less likely
    uses_model_dropout = True
    temperature = 1.0  # of the log-probabilities that `loss` gets
    rollouts: RolloutShape | None = None
    keeps_initial_weights = False  # whether a copy of the trainable weights stays in RAM

    def __init__(self, flags: ObjectiveConfig) -> None:
        explicit = {flag: getattr(flags, flag) for flag in self.defaults if getattr(flags, flag) is not None}
        self.settings = self.defaults | explicit

    @abstractmethod
    def loss(self, logprobs: Tensor, batch: Any, step: Any) -> Loss:
        """Returns a micro-batch's sums from `logprobs` [targets]. `batch` and `step` come from `make_step`."""

    @abstractmethod
    def normalizer(self, step: Step) -> float:
        """Returns the number by which the sums of a whole step, over all ranks, are divided."""

    def means(self, sums: dict[str, float], normalizer: float) -> dict[str, float]:
        """Turns the sums of a step or of an evaluation into the metrics that are logged."""
        return {name: value / normalizer for name, value in sums.items()}

    @property
    def weighs_targets_equally(self) -> bool:
        """Returns whether every target token gets the same gradient, which saves a trainable head one matmul."""
        return False

    @property
    def files(self) -> tuple[str, ...]:
        """Returns the names of the files that the objective writes into the run's folder."""
        return ()

    def extra_forward_passes(self, epochs: int) -> float:
        """Returns the number of extra forward passes per training pass, for the planner."""
        return 0

    def check_data(self, stats: DataStats) -> None:
        """Warns about data that suits the objective badly."""

    def check_step_size(self, rows_per_step: int, packing: bool) -> None:
        """Refuses a step that the objective cannot train on."""

    def make_step(self, loader: Loader, rows: StepRows, split: str) -> list[Step]:
        """Returns each rank's part of a step. It runs on rank 0."""
        return loader.split_step(rows)

    def dummy_step(self, batches: list[MicroBatch[Any]]) -> Step:
        """Returns a step of dummy batches that `loss` accepts, for the dry run and the planner's trace."""
        from fsdpqlora.data.batch import Step

        return Step(batches, tokens=1, target_tokens=1, examples=1)

    def setup(self, run: RunContext) -> None:
        """Prepares for `run.steps` steps, before any checkpoint is loaded. A later call may ask for more steps."""

    def prepare(self, runner: ModelRunner, step: Any, check: Callable[[], None]) -> Step:
        """Returns the step with any step-wide values that the loss needs. It runs before the first micro-batch."""
        return step

    def evaluate(self, split: str) -> dict[str, float] | None:
        """Returns the metrics on "eval" or "test", or None if they are the means of `loss`."""
        return None
