"""Runs micro-batches through the model, for training or for evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsdpqlora.data.batch import MicroBatch
from fsdpqlora.distributed.world import World
from fsdpqlora.model.build import Model
from fsdpqlora.model.causal_lm import ModelOutput
from fsdpqlora.model.context import ImageInputs
from fsdpqlora.model.parallel.fsdp import reshard
from fsdpqlora.model.parallel.host_memory import HostMemory
from fsdpqlora.model.quantization.int8 import exact_matmuls


class ModelRunner:
    def __init__(self, model: Model, world: World) -> None:
        self.module = model.module
        self.world = world
        self._precision = model.spec.precision
        self._images = model.image_feeder
        self._host = HostMemory(world.device)

    def forward(self, batch: MicroBatch[np.ndarray], uniform_grad: bool = False) -> tuple[ModelOutput, Any]:
        """Returns the model's output, and the batch on the device."""
        images: list[ImageInputs] = []
        if batch.images:
            assert self._images
            batch, images = self._images.for_batch(batch, self.module.supports_varlen)
        on_device = batch.map(self._to_device)
        with self._precision.casting(self.world.device):
            return self.module(on_device, uniform_grad, images), on_device

    @contextmanager
    def evaluating(self, exact: bool = True) -> Iterator[None]:
        """Turns dropout and gradients off. Without `exact`, the frozen matmuls round as they do in training."""
        self.module.eval()
        with torch.no_grad(), exact_matmuls(self.module) if exact else nullcontext():
            yield
        reshard(self.module)

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.tensor(array)
        # A copy from pinned memory does not wait for the previous micro-step.
        pinned = self._host.empty(tensor.shape, tensor.dtype).copy_(tensor)
        return pinned.to(self.world.device, non_blocking=True)
