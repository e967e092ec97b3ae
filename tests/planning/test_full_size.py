"""`plan` with experts in place, the weight cache and layers on the disk."""

import random
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from fsdpqlora import cli
from fsdpqlora.model.hf.meta_model import init_on_meta
from tests.support import commands, toys

TWO_4090S = {"gpu": 4090, "world_size": 2}
GIB = 2**30


def short_examples(path, prefix=0):
    """About as long as GSM8K's."""
    lengths = random.Random(0).choices(range(120, 311), k=1000)
    return toys.write_jsonl(path, toys.with_prefix(toys.token_rows(lengths), prefix))


@pytest.mark.slow
def test_gpt_oss_keeps_its_experts_in_place_on_short_examples(as_json, tmp_path):
    flags = {"model_name": toys.SHAPES / "gpt-oss-120b", "dataset": short_examples(tmp_path / "rows.jsonl")}
    found, gathered = (
        as_json("plan", host_memory=64, expert_parallel=each, **flags, **TWO_4090S) for each in ("auto", False)
    )
    assert (found["fits"], found["expert_parallel"], found["disk_layers"]) == (True, True, 0)
    assert found["projection"]["tokens_per_second"] >= 1400 > 2 * gathered["projection"]["tokens_per_second"]
    assert not found["weight_cache"]  # its files are in 4 bits already


@pytest.mark.slow
def test_deepseek_v3_fits_two_cards_and_128_gib(as_json):
    found = as_json("plan", model_name=toys.SHAPES / "deepseek-v3", host_memory=128, dataset="dummy", **TWO_4090S)
    assert (found["fits"], found["expert_parallel"], found["prefetches"]) == (True, True, True)
    assert found["projection"]["tokens_per_second"] >= 250
    assert "a drive assumed to read 6 GB/s" in found["projection"]["assumptions"]
    read = 2 * found["disk_layers"] * 256 * 3 * 7168 * 2048 * 0.516  # the experts, in both passes
    assert found["projection"]["tokens_per_second"] <= 16 * 2048 / (read / 6e9)
    assert 360e9 / GIB < found["disk_breakdown"]["weight_cache"] < 367e9 / GIB  # with a draft layer of 15 GB
    assert found["disk_gib"] < 400


def test_a_model_with_experts_larger_than_any_ram_is_built():
    config = AutoConfig.from_pretrained(toys.SHAPES / "deepseek-v3", num_hidden_layers=4, moe_intermediate_size=2**19)
    assert all(weight.is_meta for weight in init_on_meta(config, torch.float32, "eager", False).parameters())


@pytest.mark.slow
def test_a_dense_model_streams_under_ddp_only_when_ram_is_short(as_json):
    flags = {"model_name": toys.SHAPES / "llama-2-70b", "dataset": "dummy", "gpu": 4090, "batch_size": 4}
    ample, short = (as_json("plan", world_size=1, host_memory=size, **flags) for size in (64, 16))
    assert ample["disk_layers"] == 0 < short["disk_layers"] and short["fits"]
    assert short["disk_layers"] + short["offload_layers"] in range(ample["offload_layers"], 81)
    refused = as_json("plan", world_size=1, host_memory=16, weight_cache=False, **flags)
    assert not refused["fits"] and "leave out --weight_cache" in refused["changes_that_fit"]
    assert not as_json("plan", world_size=1, host_memory=64, use_cpu_offload=False, **flags)["fits"]
    assert as_json("plan", world_size=2, host_memory=64, disk_layers=3, **flags)["sharding_strategy"] == "ddp"


@pytest.mark.slow
def test_the_disk_of_a_described_machine_is_the_least_that_the_run_needs(as_json, capsys):
    flags = {"model_name": toys.SHAPES / "llama-2-70b", "batch_size": 1, "context_length": 64, "host_memory": 64}
    flags |= {"dataset": "dummy", "sharding_strategy": "full_shard"} | TWO_4090S
    cached, plain = (as_json("plan", weight_cache=each, **flags) for each in ("auto", False))
    weights = (68.45e9 * 0.516 + 2 * 32000 * 8192 * 2) / GIB
    assert cached["disk_breakdown"]["weight_cache"] == pytest.approx(weights, rel=0.002)
    outputs = plain["disk_gib"] - 128.5
    assert weights + 2 * 5e9 / GIB < cached["disk_gib"] - outputs < weights + 4 * 5e9 / GIB
    assert cached["first_step_minutes"]["first"] == pytest.approx(138e9 * 8 / 1e9 / 60, abs=1)
    assert cached["first_step_minutes"]["later"] < plain["first_step_minutes"]["later"]
    assert cli.main(["plan", *commands.as_flags(**flags)]) == 0
    assert "and a drive assumed to read 6 GB/s" in capsys.readouterr().out


def test_this_machines_drive_is_measured_and_its_files_are_kept(as_json, llama, rows_file, weight_cache):
    found = as_json("plan", model_name=llama, dataset=rows_file, disk_layers=2, batch_size=1, world_size=1)
    assert found["drive_is_measured"] and found["drive_gbps"] != 6
    assert (found["weight_cache"], found["keeps_model_files"]) == (True, True)
    assert not list(weight_cache.iterdir())


def test_a_disk_without_room_for_the_cache_is_named(as_json, llama, rows_file, weight_cache, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    found = as_json("plan", model_name=llama, dataset=rows_file, weight_cache=True, batch_size=1, world_size=1)
    assert "The weight cache of" in found["download_problem"]


@pytest.mark.slow
def test_a_system_prompt_is_counted_once_unless_dropout_acts(as_json, tmp_path):
    flags = {"model_name": toys.SHAPES / "llama-3.1-8b", "dataset": short_examples(tmp_path / "rows.jsonl", 500)}
    shared, alone = (as_json("plan", gpu="H100", world_size=1, lora_dropout=each, **flags) for each in (0, 0.1))
    assert (shared["common_prefix_tokens"], alone["common_prefix_tokens"]) == (500, 0)
    assert 2 < shared["projection"]["tokens_per_second"] / alone["projection"]["tokens_per_second"] < 715 / 215
