"""An objective is one class. This subclass of `Sft` weighs targets unequally, and has its own metric."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import fsdpqlora
from fsdpqlora.objectives.base import Loss
from fsdpqlora.objectives.sft import Sft
from tests.support import oracle, toys


class SquaredMean(Sft):
    """The square of each document's mean log-probability, averaged over a step of four."""

    def loss(self, logprobs, batch, step):
        means = torch.stack([each.sum() / max(1, len(each)) for each in logprobs.split(batch.target_counts)])
        return Loss(means.square().sum(), {"mean_logprob": means.sum()})

    def normalizer(self, step):
        return 4


def train_on_squared_means(config):
    with patch("fsdpqlora.training.resolve.objective_class", return_value=SquaredMean):
        return fsdpqlora.train(config)


@pytest.mark.no_shortcuts
@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 4), (toys.TWO, 1)])
def test_a_full_fine_tune_takes_the_step_of_plain_autograd(train, llama, rows, world_size, batch_size):
    flags = {"train_type": "full", "optimizer": "sgd", "lr": 0.01, "max_steps": 1, "rows_per_step": 4}
    run = train(world_size, train_on_squared_means, batch_size=batch_size, **flags)
    model = oracle.plain_model(llama).requires_grad_()
    means = torch.stack([-oracle.mean_loss(model, [row]) for row in rows[:4]])
    means.square().mean().backward()
    assert run.steps[0]["loss"] == pytest.approx(means.square().mean().item(), rel=1e-5)
    assert run.steps[0]["mean_logprob"] == pytest.approx(means.mean().item(), rel=1e-5)
    assert "mean_logprob" in run.output
    assert "cannot be traced" not in run.output
    trained = load_file(run.folder / "model.safetensors")
    for name, weight in model.named_parameters():
        update = (weight.detach().cpu() - trained[name]) / 0.01
        assert (update - weight.grad.cpu()).norm() < 1e-3 * weight.grad.norm(), name
