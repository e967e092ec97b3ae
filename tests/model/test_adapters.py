import json

import pytest
import torch

from fsdpqlora import UserError
from tests.support import oracle

ATTENTION, MLP = ["k_proj", "o_proj", "q_proj", "v_proj"], ["down_proj", "gate_proj", "up_proj"]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("all", sorted(ATTENTION + MLP)),
        ("default", ["q_proj", "v_proj"]),
        (["o_proj", "mlp.up_proj"], ["o_proj", "up_proj"]),
    ],
)
def test_targets(train, targets, expected):
    run = train(lora_target_modules=targets, max_steps=1, lora_rank=3, lora_alpha=5, lora_dropout=0.25)
    config = json.loads((run.folder / "adapter_config.json").read_text())
    assert (config["target_modules"], config["r"], config["lora_alpha"], config["lora_dropout"]) == (
        expected,
        3,
        5,
        0.25,
    )
    assert sorted({key.split(".")[-3] for key in oracle.read_adapter(run.folder)}) == expected


def test_a_target_that_matches_nothing_lists_the_real_ones(train):
    with pytest.raises(UserError, match=r"qproj.*Did you mean q_proj.*down_proj"):
        train(lora_target_modules="v_proj,qproj")


def test_a_new_adapter_starts_as_pefts_does_and_follows_the_seed(train):
    first, again, other = (oracle.read_adapter(train(2, lr=0, max_steps=1, seed=seed).folder) for seed in (1, 1, 2))
    a, b = (first[f"base_model.model.model.layers.0.self_attn.q_proj.lora_{name}.weight"] for name in "AB")
    assert a.std() == pytest.approx(torch.nn.Linear(128, 64).weight.std().item(), rel=0.05)
    assert not torch.equal(a[:32], a[32:])
    assert not b.any()
    assert all(torch.equal(first[key], again[key]) for key in first)
    assert not any(torch.equal(first[key], other[key]) for key in first if "lora_A" in key)


def test_flags_that_a_starting_adapter_overrides_are_named(train, adapter):
    run = train(init_adapter=adapter, lora_rank=7, max_steps=1)
    assert "--lora_rank does not apply" in run.output
    assert run.record["config"]["lora_rank"] == 5
