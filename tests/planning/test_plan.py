"""`fsdpqlora plan`, from config.json alone."""

import json
import sys

import pytest
import torch

from fsdpqlora import Config, UserError, cli
from fsdpqlora.commands import plan as command
from fsdpqlora.config import RECIPES
from fsdpqlora.planning.cards import named_card
from tests import commands, hub, toys

TWO_CARDS = "--gpu_memory 23.5 --world_size 2 --host_memory 64 --precision bf16 --batch_size 2"
LLAMA_70B, LLAMA_8B = toys.SHAPES / "llama-2-70b", toys.SHAPES / "llama-3.1-8b"


@pytest.fixture(scope="module", autouse=True)
def one_probe_for_all_llamas():
    layouts, find = {}, command.find_layout

    def remembered(architecture, config):
        if architecture.model_type not in layouts:
            layouts[architecture.model_type] = find(architecture, config)
        return layouts[architecture.model_type]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "find_layout", remembered)
        yield


@pytest.fixture
def plan(capsys):
    def run(model, flags, words=False):
        assert cli.main(["plan", "--model_name", str(model), *flags.split(), *["--json"] * (not words)]) == 0
        printed = capsys.readouterr().out
        return printed if words else json.loads(printed)

    return run


@pytest.mark.parametrize(
    ("rank", "context", "most_host"), [(16, 512, 16), (64, 512, 24), (64, 2048, 40)], ids=["16", "64", "64 long"]
)
@pytest.mark.sampled(every=3)
def test_70b_fits_two_cards(plan, rank, context, most_host):
    found = plan(LLAMA_70B, f"{TWO_CARDS} --lora_rank {rank} --context_length {context}")
    assert found["fits"]
    assert 22.5 < found["gpu_gib"] <= 23.5, "it gives up more speed than it must"
    assert found["host_gib"] <= most_host
    assert found["gpu_gib"] == pytest.approx(sum(found["breakdown"].values()), abs=0.01)
    adapter_gib = rank * 0.0482  # in the result, and with AdamW's two moments in three checkpoints
    assert found["disk_gib"] == pytest.approx(128.5 + 10 * adapter_gib, abs=0.2)
    assert (found["offload_layers"] == 0 and not found["activation_offload"]) == (rank == 16)
    assert found["recompute_layers"] == 80 or not (found["offload_layers"] or found["activation_offload"])


@pytest.mark.slow
def test_the_command_that_people_run_today_fetches_only_the_config(tmp_path):
    flags = (
        "--model_name org/toy --batch_size 2 --context_length 512 --precision bf16 --train_type qlora "
        "--use_gradient_checkpointing true --use_cpu_offload true --dataset alpaca --reentrant_checkpointing true "
        "--gpu_memory 23.5 --world_size 2 --host_memory 64 --json"
    )
    toys.write_shape(tmp_path / "hub", "llama-2-70b")
    (tmp_path / "hub/model.safetensors").write_bytes(b"never fetched")
    with hub.serve(tmp_path / "hub") as (address, downloaded):
        environment = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        result = commands.run([sys.executable, "-m", "fsdpqlora", "plan", *flags.split()], **environment)
    assert (result.returncode, result.stderr, downloaded) == (0, "", ["config.json"])
    found = json.loads(result.stdout)
    assert (found["fits"], found["offload_layers"], found["recompute_layers"]) == (True, 80, 80)
    assert 36.5 < found["host_breakdown"]["offloaded_layers"] < 37.5, "pinned memory is rounded up from 32.9"
    assert found["host_gib"] <= 48


@pytest.mark.parametrize(
    ("shape", "flags"), [("llama-3.1-70b", ""), ("qwen2.5-72b", ""), ("llama-2-70b", "--world_size 1 --lora_rank 16")]
)
@pytest.mark.sampled(every=3)
def test_what_else_fits_in_64_gib(plan, shape, flags):
    found = plan(toys.SHAPES / shape, f"{TWO_CARDS} --context_length 512 {flags}")
    assert found["fits"]
    assert found["offload_layers"] > 0


def test_a_full_fine_tune_does_not_fit(plan):
    found = plan(LLAMA_70B, f"{TWO_CARDS} --context_length 512 --train_type full")
    assert not found["fits"]
    assert "--train_type qlora" in found["changes_that_fit"]


def test_flags_given_by_hand_win_and_each_named_change_fits(plan):
    flags = "--gpu_memory 10 --world_size 1 --host_memory 64 --batch_size 4 --use_cpu_offload false"
    found = plan(LLAMA_8B, flags)
    assert (found["fits"], found["offload_layers"]) == (False, 0)
    leave_out, *changes = found["changes_that_fit"]
    assert leave_out == "leave out --use_cpu_offload"
    assert len(changes) >= 3
    for change in changes:
        assert plan(LLAMA_8B, f"{flags} {change[change.index('--') :].strip(')')}")["fits"], change


@pytest.mark.slow
def test_more_gpus_are_advised_for_the_step_that_they_would_make(plan):
    flags = "--gpu_memory 12 --host_memory 5000 --batch_size 4 --use_gradient_checkpointing false"
    flags += " --use_activation_cpu_offload false"
    assert not [change for change in plan(LLAMA_8B, flags)["changes_that_fit"] if "--world_size" in change]
    flags = "--gpu_memory 7 --batch_size 1 --context_length 128 --host_memory 64 --use_cpu_offload false"
    assert "2 GPUs (--world_size 2)" in plan(LLAMA_8B, f"{flags} --lora_rank 16")["changes_that_fit"]


def test_activations_stay_where_weights_take_less_ram(plan):
    found = plan(LLAMA_70B, f"{TWO_CARDS} --context_length 1100 --host_memory 26")
    assert (found["fits"], found["activation_offload"]) == (True, False)


def test_a_cards_name_never_means_another_size():
    assert [named_card(name).gib for name in ("a100-40GB", "A100 80GB", "NVIDIA GeForce RTX4090")] == [39, 79, 23.5]
    with pytest.raises(UserError, match="--gpu_memory"):
        named_card("4090 Laptop")


def test_the_datas_own_lengths_count(plan, tmp_path):
    rows = toys.write_jsonl(tmp_path / "rows.jsonl", toys.token_rows([100, 30, 20, 50]))
    flags = f"--gpu 4090 --world_size 1 --host_memory 64 --batch_size auto --dataset {rows}"
    found = plan(LLAMA_8B, flags)
    assert (found["lengths"], found["micro_batch_tokens"], found["recompute_layers"]) == ("data", 200, 0)


@pytest.mark.parametrize("train_type", [name for name in RECIPES if "custom" not in name])
def test_every_train_type_holds_what_its_format_takes(plan, tmp_path, train_type):
    model = toys.write_shape(tmp_path, "llama-3.1-8b", num_hidden_layers=10)
    parts = plan(model, f"--gpu H200 --world_size 2 --train_type {train_type}")["breakdown"]
    bits = {"bnb": 4.127, "hqq": 4.5, None: 16 * (train_type != "full")}[RECIPES[train_type].quantizer]
    layer, adapter = 218_103_808, 64 * 81_920
    trained = 10 * layer + 2 * 128256 * 4096 if train_type == "full" else layer if "pro" in train_type else 10 * adapter
    assert parts["frozen_layers"] == pytest.approx(10 * layer * bits / 8 / 2 / 2**30, rel=0.01, abs=0.001)
    assert parts["optimizer_state"] == pytest.approx(trained * 8 / 2 / 2**30, rel=0.01)


def test_a_mixture_counts_all_its_experts(plan, tmp_path):
    mixtral = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 4}
    found = plan(toys.write_shape(tmp_path, "llama-3.1-8b", **mixtral), "--gpu A100 --world_size 1")
    weights = 4 * (8 * 3 * 4096 * 14336 + 2 * 4096 * 5120)
    assert found["breakdown"]["frozen_layers"] == pytest.approx(weights * 4.127 / 8 / 2**30, rel=0.01)


def test_ddp_is_suggested_where_the_model_fits_whole_and_time_is_a_projection(plan):
    flags = "--world_size 2 --host_memory 64 --context_length 512 --dataset_samples 1000"
    words = plan(LLAMA_8B, f"{flags} --gpu 4090", words=True)
    assert "--sharding_strategy ddp would be faster" in words
    assert "Projection for the RTX 4090, not a measurement" in words
    slow, fast = (plan(LLAMA_8B, f"{flags} --gpu {card} --sharding_strategy ddp") for card in (3090, 4090))
    assert fast["faster"] is None
    # Two passes of two FLOPs for each of 7.5 billion weights, on two cards at their peak.
    ceiling = 2 * 165.2e12 / (4 * 7.5e9)
    assert slow["projection"]["tokens_per_second"] < fast["projection"]["tokens_per_second"] < ceiling
    assert fast["projection"]["hours"] == pytest.approx(512e3 / fast["projection"]["tokens_per_second"] / 3600, rel=0.1)


def test_a_card_without_bf16_is_planned_as_it_would_train(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    names = [command._described_precision(Config(**flags)).name for flags in ({"gpu_memory": 15}, {"gpu": "L4"})]
    assert names == ["fp16_autocast", "bf16"]
