"""Experts that stay in their shards take the step of transformers + PEFT, and their weights never travel."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.training.step import TrainStep
from tests.objectives.test_against_trl import two_steps
from tests.parity.test_moe import merged, random_adapter, write_mixture
from tests.support import oracle, toys
from tests.support.oracle import SGD, assert_loss, assert_matches

IN_PLACE = {"expert_parallel": True}
RECOMPUTE = {"use_gradient_checkpointing": True}


def twelve_experts(tmp_path, family, **settings):
    (name,) = toys.MIXTURES[family].keys() & {"num_experts", "num_local_experts", "n_routed_experts"}
    return write_mixture(tmp_path, family, **{name: 12} | settings)


def assert_takes_the_oracles_step(train, tmp_path, base, rows, size, **flags):
    start = random_adapter(tmp_path, base)
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = {"batch_size": 2, "rows_per_step": len(rows), "eval_dataset": data} | IN_PLACE | SGD | flags
    run = train(size, model_name=base, init_adapter=start, dataset=data, **flags)
    through = {"lora": lambda weight: weight, "hqq_lora": oracle.through_hqq}.get(flags.get("train_type"))
    model = oracle.with_adapter(oracle.dequantized_model(base, flags.get("double_quant", True), through), start)
    assert run.record["plan"]["expert_parallel"]
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))
    assert_loss(model, rows, run.evaluations[-1])
    return run


@pytest.mark.gpu_check
@pytest.mark.parametrize(
    ("family", "size", "flags"),
    [
        pytest.param("qwen3_moe", 2, {}, id="2"),
        pytest.param("gpt_oss", 3, RECOMPUTE | {"slice_tokens": 7, "use_cpu_offload": True}, id="3"),
        pytest.param("mixtral", 4, {"double_quant": False, "sharding_strategy": "shard_grad_op"}, id="4"),
        pytest.param("qwen3_moe", 4, {"sharding_strategy": "hybrid_full_shard", "no_sync": True}, id="hybrid"),
        pytest.param("qwen3_5_moe_text", 2, RECOMPUTE | {"use_activation_cpu_offload": True}, id="shared expert"),
        pytest.param("gemma4_text", 3, RECOMPUTE | {"train_type": "hqq_lora"}, id="hqq"),
        pytest.param(
            "nemotron_h", 2, RECOMPUTE | {"reentrant_checkpointing": True, "offload_layers": 3}, id="hybrid layers"
        ),
        pytest.param("llama4_text", 2, {}, id="a sequence at a time"),
        pytest.param("gpt_oss", 2, {"train_type": "lora", "offload_layers": 1}, id="unquantized"),
        pytest.param("qwen3_moe", 2, {"disk_layers": 2}, id="from the disk"),
        pytest.param("gpt_oss", 2, {"kernels": "triton"}, id="triton"),
    ],
)
@pytest.mark.quick("2")
def test_one_step_and_its_merge(train, tmp_path, monkeypatch, family, size, flags):
    if "hybrid" in flags.get("sharding_strategy", ""):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    rows = toys.token_rows([21, 3, 2, 12, 9, 5, 30, 4, 8])
    run = assert_takes_the_oracles_step(train, tmp_path, twelve_experts(tmp_path, family), rows, size, **flags)
    assert_loss(merged(run, tmp_path), rows, run.evaluations[-1])


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.quick("2")
def test_all_tokens_go_to_one_rank_and_another_rank_has_no_examples(train, tmp_path, size):
    base = twelve_experts(tmp_path, "gpt_oss")
    tensors = load_file(base / "model.safetensors")
    for key in (key for key in tensors if key.endswith("router.bias")):
        tensors[key][-3:] += 50
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    run = assert_takes_the_oracles_step(train, tmp_path, base, toys.token_rows([19, 7, 11][: size - 1]), size)
    assert run.steps[0]["busiest_expert"] >= 12 / 3


@pytest.mark.parametrize("name", ["dpo", "orpo", "simpo", "kto"])
@pytest.mark.slow
def test_the_preference_objectives_equal_trls(train, tmp_path, name):
    base = twelve_experts(tmp_path, "qwen3_moe")
    start = random_adapter(tmp_path, base)
    model = oracle.with_adapter(oracle.dequantized_model(base), start)
    run = two_steps(train, tmp_path, 2, model, name, model_name=base, init_adapter=start, **IN_PLACE)
    assert oracle.update_error(start, run.folder, model) < 1e-4


@pytest.mark.slow
def test_a_checkpoint_resumes_with_experts_gathered_or_in_place_on_other_ranks(train, tmp_path):
    flags = {"model_name": twelve_experts(tmp_path, "qwen3_moe"), "rows_per_step": 4, "optimizer": "sgd", "lr": 0.1}
    whole = train(1, max_steps=3, **flags)
    for steps, (size, in_place) in enumerate([(2, True), (2, False), (3, True)], start=1):
        run = train(size, max_steps=steps, output_dir=tmp_path / "moved", expert_parallel=in_place, **flags)
    assert "Resuming after step 2" in run.output
    torch.testing.assert_close(run.adapter, whole.adapter, rtol=1e-4, atol=1e-6)


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.calls.append(
                (operator.__name__, max(each.nbytes for each in tree_leaves(args) if torch.is_tensor(each)))
            )
        return operator(*args, **(kwargs or {}))


def listing_collectives(config):
    watcher, accumulate = Collectives(), TrainStep.accumulate_gradients

    def watched(*arguments):
        with watcher:
            return accumulate(*arguments)

    with patch.object(TrainStep, "accumulate_gradients", watched):
        fsdpqlora.train(config)
    return watcher.calls


def test_the_traffic_does_not_grow_with_the_experts_and_is_the_same_on_all_ranks(on_ranks, tmp_path):
    def collectives(width, in_place):
        base = twelve_experts(tmp_path / f"{width}{in_place}", "qwen3_moe", moe_intermediate_size=width)
        flags = {"model_name": base, "expert_lora_rank": 0, "max_steps": 1, "check_divergence": False}
        ours, theirs = on_ranks(2, listing_collectives, flags | RECOMPUTE | {"expert_parallel": in_place})[1]
        assert ours == theirs  # although one rank has 97 tokens and the other 3
        return ours

    narrow = collectives(64, True)
    assert collectives(512, True) == narrow
    codes = 12 * 3 * 128 * 512 // 2
    assert max(size for _, size in narrow) < codes < max(size for _, size in collectives(512, False))


def test_what_cannot_stay_in_place_is_refused(train, llama, tmp_path):
    with pytest.raises(UserError, match="needs an MoE model"):
        train(2, model_name=llama, **IN_PLACE)
    base = write_mixture(tmp_path, "mixtral")
    with pytest.raises(UserError, match="cannot split 5 experts evenly over 2 ranks"):
        train(2, model_name=base, **IN_PLACE)
    for flags in ({"train_type": "full"}, {"sharding_strategy": "ddp"}):
        with pytest.raises(UserError, match="--expert_parallel"):
            fsdpqlora.Config(**IN_PLACE, **flags)
