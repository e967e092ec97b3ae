"""The collectives of each sharding strategy."""

from unittest.mock import patch

import pytest
import torch.distributed as dist

import fsdpqlora
from fsdpqlora.training.step import TrainStep
from tests.support.patches import spy
from tests.support.toys import ONE_STEP


def counting_collectives(config):
    """Those of the last step."""
    accumulate, counts = TrainStep.accumulate_gradients, {}
    names = ("all_gather_single", "reduce_scatter_single")
    if not hasattr(dist, names[0]):  # as in torch 2.11
        names = ("all_gather_into_tensor", "reduce_scatter_tensor")

    def counted(*arguments):
        with spy(dist, names[0]) as gather, spy(dist, names[1]) as scatter:
            figures = accumulate(*arguments)
        counts.update(gathers=gather.call_count, reductions=scatter.call_count)
        return figures

    with patch.object(TrainStep, "accumulate_gradients", counted):
        return fsdpqlora.train(config) | counts


@pytest.mark.parametrize(
    ("flags", "ranks_a_machine", "gathers", "reductions"),
    [
        ({}, 1, 12, 4),
        ({"sharding_strategy": "shard_grad_op", "no_sync": True}, 1, 8, 2),
        ({"sharding_strategy": "ddp"}, 2, 0, 0),
        ({"sharding_strategy": "hybrid_full_shard"}, 1, 0, 0),
        ({"sharding_strategy": "hybrid_full_shard"}, 2, 12, 4),
        ({"sharding_strategy": "hybrid_shard_grad_op"}, 1, 0, 0),
        ({"sharding_strategy": "hybrid_shard_grad_op"}, 2, 8, 4),
    ],
    ids=str,
)
@pytest.mark.quick(
    "{}-1-12-4",
    "{'sharding_strategy': 'hybrid_full_shard'}-1-0-0",
    "{'sharding_strategy': 'hybrid_shard_grad_op'}-2-8-4",
)
def test_what_ranks_send_each_other(train, monkeypatch, flags, ranks_a_machine, gathers, reductions):
    """Two micro-steps on two layers, each of which has a frozen group and a group of adapters.

    The last layer stays gathered for its backward pass.
    """
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks_a_machine))
    few = {"lora_target_modules": "q_proj", "save_model": False, "check_divergence": False}
    record = train(2, counting_collectives, gradient_accumulation_steps=2, **ONE_STEP, **few, **flags).record
    assert (record["gathers"], record["reductions"]) == (gathers, reductions)
