"""`fsdpqlora plan`, from config.json alone."""

import json
import random
import re
import shutil
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fsdpqlora import Config, UserError, cli
from fsdpqlora.commands import plan as command
from fsdpqlora.config.recipes import RECIPES
from fsdpqlora.export.gguf import LlamaCpp
from fsdpqlora.kernels.gpu.varlen_attention import varlen_attention
from fsdpqlora.planning.hardware.gpus import find_gpu, named_gpu
from fsdpqlora.planning.planner import Planner
from fsdpqlora.planning.tracing.op_counter import OpCounter
from tests.support import commands, hub, toys

TWO_CARDS = "--gpu_memory 23.5 --world_size 2 --host_memory 64 --precision bf16 --batch_size 2"
TWO_CARDS += " --sharding_strategy full_shard --lora_dropout 0.1"
TWO_4090S = "--gpu 4090 --world_size 2 --host_memory 64"
LLAMA_70B, LLAMA_8B = toys.SHAPES / "llama-2-70b", toys.SHAPES / "llama-3.1-8b"


@pytest.fixture(scope="module", autouse=True)
def one_probe_for_all_llamas():
    layouts, find = {}, command.probe_model

    def remembered(architecture, config):
        if architecture.model_type not in layouts:
            layouts[architecture.model_type] = find(architecture, config)
        return layouts[architecture.model_type]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "probe_model", remembered)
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
@pytest.mark.quick("16")
def test_70b_fits_two_cards(plan, rank, context, most_host):
    found = plan(LLAMA_70B, f"{TWO_CARDS} --lora_rank {rank} --context_length {context}")
    assert found["fits"]
    assert 22.5 < found["gpu_gib"] <= 23.5, "it gives up more speed than it must"
    assert found["host_gib"] <= most_host
    adapter_gib = rank * 0.0482  # in the result, and with AdamW's two moments in three checkpoints
    cache_gib, few_files_gib = 33.9, (1.7e9 + 3 * 5e9) / 2**30
    assert found["disk_gib"] == pytest.approx(cache_gib + few_files_gib + 10 * adapter_gib, abs=0.2)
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
    assert found["host_breakdown"]["offloaded_layers"] == pytest.approx(32.9, abs=0.1), "it is not rounded up"
    assert found["host_gib"] <= 48


@pytest.mark.parametrize(
    ("shape", "flags"), [("llama-3.1-70b", ""), ("qwen2.5-72b", ""), ("llama-2-70b", "--world_size 1 --lora_rank 16")]
)
@pytest.mark.slow
def test_what_else_fits_in_64_gib(plan, shape, flags):
    found = plan(toys.SHAPES / shape, f"{TWO_CARDS} --context_length 512 {flags}")
    assert found["fits"]
    is_spared_the_offload = shape == "llama-3.1-70b"
    assert found["embedding_on_host"] if is_spared_the_offload else found["offload_layers"] > 0


@pytest.mark.slow
def test_70b_fits_a_context_of_32768_in_slices(plan):
    flags = "--gpu_memory 23.5 --world_size 2 --host_memory 96 --context_length 32768 --batch_size 1"
    found = plan(toys.SHAPES / "llama-3.1-70b", f"{flags} --sharding_strategy full_shard")
    assert (found["fits"], found["slice_tokens"], found["micro_batch_tokens"]) == (True, 2048, 32768)


@pytest.mark.slow
def test_plan_says_what_int8_would_gain(plan):
    flags = f"{TWO_4090S} --context_length 2048 --batch_size 4 --sharding_strategy full_shard"
    exact, int8 = plan(LLAMA_70B, flags), plan(LLAMA_70B, f"{flags} --int8_matmul")
    assert exact["int8_tokens_per_second"] == pytest.approx(int8["projection"]["tokens_per_second"], abs=0.1)
    # 373 G INT8 operations per token, at 60% of 660 T a second on each card, cannot be done faster than this.
    assert 1000 < exact["int8_tokens_per_second"] < 2 * 0.6 * 660e12 / 373e9
    assert (exact["slice_tokens"], int8["int8_tokens_per_second"]) == (0, None)


@pytest.mark.slow
def test_a_full_fine_tune_does_not_fit(plan):
    found = plan(LLAMA_70B, f"{TWO_CARDS} --context_length 512 --train_type full --lora_dropout 0")
    assert not found["fits"]
    assert "--train_type qlora" in found["changes_that_fit"]


@pytest.mark.slow
def test_flags_given_by_hand_win_and_each_named_change_fits(plan):
    flags = "--gpu_memory 10 --world_size 1 --host_memory 64 --batch_size 4 --use_cpu_offload false --lora_rank 64"
    flags += " --slice_tokens 0"
    found = plan(LLAMA_8B, flags)
    assert (found["fits"], found["offload_layers"]) == (False, 0)
    leave_out, *changes = found["changes_that_fit"]
    assert leave_out == "leave out --use_cpu_offload and --slice_tokens"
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


@pytest.mark.slow
def test_activations_stay_where_weights_take_less_ram(plan):
    found = plan(LLAMA_70B, f"{TWO_CARDS} --context_length 1100 --host_memory 23 --lora_rank 64")
    assert (found["fits"], found["activation_offload"]) == (True, False)


def test_a_cards_name_never_means_another_size():
    assert [named_gpu(name).gib for name in ("a100-40GB", "A100 80GB", "NVIDIA GeForce RTX4090")] == [39, 79, 23.5]
    with pytest.raises(UserError, match="--gpu_memory"):
        named_gpu("4090 Laptop")


@pytest.mark.parametrize(
    ("typed", "reported", "gib"),
    [
        ("T4 16GB", "Tesla T4", 14.6),
        ("V100", "Tesla V100-SXM2-16GB", 15.7),
        ("V100-32GB", "Tesla V100-PCIE-32GB", 31.7),
        ("A10G", "NVIDIA A10G", 22),
        ("A6000", "NVIDIA RTX A6000", 47.4),
        ("L40S 48GB", "NVIDIA L40S", 44.4),
        ("RTX PRO 6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 94.9),
    ],
)
def test_the_cards_that_people_rent_are_known(typed, reported, gib):
    assert named_gpu(typed) == find_gpu(reported)
    assert (named_gpu(typed).gib, named_gpu(typed).has_bf16) == (gib, "Tesla" not in reported)


@pytest.mark.slow
def test_a_t4_is_planned_in_fp16_and_gets_no_advice_that_it_cannot_take(plan, tmp_path, capsys):
    model = toys.write_shape(tmp_path, "llama-3.1-8b", num_hidden_layers=2)
    flags = "--gpu T4 --host_memory 64 --batch_size 1 --rows_per_step 16 --context_length 128 --dataset dummy"
    found = plan(model, flags)
    assert (found["precision"], found["fits"], found["int8_tokens_per_second"]) == ("fp16_autocast", True, None)
    changes = plan(model, f"{flags} --gpu_memory 4.2")["changes_that_fit"]
    assert changes and "--precision bf16" not in changes
    for refused, message in (("--precision=bf16", "has no bf16"), ("--int8_matmul", "capability 8.0")):
        assert cli.main(["plan", f"--model_name={model}", "--gpu=T4", refused]) == 2
        assert message in capsys.readouterr().err


def on_lanes(lanes, **flags):
    return command.make_plan(Config(**flags), None, lanes)


@pytest.mark.slow
def test_few_lanes_make_a_short_70b_step_faster_by_ddp():
    flags = {"model_name": LLAMA_70B, "gpu": "4090", "world_size": 2, "host_memory": 96, "context_length": 200}
    flags |= {"dataset": "dummy", "rows_per_step": 16}
    wide, narrow, narrowest = (on_lanes(lanes, **flags)[0] for lanes in (16, 8, 4))
    assert [plan.strategy for plan in (wide, narrow, narrowest)] == ["full_shard", "ddp", "ddp"]
    sharded, found = on_lanes(4, sharding_strategy="full_shard", **flags)
    assert narrowest.tokens_per_second > 1.4 * sharded.tokens_per_second
    assert "5.5 GB/s from the host and 2.5 GB/s between GPUs" in found["projection"]["assumptions"]


def test_pcie_lanes_is_an_option_of_plan(plan, llama):
    found = plan(llama, "--gpu 4090 --world_size 2 --dataset dummy --batch_size 1 --pcie_lanes 8")
    assert (found["links"]["gather_gbps"], found["links"]["host_gbps"]) == (5, 11)
    assert cli.main(["plan", f"--model_name={llama}", "--gpu=4090", "--pcie_lanes=2"]) == 2


def test_lanes_need_a_gpu():
    with pytest.raises(UserError, match="--pcie_lanes needs a GPU"):
        on_lanes(8, model_name=LLAMA_8B, device="cpu")


@pytest.mark.slow
def test_the_allocators_pools_are_never_negative(plan):
    flags = f"{TWO_4090S} --sharding_strategy ddp --batch_size 1 --gradient_accumulation_steps 2 --lora_rank 64"
    assert plan(LLAMA_8B, f"{flags} --context_length 64 --dataset dummy")["breakdown"]["allocator_pools"] >= 0.3


@pytest.mark.parametrize(("window", "keys"), [(None, 512), (128, 120)])
def test_attention_counts_only_the_keys_that_a_query_sees(window, keys):
    """`keys` is the mean row sum of the mask of a document of 1,024 tokens, which has half of its diagonal more."""
    mask = torch.ones(1024, 1024).tril().triu(1 - (window or 1024))
    assert mask.sum(1).mean().item() == pytest.approx(keys, abs=0.5)
    with FakeTensorMode():
        query = torch.empty(1024, 4, 64, dtype=torch.bfloat16, requires_grad=True)
        cu_seqlens = torch.empty(2, dtype=torch.int32)
        with OpCounter(1024, 1) as counter:
            varlen_attention(query, query, query, cu_seqlens, 1024, 1.0, window).sum().backward()
    assert counter.phases["start"].flops == (2 + 5) * 2 * query.numel() * keys


@pytest.mark.slow
def test_the_disk_has_room_for_the_best_result_and_for_exporting(plan, llama, rows_file):
    flags = f"--gpu 4090 --dataset {rows_file} --batch_size 1 --lora_rank 512"
    plain, evaluated = (plan(llama, f"{flags} {more}") for more in ("", "--eval_fraction 0.2"))
    result = plain["breakdown"]["trainable_weights"]
    assert evaluated["disk_gib"] - plain["disk_gib"] == pytest.approx(2 * result, rel=0.05)
    found = plan(LLAMA_70B, f"{TWO_CARDS} --context_length 512 --dataset dummy")
    merged = 68_976_648_192 * 2 / 2**30  # Llama-2-70B's published count of parameters, in bf16
    assert found["disk_with_merge_gib"] - found["disk_gib"] == pytest.approx(merged, abs=0.01)
    needed = LlamaCpp("q4_k_m", Path(), None, None).bytes_needed(merged)
    assert found["disk_with_gguf_gib"] - found["disk_gib"] == pytest.approx(needed, abs=0.01)


def test_the_datas_own_lengths_count(plan, tmp_path):
    rows = toys.write_jsonl(tmp_path / "rows.jsonl", toys.token_rows([100, 30, 20, 50]))
    flags = f"--gpu 4090 --world_size 1 --host_memory 64 --rows_per_step 16 --dataset {rows}"
    found = plan(LLAMA_8B, flags)
    assert (found["lengths"], found["micro_batch_tokens"], found["recompute_layers"]) == ("data", 200, 0)


@pytest.mark.parametrize("train_type", [name for name in RECIPES if "custom" not in name])
@pytest.mark.quick("full")
def test_every_train_type_holds_what_its_format_takes(plan, tmp_path, train_type):
    model = toys.write_shape(tmp_path, "llama-3.1-8b", num_hidden_layers=10)
    parts = plan(model, f"--gpu H200 --world_size 2 --train_type {train_type} --sharding_strategy full_shard")[
        "breakdown"
    ]
    bits = {"bnb": 4.127, "hqq": 4.5, None: 16 * (train_type != "full")}[RECIPES[train_type].quantizer]
    layer, adapter = 218_103_808, 16 * 81_920
    if "dora" in train_type:
        adapter += 43_008  # a magnitude for each output
    trained = 10 * layer + 2 * 128256 * 4096 if train_type == "full" else layer if "pro" in train_type else 10 * adapter
    assert parts["frozen_layers"] == pytest.approx(10 * layer * bits / 8 / 2 / 2**30, rel=0.01, abs=0.001)
    assert parts["optimizer_state"] == pytest.approx(trained * 8 / 2 / 2**30, rel=0.01)


@pytest.mark.slow
def test_a_mixture_counts_all_its_experts(plan, tmp_path):
    mixtral = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 4}
    found = plan(toys.write_shape(tmp_path, "llama-3.1-8b", **mixtral), "--gpu A100 --world_size 1")
    weights = 4 * (8 * 3 * 4096 * 14336 + 2 * 4096 * 5120)
    assert found["breakdown"]["frozen_layers"] == pytest.approx(weights * 4.127 / 8 / 2**30, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["gpt-oss-120b", "qwen3.5-122b-a10b"])
def test_the_120b_class_fits_two_cards_with_no_flags(plan, shape):
    found = plan(toys.SHAPES / shape, TWO_4090S)
    assert found["fits"] and found["gpu_gib"] <= 23.5 and found["host_gib"] <= 64
    assert found["batch_size"] > 1


@pytest.mark.slow
def test_time_is_a_projection(plan):
    flags = "--world_size 2 --host_memory 64 --context_length 512 --dataset_samples 1000"
    slow, fast = (plan(LLAMA_8B, f"{flags} --gpu {gpu_spec}")["projection"] for gpu_spec in (3090, 4090))
    # Two passes of two FLOPs for each of 7.5 billion weights, on two cards at their peak.
    ceiling = 2 * 165.2e12 / (4 * 7.5e9)
    assert slow["tokens_per_second"] < fast["tokens_per_second"] < ceiling
    assert fast["hours"] == pytest.approx(512e3 / fast["tokens_per_second"] / 3600, rel=0.1)


@pytest.fixture(scope="module")
def short_rows(tmp_path_factory):
    """As many and as long as GSM8K's first thousand."""
    chance = random.Random(0)
    lengths = [int(chance.lognormvariate(5.33, 0.28)) for _ in range(1000)]
    return f"--dataset {toys.write_jsonl(tmp_path_factory.mktemp('short') / 'rows.jsonl', toys.token_rows(lengths))}"


@pytest.mark.parametrize("shape", ["llama-3.1-8b", "llama-3.1-70b"])
@pytest.mark.parametrize("is_short", [True, False], ids=["short rows", "full rows"])
@pytest.mark.slow
def test_no_flags_are_within_a_tenth_of_the_best_strategy_and_split(plan, monkeypatch, short_rows, shape, is_short):
    calls, real = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *arguments: calls.append(arguments) or real(*arguments))
    found = plan(toys.SHAPES / shape, f"{TWO_4090S} {short_rows if is_short else ''}")
    planner, config, workload, machine = calls[0]
    speeds = {}
    for strategy, size in product(("full_shard", "shard_grad_op", "ddp"), range(1, 9)):
        typed = replace(config, sharding_strategy=strategy, batch_size=size, rows_per_step=16)
        if (other := real(planner, typed, workload.with_flags(typed, 2), machine)).fits:
            speeds[strategy] = max(speeds.get(strategy, 0), other.tokens_per_second)
    assert (found["rows_per_step"], found["faster"]) == (16, None)
    assert found["projection"]["tokens_per_second"] >= 0.9 * max(speeds.values())
    assert (found["sharding_strategy"] == "full_shard") == (max(speeds.values()) < 1.1 * speeds["full_shard"])


@pytest.mark.slow
def test_auto_takes_ddp_only_where_the_ram_holds_it(plan, short_rows):
    flags = f"{TWO_4090S} {short_rows} --batch_size 1"
    roomy, tight = (plan(LLAMA_70B, f"{flags} --host_memory {gib}") for gib in (64, 24))
    assert (roomy["sharding_strategy"], tight["sharding_strategy"], tight["fits"]) == ("ddp", "full_shard", True)


@pytest.mark.slow
def test_fsdps_python_is_counted(plan, tmp_path):
    """Python bounds the speed of a layer this narrow, so sharding must slow it although its traffic is tiny."""
    model = toys.write_shape(tmp_path, "toy", num_hidden_layers=50)
    flags = (
        "--gpu A100 --dataset dummy --context_length 8 --batch_size 1 --max_steps 3600 --sharding_strategy full_shard"
    )
    alone, sharded = (plan(model, f"{flags} --world_size {size}")["projection"]["hours"] for size in (1, 2))
    assert sharded > 1.5 * alone


@pytest.mark.slow
def test_auto_shards_within_a_machine_where_the_network_is_slower(plan, monkeypatch):
    find = command.find_machine
    strategies = []
    for is_even in (True, False):
        monkeypatch.setattr(
            command, "find_machine", lambda *a, even=is_even: replace(find(*a), local_ranks=8, is_even=even)
        )
        flags = "--gpu_memory 30 --gpu H100 --world_size 16 --host_memory 40 --dataset dummy --context_length 512"
        strategies.append(plan(LLAMA_70B, flags)["sharding_strategy"])
    assert strategies == ["hybrid_full_shard", "full_shard"]


@pytest.mark.slow
def test_the_typed_flags_that_cost_speed_are_named_with_the_figure(plan, short_rows):
    flags = f"{TWO_4090S} {short_rows} --reentrant_checkpointing"  # which costs too little to be named
    slow, fast = (plan(LLAMA_8B, f"{flags} {more}") for more in ("--batch_size 1", ""))
    speeds = [found["projection"]["tokens_per_second"] for found in (slow, fast)]
    assert slow["faster"].startswith(f"--batch_size 1 costs {1 - speeds[0] / speeds[1]:.0%} of the projected speed")
    assert "16 examples instead of 2" in slow["faster"] and fast["faster"] is None
    assert plan(LLAMA_8B, f"{flags} --precision fp32")["faster"].startswith("--precision fp32 costs")
    accumulating = plan(LLAMA_8B, f"{flags} --gradient_accumulation_steps 8")
    assert accumulating["faster"].startswith("--gradient_accumulation_steps 8 costs")


def test_gpus_that_a_small_set_leaves_idle_are_named(plan):
    found = plan(LLAMA_8B, "--gpu 4090 --world_size 8 --host_memory 64 --dataset dummy --dataset_samples 64")
    assert "rows for only 2 of the 8 GPUs" in found["faster"]


@pytest.mark.slow
def test_it_says_how_long_and_how_much(plan, short_rows):
    found = plan(LLAMA_8B, f"{TWO_4090S} {short_rows} --num_epochs 3 --rows_per_step 16 --price 50")
    projection = found["projection"]
    assert (found["steps"], projection["tokens_per_second_range"]) == (3 * 63, None)
    assert projection["cost"] == pytest.approx(50 * projection["hours"], rel=1e-3)
    words = plan(LLAMA_8B, f"{TWO_4090S} {short_rows} --num_epochs 3 --rows_per_step 16 --price 50", words=True)
    assert "Steps: 189 of 16 examples" in words and "Projection for the RTX 4090, not a measurement" in words
    assert f"{60 * projection['hours']:.1f} minutes in all" in words and f"{projection['cost']:.2f} in all" in words


@pytest.mark.slow
def test_rows_of_unknown_length_give_a_range_that_holds_the_real_figure(plan, short_rows):
    flags = f"{TWO_4090S} --batch_size 1 --price 1"
    real, full = (plan(LLAMA_8B, f"{flags} {data}")["projection"] for data in (short_rows, "--dataset_samples 1000"))
    assert full["tokens_per_second_range"][1] == full["tokens_per_second"]
    for figure in ("tokens_per_second", "hours", "cost"):
        low, high = full[f"{figure}_range"]
        assert low <= real[figure] <= high
    words = plan(LLAMA_8B, f"{flags} --dataset alpaca", words=True)
    assert re.search(r"Time +[\d.]+ minutes to [\d.]+ minutes per million tokens", words)
    assert "On examples of 64 tokens, --batch_size 1 costs" in words


def test_a_price_needs_a_card(capsys):
    assert cli.main(["plan", f"--model_name={LLAMA_8B}", "--gpu_memory=24", "--price=1"]) == 2
    assert "--price needs a GPU" in capsys.readouterr().err


@pytest.mark.slow
def test_a_lower_rank_is_tried_with_more_ram(plan):
    flags = f"{TWO_4090S} --context_length 32768 --lora_rank 64 --batch_size 1"
    found = plan(toys.SHAPES / "llama-3.1-70b", flags)
    (change,) = (change for change in found["changes_that_fit"] if change.startswith("a lower rank and"))
    assert plan(toys.SHAPES / "llama-3.1-70b", f"{flags} {change[change.index('--') :].strip(')')}")["fits"]


def test_many_short_documents_take_attentions_workspace(plan, tmp_path):
    model = toys.write_shape(tmp_path, "llama-2-70b", num_hidden_layers=2)
    working = []
    for length in (2048, 4):
        rows = toys.write_jsonl(tmp_path / f"{length}.jsonl", toys.token_rows([length] * (2048 // length)))
        working.append(plan(model, f"--gpu H200 --dataset {rows} --packing")["breakdown"]["working"])
    assert working[0] < 2 < working[1] < 2 + working[0], "512 documents take 4 MiB each"


def test_a_card_without_bf16_is_planned_as_it_would_train(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    names = [command._described_precision(Config(**flags)).name for flags in ({"gpu_memory": 15}, {"gpu": "L4"})]
    assert names == ["fp16_autocast", "bf16"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"gpu_memory": 0.01, "use_gradient_checkpointing": False}, (0, True, 2)),
        ({"gpu_memory": 0.01, "use_activation_cpu_offload": False, "offload_layers": 1}, (2, False, 1)),
    ],
    ids=str,
)
def test_a_memory_setting_holds_even_where_auto_would_do_more(as_json, llama, rows_file, flags, expected):
    plan = as_json("plan", model_name=llama, dataset=rows_file, **flags)
    assert (plan["recompute_layers"], plan["activation_offload"], plan["offload_layers"]) == expected


@pytest.mark.slow
def test_dpo_of_70b_fits_two_cards_and_pays_for_its_reference(plan):
    flags = f"{TWO_4090S} --context_length 2048"
    dpo, simpo = (plan(toys.SHAPES / "llama-3.1-70b", f"{flags} --objective {name}") for name in ("dpo", "simpo"))
    assert dpo["fits"] and dpo["objective"] == "dpo"
    assert dpo["micro_batch_tokens"] % (2 * 2048) == 0
    assert 1.2 < simpo["projection"]["tokens_per_second"] / dpo["projection"]["tokens_per_second"] < 1.5


def test_a_resumable_run_is_planned_with_its_checkpoints_adapters(plan, train, llama, adapter, tmp_path):
    start = shutil.copytree(adapter, tmp_path / "start")  # of rank 5, which is not the default
    run = train(init_adapter=start, max_steps=1)
    shutil.rmtree(start)
    found = plan(llama, f"--output_dir {run.folder} --device {toys.DEVICE} --world_size 1 --max_steps 2")
    assert found["breakdown"]["trainable_weights"] == run.record["plan"]["breakdown"]["trainable_weights"]


def test_a_resumable_run_is_planned_at_its_commit(train, llama, tmp_path, capsys):
    run = train(max_steps=1)
    record = run.record | {"model_commit": "f" * 40, "config": run.record["config"] | {"model_name": "org/toy"}}
    (run.folder / "run.json").write_text(json.dumps(record))
    with hub.serve(llama) as (address, _), hub.client_of(address, tmp_path / "cache"):  # which lacks that commit
        assert cli.main(["plan", f"--output_dir={run.folder}", "--gpu=4090"]) == 2
    assert "org/toy has no such --revision" in capsys.readouterr().err
