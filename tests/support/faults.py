"""Ways for a rank to train that go wrong at an exact moment."""

import errno
import os
import signal
from dataclasses import dataclass
from unittest.mock import patch

import torch.distributed as dist

import fsdpqlora
from fsdpqlora.checkpoint.format import CheckpointWriter
from fsdpqlora.model.runner import ModelRunner
from fsdpqlora.training.callbacks.divergence import DivergenceGuard


@dataclass
class Signalled:
    """The last rank alone gets a real signal in this micro-step, of training or evaluation, counted from 1.

    Those of the divergence check do not count.
    """

    micro_step: int

    def __call__(self, config):
        real, calls = ModelRunner.forward, []

        def forward(*arguments):
            calls.append(None)
            if len(calls) == self.micro_step and dist.get_rank() == dist.get_world_size() - 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            return real(*arguments)

        def uncounted(*arguments):
            with patch.object(ModelRunner, "forward", real):
                return cross_entropy(*arguments)

        cross_entropy = DivergenceGuard._cross_entropy
        with patch.object(ModelRunner, "forward", forward), patch.object(DivergenceGuard, "_cross_entropy", uncounted):
            return fsdpqlora.train(config)


@dataclass
class FullDisk:
    """The last rank cannot write its part of any checkpoint after the first few."""

    good: int

    def __call__(self, config):
        real, calls = CheckpointWriter.write_data, []

        def write(writer, *arguments):
            calls.append(None)
            if len(calls) > self.good and dist.get_rank() == dist.get_world_size() - 1:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(writer, *arguments)

        with patch.object(CheckpointWriter, "write_data", write):
            return fsdpqlora.train(config)


def in_small_files(config):
    with patch("fsdpqlora.checkpoint.format.FILE_BYTES", 2**14):
        return fsdpqlora.train(config)


def with_broken_wandb(config):
    with patch("wandb.sdk.wandb_run.Run.log", side_effect=ConnectionError("gone")):
        return fsdpqlora.train(config)
