"""One optimizer step, and one evaluation."""

import math
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import get_total_norm
from torch.profiler import record_function

from .config import Config
from .console import Progress, log
from .data.loader import MicroBatch, Step
from .devices import Precision
from .errors import some
from .guard import NonFiniteGuard
from .model.build import Model
from .model.shards import local
from .model.transfer import HostMemory
from .optim import OptimizerState, Schedule, clipping_norm, make_optimizer
from .world import World

Check = Callable[[], None]


@dataclass(frozen=True)
class StepResult:
    step: int
    loss: float
    lr: float
    grad_norm: float  # before clipping
    tokens: int
    target_tokens: int
    tokens_per_second: float
    peak_memory_gib: float


class Trainer:
    def __init__(self, model: Model, config: Config, steps: int, precision: Precision, world: World) -> None:
        self._model, self._seed, self._precision, self._world = model.loss, config.seed, precision, world
        self.weights = model.trained_tensors()
        self._optimizer = make_optimizer(config, list(self.weights.values()))
        self.state = OptimizerState(self._optimizer, self.weights)
        self._schedule, self._clip_at = Schedule.from_config(config, steps), clipping_norm(config)
        self._sync_always, self._host = not config.no_sync, HostMemory(world.device)
        self.guard = NonFiniteGuard(scales_loss=precision.compute == torch.float16)

    def step(self, number: int, step: Step, check: Check) -> StepResult:
        """`check` is called before each micro-step. If it raises, nothing has changed but the gradients."""
        started = time.perf_counter()
        scale = self.guard.loss_scale
        # The step's only wait for the device.
        own = self.accumulate_gradients(number, step, check).tolist()
        sums, norms, peaks = zip(*self._world.gather((*own, self._world.peak_memory_gib())), strict=True)
        loss, lr = sum(sums) / step.target_tokens, self._schedule.rate(number - 1)
        norm = math.hypot(*norms) / math.sqrt(self._world.replicas) / scale
        if number == 1 and (idle := [name for name, weight in self.weights.items() if weight.grad is None]):
            log.warning(f"The model does not use these trainable weights, so they will not change: {some(idle)}.")
        if self.guard.admits(number, loss, norm):
            clipping = min(1.0, self._clip_at / (norm + 1e-6)) if self._clip_at else 1.0
            self.update(lr, clipping / scale)
        self._optimizer.zero_grad()
        speed = step.tokens / (time.perf_counter() - started)
        return StepResult(number, loss, lr, norm, step.tokens, step.target_tokens, speed, max(peaks))

    def accumulate_gradients(self, number: int, step: Step, check: Check = lambda: None) -> Tensor:
        """Returns this rank's sum of losses and the norm of its shard of the gradient, still on the device."""
        self._model.train()
        # FSDP averages over ranks, and we want their sum over the step's count of targets.
        weight = self.guard.loss_scale * self._world.size / step.target_tokens
        losses = []
        for index, batch in enumerate(step.micro_batches):
            check()
            # With a model's own dropout fixed by these four, no random state needs saving and any step can be redone.
            torch.manual_seed(zlib.crc32(f"{self._seed} {number} {index} {self._world.rank}".encode()))
            if isinstance(self._model, FSDPModule):
                self._model.set_requires_gradient_sync(self._sync_always or index == len(step.micro_batches) - 1)
            with record_function("forward"):
                loss = self._loss(batch)
            with record_function("backward"):
                (loss * weight).backward()
            losses.append(loss.detach())
        return torch.stack([torch.stack(losses).sum(), get_total_norm(self._gradients()).to(self._world.device)])

    def update(self, lr: float, gradient_factor: float) -> None:
        if gradient_factor != 1:
            torch._foreach_mul_(self._gradients(), gradient_factor)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        with record_function("optimizer"):
            self._optimizer.step()

    def rehearse(self, smallest: MicroBatch, largest: MicroBatch, accumulates: bool) -> None:
        """Takes the memory that the largest micro-batch will, beside the optimizer's state. Spoils the weights."""
        self.accumulate_gradients(0, Step([smallest], 1, 1))
        self.update(lr=0, gradient_factor=1)
        self._optimizer.zero_grad()
        self.accumulate_gradients(0, Step([smallest] * accumulates + [largest], 1, 1))
        self.update(lr=0, gradient_factor=1)

    @torch.no_grad()
    def evaluate(self, steps: Iterable[Step], count: int, check: Check) -> float:
        """The mean loss over all target tokens."""
        self._model.eval()
        total = targets = 0.0
        with Progress("Evaluating", count) as progress:
            for step in steps:
                for batch in step.micro_batches:
                    check()
                    total += self._loss(batch).item()
                targets += step.target_tokens
                progress.advance()
        self._reshard()
        return sum(self._world.gather(total)) / targets

    def drop_step(self) -> None:
        self._optimizer.zero_grad()
        self._reshard()

    def _reshard(self) -> None:
        """Groups that stay gathered for a backward pass have none after an evaluation, and would go stale."""
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _loss(self, batch: MicroBatch) -> Tensor:
        device = self._world.device
        # From pinned memory, a copy does not wait for the micro-step before it.
        staged = (self._host.empty(tensor.shape, tensor.dtype).copy_(tensor) for tensor in batch.tensors())
        tensors = [tensor.to(device, non_blocking=True) for tensor in staged]
        with self._precision.casting(device):
            return self._model(batch.lengths, *tensors)

    def _gradients(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self.weights.values() if parameter.grad is not None]
