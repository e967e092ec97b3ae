"""Holds what all preference objectives share: batches that know their answers, and the reference model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from fsdpqlora.data.batch import Array, MicroBatch, Step, collate
from fsdpqlora.data.document import Document, Side, hash64
from fsdpqlora.objectives.base import Objective, Tensor
from fsdpqlora.runs.file_names import REFERENCE

if TYPE_CHECKING:
    from fsdpqlora.data.loader import Loader, StepRows
    from fsdpqlora.model.runner import ModelRunner
    from fsdpqlora.objectives.context import RunContext
    from fsdpqlora.objectives.reference import ReferenceTable


@dataclass(frozen=True, kw_only=True)
class AnswerBatch(MicroBatch[Array]):
    """Groups the targets by answer. A pair is its chosen answer and then its rejected answer."""

    answer_keys: tuple[int, ...]  # hashes that look up the reference log-probabilities
    answer_lengths: Array  # [answers]
    is_chosen: Array  # [answers]
    ref_logprobs: Array  # [answers], zeros for an objective without a reference


class PreferenceObjective(Objective):
    adapter_lr = 5e-5
    weight_lr = 1e-6
    may_lower_likelihood = True
    uses_model_dropout = False  # dropout noise would drown the difference between two answers
    step_type: type[Step] = Step
    needs_reference = False
    same_answers_each_epoch = True  # if so, the reference pass covers only the first epoch
    reference: ReferenceTable | None = None  # on rank 0, after `setup`

    def normalizer(self, step: Step) -> float:
        return step.examples

    @property
    def files(self) -> tuple[str, ...]:
        return (REFERENCE,) if self.needs_reference else ()

    def extra_forward_passes(self, epochs: int) -> float:
        return 1 / epochs if self.needs_reference else 0

    def collate(self, documents: list[Document], salt: int, shares_prefixes: bool) -> AnswerBatch[np.ndarray]:
        """Returns a micro-batch. An answer may consist of several sequences."""
        counts = []
        keys = []
        is_chosen = []
        for document in documents:
            for side, group in groupby(document.sequences(), key=lambda sequence: sequence.side):
                if side != Side.NONE:  # a filler has no answer
                    sequences = list(group)
                    counts.append(sum(each.targets for each in sequences))
                    keys.append(hash64(b"".join(each.tokens.tobytes() for each in sequences)))
                    is_chosen.append(side == Side.CHOSEN)
        return _with_answers(collate(documents, salt, shares_prefixes), counts, keys, is_chosen)

    def split_step(self, loader: Loader, rows: StepRows) -> list[Any]:
        """Returns each rank's part of a step, without the reference log-probabilities."""
        return loader.split_step(rows, self.collate)

    def scored_batches(self, step: Any) -> list[AnswerBatch[np.ndarray]]:
        """Returns all the batches of a step that need reference log-probabilities."""
        return step.micro_batches

    def make_step(self, loader: Loader, rows: StepRows, split: str) -> list[Step]:
        steps = self.split_step(loader, rows)
        if self.reference:
            for batch in (batch for step in steps for batch in self.scored_batches(step)):
                batch.ref_logprobs[:] = self.reference.look_up(split, batch.answer_keys)
        return steps

    def dummy_step(self, batches: list[MicroBatch[Any]]) -> Step:
        def as_a_pair(batch: MicroBatch[np.ndarray]) -> AnswerBatch[np.ndarray]:
            half = len(batch.targets) // 2
            return _with_answers(batch, [len(batch.targets) - half, half], [0, 0], [True, False])

        return self.step_type(list(map(as_a_pair, batches)), tokens=1, target_tokens=1, examples=1)

    def setup(self, run: RunContext) -> None:
        if self.needs_reference:
            from fsdpqlora.objectives.reference_pass import ReferencePass

            self.reference = ReferencePass(self, run).run()

    def answer_logprobs(
        self, runner: ModelRunner, batches: list[Any], check: Callable[[], None], exact: bool
    ) -> list[float]:
        """Returns the log-probability of each answer in these batches, without dropout or gradients."""
        sums = []
        with runner.evaluating(exact):
            for batch in batches:
                check()
                output, on_device = runner.forward(batch)
                sums.append(sum_by_answer(output.logprobs, on_device)[0])
        return [value for each in sums for value in each.tolist()]


def _with_answers(
    batch: MicroBatch[np.ndarray], counts: list[int], keys: list[int], is_chosen: list[bool]
) -> AnswerBatch[np.ndarray]:
    return AnswerBatch(
        **vars(replace(batch, target_counts=tuple(counts))),
        answer_keys=tuple(keys),
        answer_lengths=np.array(counts, np.float32),
        is_chosen=np.array(is_chosen, bool),
        ref_logprobs=np.zeros(len(counts), np.float32),
    )


def sum_by_answer(logprobs: Tensor, batch: MicroBatch[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns each answer's log-probability [answers], and the sum over any targets that are prompt tokens."""
    import torch

    counts = [*batch.target_counts, len(logprobs) - sum(batch.target_counts)]
    sums = torch.stack([part.sum() for part in logprobs.split(counts)])
    return sums[:-1], sums[-1]
