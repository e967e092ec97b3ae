"""Compares the INT8 gradient with the exact gradient before the first step, and refuses a model that INT8 harms."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from fsdpqlora.data.batch import START, Step
from fsdpqlora.errors import UserError
from fsdpqlora.model.quantization.int8 import exact_matmuls
from fsdpqlora.system.logging import log
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.setup import TrainingJob
from fsdpqlora.training.step import Check, TrainStep

MAX_ERROR = 0.2  # rounding to bf16 gives about 0.03, and quantizing the weights to NF4 0.5 or more


class Int8Check(Callback):
    @staticmethod
    def applies_to(job: TrainingJob) -> bool:
        return job.model.int8_matmul

    @staticmethod
    @contextmanager
    def dry_run(train_step: TrainStep, largest: Step) -> Iterator[None]:
        """Runs this check and an evaluation, because both dequantize to 16 bits."""
        _gradient_norms(train_step, largest, lambda: None)
        yield
        train_step.zero_grad()
        with train_step.runner.evaluating():
            train_step.runner.forward(largest.micro_batches[0])

    def on_start(self) -> None:
        state = self.state
        if state.step:
            return
        state.job.objective.setup(replace(state, steps=1, held_out_steps={}))  # a full setup can take hours
        (first,) = state.source.training(START, 1)
        if state.job.objective.rollouts:  # its answers are yet to be sampled
            first = state.job.objective.prepare(state.runner, first, state.watchdog.check)
        error = self._relative_error(replace(first, micro_batches=first.micro_batches[:1]))
        if error is None:
            log.warning("--int8_matmul is not checked, because the first batch's exact gradient is zero or not finite.")
            return
        finding = f"With --int8_matmul, the first batch's gradient is off by {error:.3f} of the exact gradient's norm"
        if not error <= MAX_ERROR:
            raise UserError(f"{finding}, and the limit is {MAX_ERROR}.", "Leave the flag out for this model.")
        log.info(finding)
        state.world.run_on_main(lambda: state.folder.update(int8_gradient_error=error))

    def _relative_error(self, step: Step) -> float | None:
        """Returns the INT8 gradient's relative error, or None if the exact gradient is zero or not finite."""
        state = self.state
        scaler = state.train_step.grad_scaler
        loss_scale = scaler.loss_scale
        try:
            while True:
                own = _gradient_norms(state.train_step, step, state.watchdog.check).tolist()
                error, size = (math.hypot(*norms) for norms in zip(*state.world.all_gather_object(own), strict=True))
                if math.isfinite(error + size) or scaler.loss_scale <= 1:
                    return error / size if 0 < size < math.inf else None
                scaler.loss_scale /= 16  # fp16 has overflowed
        finally:
            scaler.loss_scale = loss_scale


def _gradient_norms(train_step: TrainStep, step: Step, check: Check) -> Tensor:
    """Returns the norms of `int8_grad - exact_grad` and of `exact_grad`, over this rank's shards."""
    with exact_matmuls(train_step.runner.module):
        train_step.accumulate_gradients(1, step, check)
    exact = train_step.gradients()
    train_step.zero_grad()
    train_step.accumulate_gradients(1, step, check)
    differences = [gradient.sub_(other) for gradient, other in zip(train_step.gradients(), exact, strict=True)]
    train_step.zero_grad()
    return torch.stack([get_total_norm(differences), get_total_norm(exact)])
