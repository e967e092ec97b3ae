"""Trains on a user's `fsdpqlora.Objective`: `loss = sum of its losses / sum of its normalizers`, over a whole step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fsdpqlora.config.sections import ObjectiveConfig
from fsdpqlora.data.batch import MicroBatch, Step, collate
from fsdpqlora.data.document import Document
from fsdpqlora.errors import CodeFailed, UserError
from fsdpqlora.extensions.objective import Batch, Objective
from fsdpqlora.extensions.user_code import running
from fsdpqlora.objectives.base import Loss, Tensor
from fsdpqlora.objectives.sft import Sft

if TYPE_CHECKING:
    from fsdpqlora.distributed.world import World
    from fsdpqlora.model.runner import ModelRunner

LEAST_NORMALIZER = 1e-12  # for a step in which nothing has any weight, whose loss is then 0


@dataclass(frozen=True)
class NormalizedStep(Step):
    normalizer: float = 1


class Custom(Sft):
    may_lower_likelihood = True

    def __init__(self, own: Objective, tokenizer: Any, world: World) -> None:
        super().__init__(ObjectiveConfig())
        self._own = own
        self._name = type(own).__name__
        self._world = world
        self._failure: UserError | None = None
        with world.together(), running(f"{self._name}.setup"):
            own.setup(tokenizer)

    def prepare(self, runner: ModelRunner, step: Step, check: Callable[[], None]) -> Step:
        with self._world.together(CodeFailed):
            own = math.fsum(self._normalizer_of(self._batch_of(each)) for each in step.micro_batches)
        normalizer = math.fsum(self._world.all_gather_object(own))
        return NormalizedStep(**vars(step), normalizer=max(LEAST_NORMALIZER, normalizer))

    def normalizer(self, step: Step) -> float:
        return step.normalizer if isinstance(step, NormalizedStep) else step.target_tokens

    def loss(self, logprobs: Tensor, batch: MicroBatch[Tensor], step: Step) -> Loss:
        # The user's code is spared the planner's fake tensors, and a micro-batch without targets.
        if isinstance(step, NormalizedStep) and len(logprobs) and not self._failure:
            try:
                return Loss(self._loss_of(logprobs, self._batch_of(batch)), {})
            except UserError as error:  # the other ranks need this one in the backward pass, so `means` raises it
                self._failure = error
        return super().loss(logprobs, batch, step)

    def means(self, sums: dict[str, float], normalizer: float) -> dict[str, float]:
        with self._world.together(CodeFailed):
            if self._failure:
                raise self._failure
        return super().means(sums, normalizer)

    def describe(self, documents: list[Document]) -> dict[str, Any]:
        """Tries the loss on made-up log-probabilities. Its values identify it, whatever its code looks like."""
        import torch

        def measure(part: slice, seed: int = 0) -> list[float]:
            batch = self._batch_of(collate(documents[part], salt=0))
            first = sum(document.targets for document in documents[: part.start or 0])
            places = torch.arange(first, first + len(batch.targets), device=self._world.device)
            logprobs = (-0.001 - 30 * (places * 37 % 101 / 100) ** 4).requires_grad_()
            torch.manual_seed(seed)
            loss = self._loss_of(logprobs.clone(), batch)
            with running(f"The backward pass of {self._name}.loss"):
                loss.backward()
            if logprobs.grad is None:
                raise UserError(f"{self._name}.loss does not depend on `logprobs`.")
            return [loss.item(), (logprobs.grad * (1 + places % 7)).sum().item(), self._normalizer_of(batch)]

        whole = measure(slice(None))
        if not all(map(math.isfinite, whole)):
            raise UserError(f"{self._name}.loss or its gradient is not finite, for log-probabilities from -30 to 0.")
        if len(documents) > 1 and whole == measure(slice(None), seed=1):  # a random loss cannot be compared
            for method, total, *parts in zip(
                ("loss", "loss", "normalizer"), whole, measure(slice(1)), measure(slice(1, None)), strict=True
            ):
                if abs(total - sum(parts)) > 1e-3 * sum(map(abs, parts)) + 1e-6:
                    raise UserError(
                        f"{self._name}.{method} does not add up over sequences, so the run would depend on how its "
                        "steps are split.",
                        "Return a sum, or a value for each token or sequence, and not a mean. `normalizer` divides.",
                    )
        divisor = max(LEAST_NORMALIZER, whole[2])
        return {"name": self._name, "fingerprint": [whole[0] / divisor, whole[1] / divisor]}

    def _batch_of(self, batch: MicroBatch[Any]) -> Batch:
        import torch

        targets = torch.as_tensor(batch.targets, device=self._world.device).clone()
        return Batch(targets, [count for count in batch.target_counts if count])

    def _loss_of(self, logprobs: Tensor, batch: Batch) -> Tensor:
        import torch

        with running(f"{self._name}.loss"):
            losses = self._own.loss(logprobs, batch)
        if not isinstance(losses, torch.Tensor) or (logprobs.requires_grad and not losses.requires_grad):
            raise UserError(f"{self._name}.loss must return a tensor that is computed from `logprobs`.")
        return losses.sum().float()

    def _normalizer_of(self, batch: Batch) -> float:
        import torch

        if not batch.target_counts:
            return 0.0
        with running(f"{self._name}.normalizer"):
            value = torch.as_tensor(self._own.normalizer(batch), dtype=torch.float64).sum().item()
        if not 0 <= value < math.inf:
            raise UserError(f"{self._name}.normalizer returned {value}.", "Return a finite number from 0.")
        return value
