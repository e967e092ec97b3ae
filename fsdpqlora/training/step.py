"""Runs one optimizer step, or one evaluation."""

import math
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import get_total_norm
from torch.profiler import record_function

from fsdpqlora.checkpoint.optimizer_state import OptimizerState
from fsdpqlora.config.sections import OptimizerConfig
from fsdpqlora.data.batch import Step
from fsdpqlora.distributed.dtensor import local_tensor
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import short_list
from fsdpqlora.model.build import Model
from fsdpqlora.model.runner import ModelRunner
from fsdpqlora.objectives.base import Objective
from fsdpqlora.system.logging import Progress, log
from fsdpqlora.training.grad_scaler import GradScaler
from fsdpqlora.training.optimizer import learning_rate, make_optimizer, norms_and_biases

Check = Callable[[], None]
Metrics = dict[str, float]


class TrainStep:
    def __init__(self, model: Model, objective: Objective, config: OptimizerConfig, world: World) -> None:
        self.runner = ModelRunner(model, world)
        self.weights = model.trained_tensors()
        self.grad_scaler = GradScaler(scales_loss=model.spec.precision.compute == torch.float16)
        # The optimizer gets plain tensors: on DTensors it spends its time in Python, while the device idles.
        self._shards = {name: local_tensor(weight) for name, weight in self.weights.items()}
        exempt = set() if config.decay_norms_and_biases else norms_and_biases(model.module, self.weights)
        self._optimizer = make_optimizer(config, self._shards, exempt)
        self.optimizer_state = OptimizerState(self._optimizer, self.weights, self._shards)
        self._module = model.module.train()
        self._seed = model.spec.config.seed
        self._objective = objective
        self._config = config
        self._world = world
        self.last_step: Step | None = None  # as the objective prepared it
        self._module.head.temperature = objective.temperature
        if not objective.uses_model_dropout:
            _turn_off_dropout(self._module)

    def step(self, number: int, step: Step, check: Check = lambda: None) -> Metrics:
        """Trains one step and returns its metrics. If `check` raises between micro-steps, no weight has changed."""
        started = time.perf_counter()
        loss_scale = self.grad_scaler.loss_scale
        step = self.last_step = self._objective.prepare(self.runner, step, check)
        on_device = self.accumulate_gradients(number, step, check)
        values = torch.stack(list(on_device.values())).tolist()  # the step's only wait for the device
        own = dict(zip(on_device, values, strict=True))
        ranks, peaks = zip(*self._world.all_gather_object((own, self._world.peak_memory_gib())), strict=True)

        shard_norms = [rank.pop("grad_norm") for rank in ranks]
        grad_norm = math.hypot(*shard_norms) / math.sqrt(self._world.replicas) / loss_scale
        means = self._objective.means(sum_over_ranks(ranks), self._objective.normalizer(step))
        lr = learning_rate(self._config, number - 1)
        if number == 1 and (unused := [name for name, weight in self.weights.items() if weight.grad is None]):
            names = short_list(unused)
            log.warning(f"The model does not use these trainable weights, so they will not change: {names}.")
        if self.grad_scaler.admits(number, means["loss"], grad_norm):
            self.update(lr, min(1.0, self._config.max_grad_norm / (grad_norm + 1e-6)) / loss_scale)
        self.zero_grad()
        metrics = {
            "step": number,
            "loss": means["loss"],
            "lr": lr,
            "grad_norm": grad_norm,  # before clipping
            "tokens": step.tokens,
            "target_tokens": step.target_tokens,
            "tokens_per_second": step.tokens / (time.perf_counter() - started),
            "peak_memory_gib": max(peaks),
        }
        return metrics | step.metrics | means | metrics

    def accumulate_gradients(self, number: int, step: Step, check: Check = lambda: None) -> dict[str, Tensor]:
        """Returns this rank's sums of the loss and the metrics, and its shard's `grad_norm`, still on the device."""
        if not self._module.training:  # `train` walks through every module
            self._module.train()
        objective = self._objective
        # FSDP averages the gradients over the ranks, and we want their sum.
        factor = self.grad_scaler.loss_scale * self._world.size / objective.normalizer(step)
        sums: dict[str, list[Tensor]] = defaultdict(list)
        for index, batch in enumerate(step.micro_batches):
            check()
            # Seeding the model's own dropout here means that no random state is saved, and any step can be redone.
            torch.manual_seed(zlib.crc32(f"{self._seed} {number} {index} {self._world.rank}".encode()))
            if isinstance(self._module, FSDPModule):
                is_last = index == len(step.micro_batches) - 1
                self._module.set_requires_gradient_sync(is_last or not self._config.no_sync)
            with record_function("forward"):
                output, on_device = self.runner.forward(batch, objective.weighs_targets_equally)
                loss = objective.loss(output.logprobs, on_device, step)
            total = loss.total
            if output.aux_loss is not None:
                aux_loss = output.aux_loss * (objective.normalizer(step) / step.target_tokens)  # a mean over targets
                total = total + self._module.aux_loss_coef * aux_loss
                sums["router_aux_loss"].append(aux_loss.detach())
            with record_function("backward"):
                (total * factor).backward()
            for name, value in ({"loss": loss.total} | loss.metrics).items():
                sums[name].append(value.detach())
        totals = {name: torch.stack(values).sum() for name, values in sums.items()}
        return totals | {"grad_norm": get_total_norm(self.gradients()).to(self._world.device)}

    def update(self, lr: float, gradient_factor: float) -> None:
        if gradient_factor != 1:
            torch._foreach_mul_(self.gradients(), gradient_factor)
        for weight, shard in zip(self.weights.values(), self._shards.values(), strict=True):
            shard.data = local_tensor(weight)  # FSDP may pad or pin a shard in its first pass, which moves it
            shard.grad = None if weight.grad is None else local_tensor(weight.grad)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        with record_function("optimizer"):
            self._optimizer.step()
        self._optimizer.zero_grad()

    def evaluate(self, steps: Iterable[Step], count: int, check: Check) -> Metrics:
        """Returns the mean `loss` over all `count` steps, and the objective's own metrics."""
        sums: Metrics = defaultdict(float)
        normalizer = 0.0
        with self.runner.evaluating(), Progress("Evaluating", count) as progress:
            for step in steps:
                step = self._objective.prepare(self.runner, step, check)
                for batch in step.micro_batches:
                    check()
                    output, on_device = self.runner.forward(batch)
                    loss = self._objective.loss(output.logprobs, on_device, step)
                    for name, value in ({"loss": loss.total} | loss.metrics).items():
                        sums[name] += value.item()
                normalizer += self._objective.normalizer(step)
                progress.advance()
        return self._objective.means(sum_over_ranks(self._world.all_gather_object(dict(sums))), normalizer)

    def zero_grad(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def gradients(self) -> list[Tensor]:
        return [local_tensor(weight.grad) for weight in self.weights.values() if weight.grad is not None]


def sum_over_ranks(ranks: Sequence[Metrics]) -> Metrics:
    return {name: sum(rank[name] for rank in ranks) for name in ranks[0]}


def _turn_off_dropout(root: nn.Module) -> None:
    """Turns off the base model's dropout. The adapters keep their dropout."""
    for module in root.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
        for name in ("dropout", "attention_dropout", "hidden_dropout", "activation_dropout"):
            if isinstance(vars(module).get(name), float) and type(module).__module__.startswith("transformers"):
                setattr(module, name, 0.0)
