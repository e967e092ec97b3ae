"""Whole runs on two ranks, which `scripts/gpu_check.sh` lets share one card."""

from unittest.mock import patch

import pytest
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups

import fsdpqlora
from fsdpqlora.cli import main
from tests.support import oracle


def counting_gathers(config):
    """Prints how many of FSDP's gathers of frozen layers went through a real process group."""
    gather, count = groups.foreach_all_gather, 0

    def counted(weights, group, *others):
        nonlocal count
        count += not weights[0].sharded_param.requires_grad and "fake" not in str(dist.get_backend(group))
        return gather(weights, group, *others)

    with patch.object(groups, "foreach_all_gather", counted):
        record = fsdpqlora.train(config)
    print(f"{count} gathers.")
    return record


@pytest.mark.parametrize(
    ("flags", "strategy", "gathers"),
    [
        ({"sharding_strategy": "auto", "batch_size": "auto"}, "ddp", 0),  # a toy's time is all FSDP's Python
        ({"use_gradient_checkpointing": True}, "full_shard", 5),
        ({"use_cpu_offload": True, "use_activation_cpu_offload": True}, "full_shard", 5),
        ({"sharding_strategy": "shard_grad_op"}, "shard_grad_op", 4),
    ],
    ids=["auto", "full_shard", "offload", "shard_grad_op"],
)
@pytest.mark.slow
def test_it_trains_as_peft_does_resumes_and_merges(train, llama, adapter, rows, tmp_path, flags, strategy, gathers):
    flags = {"init_adapter": adapter, "rows_per_step": 6, "batch_size": 3} | oracle.SGD | flags
    flags["gpu_memory"] = 4  # so that a CPU goes through the dry run too
    first = train(2, counting_gathers, max_steps=1, **flags)
    assert first.record["plan"]["sharding_strategy"] == strategy
    # Two layers: for the step's passes, and for the pass that tries the weights before they are saved.
    # The last one stays gathered for the backward pass.
    assert f"\n{gathers} gathers." in first.output
    run = train(2, max_steps=2, output_dir=first.folder, **flags)
    assert "Resuming after step 1," in run.output
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    oracle.assert_matches(run, adapter, model, oracle.train(model, [rows[:6], rows[6:]], oracle.sgd))
    assert main(["merge", str(run.folder), f"--output_dir={tmp_path}/merged", "--dtype=fp32"]) == 0
    oracle.assert_loss(oracle.plain_model(tmp_path / "merged"), rows, oracle.mean_loss(model, rows).item())
