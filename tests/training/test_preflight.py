"""What `train` does with its plan: the `auto` settings, refusals, and a GPU that holds less than was thought."""

import re
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import fsdpqlora
from fsdpqlora import Config, UserError, engine
from fsdpqlora.distributed.rendezvous import join_world
from fsdpqlora.distributed.world import World
from fsdpqlora.model.build import parallelize_and_load
from fsdpqlora.model.runner import ModelRunner
from fsdpqlora.system.logging import console
from fsdpqlora.system.resources import GIB
from fsdpqlora.training import preflight
from fsdpqlora.training.callbacks.allocator_watch import AllocatorWatch
from fsdpqlora.training.step import TrainStep
from tests.support import oracle, toys
from tests.support.oracle import SGD

on_a_gpu = pytest.mark.skipif(toys.DEVICE == "cpu", reason="needs a GPU")
KEEP = {"use_gradient_checkpointing": False, "use_cpu_offload": False, "use_activation_cpu_offload": False}
SMALLEST = {"use_gradient_checkpointing": True, "use_cpu_offload": True, "use_activation_cpu_offload": True}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    model = toys.write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=6)
    return {"model_name": model, "init_adapter": oracle.write_random_adapter(tmp_path_factory.mktemp("start"), model)}


def counts(plan):
    return plan["recompute_layers"], plan["activation_offload_layers"], plan["offload_layers"]


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a toy model is lost among a real GPU's allowances")
@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.slow
def test_auto_raises_each_setting_only_as_far_as_needed_and_keeps_the_result(train, deep, world_size):
    flags = deep | SGD | {"batch_size": 12 // world_size, "lora_dropout": 0.2}
    roomy, tight = (train(world_size, gpu_memory=9, **flags, **by_hand) for by_hand in (KEEP, SMALLEST))
    most, least = (run.record["plan"]["gpu_gib"] for run in (roomy, tight))
    some, more = (train(world_size, gpu_memory=least + (most - least) * share, **flags) for share in (0.6, 0.01))
    too_little = least - 0.05 * (most - least)  # for the step as one micro-batch
    split = train(world_size, **flags | {"batch_size": "auto", "rows_per_step": 12, "gpu_memory": too_little})
    assert 0 < counts(some.record["plan"])[0] < 6
    assert counts(some.record["plan"])[1:] == (0, 0)
    assert counts(more.record["plan"])[0] == 6
    assert counts(more.record["plan"])[1] > 0
    assert split.record["plan"]["micro_steps"] > 1
    assert "recomputed" in some.output
    start, expected = oracle.read_adapter(deep["init_adapter"]), oracle.read_adapter(roomy.folder)
    for run in (tight, some, more, split):
        assert oracle.relative_distance(start, oracle.read_adapter(run.folder), expected) < 1e-4


def test_rows_per_step_sets_the_step_whatever_the_batch_size(train, rows):
    run = train(toys.TWO, rows_per_step=5, batch_size=2)
    tokens = [sum(len(row["input_ids"]) for row in rows[first : first + 5]) for first in (0, 5, 10)]
    assert [step["tokens"] for step in run.steps] == tokens


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"host_memory": 0.5}, r"does not fit.*--host_memory \d"),
        ({"gpu_memory": 0.5}, r"does not fit.*--gpu_memory \d"),
        ({"offload_layers": 3}, "has 2 that can be offloaded"),
        ({"rows_per_step": 5, "gradient_accumulation_steps": 2}, "make 2"),
        ({"gpu": "GeForce 2"}, "RTX 4090"),
    ],
)
def test_refusals_leave_nothing_behind(train, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(output_dir=tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()


def train_with_no_ram_free(config):
    with patch.object(preflight, "free_memory", lambda: 0):
        return fsdpqlora.train(config)


def test_a_cpu_does_not_try_to_hold_what_was_planned_for_gpus(ranks, llama, rows_file, tmp_path):
    config = Config(model_name=llama, dataset=rows_file, output_dir=tmp_path, device="cpu", gpu="4090")
    with pytest.raises(UserError, match="on the CPU, where the tensors"):
        ranks.call(1, train_with_no_ram_free, config)


def train_where_rank_1_needs_offload(config):
    dry_run, tried = preflight._dry_run, []

    def running_out(*_):
        raise torch.OutOfMemoryError("out of memory")

    def failing(job, plan, kernels, world):
        assert not any(block() for block in tried), "the last dry run still has its memory"
        if world.rank == world.size - 1 and not plan.policy.offloaded:
            kernels = replace(kernels, swiglu_backward=running_out)
        dry_run(job, plan, kernels, world)

    def watched(model, *others, **keywords):
        tried.extend(map(weakref.ref, model.blocks))
        parallelize_and_load(model, *others, **keywords)

    with patch.object(preflight, "_dry_run", failing), patch.object(preflight, "parallelize_and_load", watched):
        return fsdpqlora.train(config)


def test_running_out_in_the_dry_run_leads_to_safer_settings_or_names_the_flag(ranks, llama, rows_file, tmp_path):
    flags = {"model_name": llama, "dataset": rows_file, "max_steps": 1, "gpu_memory": 4, "device": toys.DEVICE}
    flags["sharding_strategy"] = "full_shard"
    record = ranks.call(toys.TWO, train_where_rank_1_needs_offload, Config(output_dir=tmp_path / "a", **flags))[0]
    assert (record["status"], record["plan"]["offload_layers"]) == ("finished", 2)
    assert "ran out of GPU memory. Continuing with" in ranks.output
    by_hand = Config(output_dir=tmp_path / "b", use_cpu_offload=False, **flags)
    with pytest.raises(UserError, match=r"ran out of memory.*leave out --use_cpu_offload"):
        ranks.call(toys.TWO, train_where_rank_1_needs_offload, by_hand)


def train_where_rank_1_thrashes_without_offload(config):
    dry_run, retries = preflight._dry_run, [5]  # from before the dry run

    def thrashing(job, plan, kernels, world):
        dry_run(job, plan, kernels, world)
        retries[0] += world.rank == world.size - 1 and not plan.policy.offloaded

    with (
        patch.object(preflight, "_dry_run", thrashing),
        patch.object(World, "allocation_retries", lambda _: retries[0]),
    ):
        return fsdpqlora.train(config)


@pytest.mark.slow
def test_a_dry_run_that_thrashes_counts_as_too_tight(train):
    flags = {"max_steps": 1, "gpu_memory": 4}
    run = train(toys.TWO, train_where_rank_1_thrashes_without_offload, **flags)
    assert run.record["plan"]["offload_layers"] == 2
    assert "too little GPU memory to be fast. Continuing with" in run.output
    run = train(toys.TWO, train_where_rank_1_thrashes_without_offload, **flags, **KEEP)
    assert run.record["status"] == "finished"
    assert "free its cache" not in run.output, "the dry run's retries are not a step's"
    assert re.search("steps will be slow.* To fix that, leave out --use_gradient_checkpointing", run.output)


def train_on_a_card_that_others_use(config):
    agree = engine.agree_on_machine
    with patch.object(engine, "agree_on_machine", lambda *arguments: replace(agree(*arguments), held_back=GIB)):
        return fsdpqlora.train(config)


def test_the_dry_run_leaves_room_for_other_programs(train):
    run = train(1, train_on_a_card_that_others_use, max_steps=1, gpu_memory=4, verbose=True)
    assert re.search(r"with 1\.0\d held back", run.output)


def watch_steps_where_rank_1_retries(config):
    retries = [5]  # from the dry run
    with (
        join_world(config) as world,
        console(world.is_main, verbose=False),
        patch.object(World, "allocation_retries", lambda _: retries[0]),
    ):
        state = SimpleNamespace(world=world)
        watch = AllocatorWatch(state)
        watch.on_train_begin()
        for step in range(1, 16):
            state.step = step
            retries[0] += world.rank == world.size - 1 and step > 2
            watch.on_step_end(None, {})


def test_steps_that_thrash_are_warned_of_without_flooding(ranks):
    ranks.call(toys.TWO, watch_steps_where_rank_1_retries, Config(device=toys.DEVICE))
    found = re.findall(r"In step (\d+), rank (\d) .* slowed (\d+) step", ranks.output)
    assert found == [("3", str(toys.TWO - 1), "1"), ("12", str(toys.TWO - 1), "10")]


def train_retrying_allocations(config):
    with patch.object(World, "allocation_retries", side_effect=range(100)):
        return fsdpqlora.train(config)


def test_a_run_warns_of_a_step_that_thrashes(train):
    assert "In step 1, rank 0 was so short" in train(1, train_retrying_allocations, max_steps=2).output


def train_printing_documents(config):
    forward = ModelRunner.forward

    def printing(runner, batch, *others):
        print(f"documents: {len(batch.seq_lens)}")
        return forward(runner, batch, *others)

    with patch.object(ModelRunner, "forward", printing):
        return fsdpqlora.train(config)


@pytest.mark.parametrize("flags", [{"packing": True}, {"batch_size": 21, "rows_per_step": 42}], ids=str)
def test_the_dry_run_has_as_many_documents_as_any_micro_batch(train, tmp_path, flags):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", toys.token_rows([120, 120] + [2] * 40 + [3] * 42))
    run = train(1, train_printing_documents, dataset=data, gpu_memory=4, **flags)
    tried, steps = (
        [int(count) for count in re.findall(r"documents: (\d+)", part)] for part in run.output.split("Training ")
    )
    assert max(tried) >= max(steps) > 20


@pytest.mark.slow
def test_train_says_what_typed_flags_cost(train):
    flags = {"gpu": "4090", "precision": "bf16", "rows_per_step": 12, "max_steps": 1}
    run = train(toys.TWO, sharding_strategy=..., **flags)
    assert re.search(r"--batch_size 1 costs? \d\d% of the projected speed", run.output)
    assert "projected speed" not in train(toys.TWO, **flags, **toys.DEFAULTS).output


def train_with_a_plan_that_is_too_hopeful(config):
    with patch("fsdpqlora.planning.memory.FRAGMENTS", -(2**30)):
        return fsdpqlora.train(config)


@on_a_gpu
@pytest.mark.gpu_check
def test_a_real_gpu_that_runs_out_continues(ranks, tmp_path):
    model = toys.write_shape(tmp_path / "model", "llama-3.1-8b", num_hidden_layers=12, vocab_size=1000)
    flags = {"dataset": "dummy", "max_steps": 2, "lora_rank": 8, "random_weights": True, "kernels": "torch"}
    flags["batch_size"] = 1
    config = Config(model_name=model, output_dir=tmp_path / "run", gpu_memory=4.5, **flags)
    assert ranks.call(1, train_with_a_plan_that_is_too_hopeful, config)[0]["status"] == "finished"
    assert "ran out of GPU memory. Continuing with" in ranks.output


def train_forbidding_waits(config):
    accumulate = TrainStep.accumulate_gradients

    def strictly(train_step, number, *rest):
        torch.cuda.set_sync_debug_mode("error" if number > 1 else "default")
        try:
            return accumulate(train_step, number, *rest)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with patch.object(TrainStep, "accumulate_gradients", strictly):
        return fsdpqlora.train(config)


@on_a_gpu
@pytest.mark.gpu_check
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_real_gpu_is_not_waited_for_within_a_step(ranks, llama, rows_file, tmp_path, world_size):
    config = Config(model_name=llama, dataset=rows_file, output_dir=tmp_path, rows_per_step=4, **SMALLEST)
    config = replace(config, batch_size=1, sharding_strategy="full_shard")
    assert ranks.call(world_size, train_forbidding_waits, config)[0]["steps"] == 3


@pytest.mark.slow
def test_random_weights_need_only_the_config_and_are_the_same_on_any_ranks(train, llama, tmp_path):
    (tmp_path / "config.json").write_text((llama / "config.json").read_text())
    flags = {"model_name": tmp_path, "random_weights": True, "dataset": "dummy", "context_length": 16, "max_steps": 2}
    one, two = (train(size, rows_per_step=2, **flags) for size in (1, toys.TWO))
    assert "weights are random" in one.output
    assert [step["loss"] for step in one.steps] == pytest.approx([step["loss"] for step in two.steps], rel=1e-5)
    assert all(4 < step["loss"] < 8 and step["grad_norm"] > 0 for step in one.steps)
