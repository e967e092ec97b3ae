"""The plan for generating, against the real generator on fake tensors."""

import pytest

from fsdpqlora.cli import main
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.planning.memory import FRAGMENTS
from tests.support import commands, toys

GIB = 2**30
TWO_4090S = {"gpu": 4090, "world_size": 2, "host_memory": 64, "dataset": "dummy", "batch_size": 1}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("shape", "context", "layers", "widest"),
    [("llama-3.1-70b", 8192, 80, 28672), ("gpt-oss-120b", 4096, 36, 2880), ("qwen3.5-122b-a10b", 512, 4, 8704)],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_large_model_generates_within_two_cards_and_no_weight_crosses(tmp_path, shape, context, layers, widest):
    model = toys.write_shape(tmp_path, shape, num_hidden_layers=layers)
    flags = {"model_name": model, "context_length": context, "generate": True, "precision": "bf16"}
    flags |= {
        "random_weights": True,
        "dataset": "dummy",
        "sharding_strategy": "full_shard",
        "gpu_memory": 23.5,
        "host_memory": 64,
    }
    found = commands.on_the_fake_accelerator({shape: flags})[shape]
    assert "error" not in found, found["error"]
    planned = found["planned"]
    tensors = sum(planned.values()) - planned["allocator_pools"] - planned["cuda_context"]
    assert found["fits"] and sum(planned.values()) <= 23.5 * GIB and len(found["answer"]) == 2
    # The plan holds back two layers' keys and values for copies. That is most of a cache for one layer of attention.
    held_back = planned["kv_cache"] * 2 / 3 if layers == 4 else 0
    assert found["traced"] <= tensors <= found["traced"] + held_back + GIB
    # The last step only decodes.
    sent = [shapes[-1] for _, shapes in found["collectives"]]
    assert 4 * layers <= len(sent) <= 8 * layers and all(rows <= 64 and width <= widest for rows, width in sent)
    assert not found["waits"]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ("llama-3.1-70b", {"gpu_memory": 10}),
        ("llama-3.1-70b", {"gpu_memory": 10, "offload_layers": 4}),
        ("gpt-oss-120b", {"gpu_memory": 23.5, "offload_layers": 2, "expert_parallel": False}),
        ("llama-3.1-8b", {"gpu_memory": 23.5, "train_type": "full"}),
    ],
    ids=["70b", "offloaded", "experts", "full"],
)
def test_generating_between_steps_stays_within_its_plan(tmp_path, shape, flags):
    flags = flags | {"model_name": toys.write_shape(tmp_path, shape, num_hidden_layers=6), "precision": "bf16"}
    flags |= {"random_weights": True, "dataset": "dummy", "context_length": 512, "answer_context": 2048}
    found = commands.on_the_fake_accelerator({shape: flags | {"rows_per_step": 2}})[shape]
    assert "error" not in found, found["error"]
    tensors = sum(found["planned"].values()) - FRAGMENTS - Machine(2, 2, 1, 1).context
    assert found["fits"] and 0.6 * tensors < found["traced"] <= tensors


ROLLOUTS = {"objective": "grpo", "rows_per_step": 8, "context_length": 256, "max_new_tokens": 512, "batch_size": "auto"}
ROLLOUTS |= {
    "model_name": str(toys.SHAPES / "llama-3.1-70b"),
    "dataset": "dummy",
    "gpu_memory": 23.5,
    "host_memory": 64,
}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_both_phases_of_a_70b_grpo_step_stay_within_the_plan(llama):
    flags = ROLLOUTS | {"random_weights": True, "precision": "bf16", "reward": "tests.grpo.rewards.low_tokens"}
    found = commands.on_the_fake_accelerator({"grpo": flags | {"tokenizer_name": str(llama)}})["grpo"]
    assert "error" not in found, found["error"]
    assert found["fits"]
    for phase in (found, found["training"]):
        tensors = sum(phase["planned"].values()) - phase["planned"].get("allocator_pools", FRAGMENTS)
        assert 0.85 * tensors < phase["traced"] + Machine(2, 2, 1, 1).context <= tensors


@pytest.mark.slow
def test_grpo_trades_layers_for_a_kv_cache_and_projects_its_step(as_json):
    flags = ROLLOUTS | {"gpu": "4090", "world_size": 2}
    plan = as_json("plan", **flags)
    fewest = as_json("plan", **flags, offload_layers=plan["offload_layers"] - 8)
    assert plan["fits"] and plan["num_generations"] == 8 and plan["scoring"]["context_length"] == 768
    assert plan["scoring"]["cache_tokens"] > fewest["scoring"]["cache_tokens"]
    assert plan["projection"]["sampling_seconds"] < plan["projection"]["step_seconds"]
    assert plan["projection"]["step_seconds"] < fewest["projection"]["step_seconds"]
    with_kl = as_json("plan", **flags, beta=0.1)
    assert with_kl["host_breakdown"]["initial_weights"] == pytest.approx(207e6 * 4 / 2**30, rel=0.01)
    long = as_json("plan", **flags | {"max_new_tokens": 8192, "batch_size": 1})
    assert long["fits"] and long["batch_size"] < 8, "a group is split"


@pytest.mark.slow
def test_a_metric_gets_its_kv_cache_without_changing_how_steps_are_split(as_json):
    flags = {"model_name": toys.SHAPES / "llama-3.1-70b", "eval_fraction": 0.1} | TWO_4090S | {"batch_size": "auto"}
    plain, short, long = (
        as_json("plan", **flags, **more)
        for more in ({}, {"metric": "gone.py:f"}, {"metric": "number", "max_new_tokens": 30000})
    )
    for name in ("batch_size", "sharding_strategy", "slice_tokens", "fits"):
        assert plain[name] == short[name] == long[name]
    assert plain["scoring"] is None and plain["offload_layers"] == short["offload_layers"] < long["offload_layers"]
    assert short["scoring"]["cache_tokens"] > 2048 and long["scoring"]["cache_tokens"] > 32000
    fixed = as_json("plan", **flags, offload_layers=plain["offload_layers"], metric="number", max_new_tokens=30000)
    assert not fixed["fits"] and "a lower --max_new_tokens" in fixed["changes_that_fit"]


@pytest.mark.slow
def test_what_trains_at_a_context_generates_at_it(as_json):
    found = as_json("plan", model_name=toys.SHAPES / "llama-3.1-70b", context_length=32768, **TWO_4090S)
    generation = found["generation"]
    assert found["fits"] and generation["fits"] and generation["cache_tokens"] >= 32768
    assert generation["breakdown"]["kv_cache"] == pytest.approx(generation["cache_tokens"] * 160 / 2**20, rel=0.03)
    assert generation["sharding_strategy"] == "full_shard" and generation["offload_layers"] > 0


@pytest.mark.slow
def test_a_model_that_fits_one_card_is_held_whole_and_its_speed_is_projected(as_json, capsys):
    flags = {"model_name": toys.SHAPES / "llama-3.1-8b"} | TWO_4090S
    generation = as_json("plan", **flags)["generation"]
    assert (generation["sharding_strategy"], generation["offload_layers"]) == ("ddp", 0)
    # No faster than the card can read 4.3 GiB of weights for each token.
    assert 5 < generation["one_answer_tokens_per_second"] < 1008e9 / (4.3 * GIB) < generation["tokens_per_second"]
    assert main(["plan", *commands.as_flags(**flags)]) == 0
    assert "Generating at a context of 2,048 tokens fits: ddp on 2 ranks" in capsys.readouterr().out


@pytest.mark.slow
def test_layers_stream_from_the_disk_only_when_ram_is_short(as_json):
    flags = {"model_name": toys.SHAPES / "llama-2-70b", "context_length": 256} | TWO_4090S | {"world_size": 1}
    ample, short = (as_json("plan", **flags | {"host_memory": size})["generation"] for size in (64, 12))
    assert ample["disk_layers"] == 0 < short["disk_layers"] and short["fits"] and short["host_gib"] <= 12


@pytest.mark.slow
def test_experts_that_the_ranks_cannot_split_are_gathered_only_as_a_last_resort(as_json):
    flags = {"model_name": toys.SHAPES / "gpt-oss-120b", "context_length": 256} | TWO_4090S | {"world_size": 3}
    ample, short = (as_json("plan", **flags | {"host_memory": size})["generation"] for size in (256, 64))
    assert (ample["sharding_strategy"], short["sharding_strategy"]) == ("ddp", "full_shard")
    assert ample["one_answer_tokens_per_second"] > 5 * short["one_answer_tokens_per_second"]
