"""The reference is the model as the run began. It is computed once, and kept."""

import json
import math
import os
import shutil
import signal
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch.distributed as dist

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.errors import Stopped
from fsdpqlora.export.redact import public_copy
from fsdpqlora.objectives.reference import ReferenceTable
from fsdpqlora.runs.record import read_record
from fsdpqlora.training.step import TrainStep
from tests.runs.test_resume import on_a_cpu, result
from tests.support import oracle, toys
from tests.support.preferences import pairs, rows_for

COMPUTING = "Computing the reference"


@pytest.fixture
def flags(tmp_path):
    data = toys.write_jsonl(tmp_path / "pairs.jsonl", pairs(14))
    return {"dataset": data, "rows_per_step": 4, "shuffle": True, "lr": 3e-3, "output_dir": tmp_path / "out"}


def killed_in_step_4(config):
    real = TrainStep.step

    def step(train_step, number, *arguments):
        if number == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(train_step, number, *arguments)

    with patch.object(TrainStep, "step", step):
        return fsdpqlora.train(config)


@dataclass
class Counting:
    """Prints how many answers the reference gets, and is signalled to stop after so many."""

    stop_after: float = math.inf

    def __call__(self, config):
        real, answers = ReferenceTable.add, []

        def add(reference, table, logprobs):
            answers.extend(logprobs)
            if len(answers) >= self.stop_after:
                os.kill(os.getpid(), signal.SIGUSR1)
            return real(reference, table, logprobs)

        with patch.object(ReferenceTable, "add", add):
            record = fsdpqlora.train(config)
        if dist.get_rank() == 0:
            print(f"Computed {len(answers)} answers.")
        return record


def figures(run):
    lines = toys.read_jsonl(run.folder / "metrics.jsonl")
    return [{key: line[key] for key in line.keys() - {"tokens_per_second", "peak_memory_gib"}} for line in lines]


@on_a_cpu
@pytest.mark.parametrize(
    "more",
    [{}, {"train_type": "full"}, {"objective": "kto", "streaming": True}, {"packing": True, "lora_dropout": 0.1}],
    ids=str,
)
@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit_without_computing_it_again(train, flags, tmp_path, more):
    flags |= more | {"max_steps": 6, "save_steps": 2, "eval_fraction": 0.2}
    calm = train(2, **flags | {"output_dir": tmp_path / "calm"})
    with pytest.raises((EOFError, ConnectionError)):
        train(2, killed_in_step_4, **flags)
    run = train(2, **flags)
    assert COMPUTING in calm.output and COMPUTING not in run.output
    assert "Resuming after step 2," in run.output
    assert (figures(run), result(run)) == (figures(calm), result(calm))


@on_a_cpu
def test_each_answer_is_computed_once_even_if_that_is_stopped(train, flags, tmp_path):
    flags["num_epochs"] = 2
    calm = train(1, Counting(), **flags | {"output_dir": tmp_path / "calm"})
    assert "Computed 28 answers" in calm.output
    with pytest.raises(Stopped):
        train(1, Counting(stop_after=16), **flags)
    run = train(1, Counting(), **flags)
    assert "Computed 12 answers" in run.output
    assert result(run) == result(calm)
    assert (run.steps[0]["loss"], run.steps[0]["reward_margin"]) == (pytest.approx(math.log(2)), 0)


@on_a_cpu
@pytest.mark.parametrize("train_type", ["qlora", "full"])
@pytest.mark.quick("qlora")
def test_a_run_that_gets_more_rows_goes_back_to_its_first_weights(train, adapter, flags, tmp_path, train_type):
    start = shutil.copytree(adapter, tmp_path / "start")
    flags |= {"train_type": train_type} | ({"init_adapter": start} if train_type == "qlora" else {})
    held_out = toys.write_jsonl(tmp_path / "held.jsonl", pairs(3, seed=1))
    longer = flags | {"max_steps": 3, "eval_dataset": held_out}
    calm = train(2, **longer | {"output_dir": tmp_path / "calm"})
    first = train(2, max_steps=1, **flags)
    if train_type == "qlora":  # a saved reference is matched by the recorded flags' JSON, where 8 and 8.0 differ
        alpha = json.loads((start / "adapter_config.json").read_text())["lora_alpha"]
        assert json.dumps(first.record["config"]["lora_alpha"]) == json.dumps(alpha)
    run = train(2, Counting(), **longer)
    assert "Computed 22 answers" in run.output
    assert (figures(run)[-1], result(run)) == (figures(calm)[-1], result(calm))


@pytest.mark.slow
def test_a_damaged_file_is_computed_again_but_not_from_another_adapter(train, llama, adapter, flags, tmp_path):
    start = shutil.copytree(adapter, tmp_path / "start")
    flags["init_adapter"] = start
    calm = train(max_steps=2, **flags | {"output_dir": tmp_path / "calm"})
    first = train(max_steps=1, **flags)
    with pytest.raises(UserError, match="--objective was dpo and is now simpo"):
        train(max_steps=2, objective="simpo", **flags)
    (first.folder / "reference.npz").write_bytes((first.folder / "reference.npz").read_bytes()[:-99])
    oracle.write_random_adapter(start, llama, init_lora_weights="gaussian")
    with pytest.raises(UserError, match=r"reference needs --init_adapter .* has changed"):
        train(max_steps=2, **flags)
    shutil.copytree(adapter, start, dirs_exist_ok=True)
    run = train(max_steps=2, objective="auto", **flags)
    assert "cannot be read, and is computed again" in run.output
    assert run.steps[1]["loss"] == pytest.approx(calm.steps[1]["loss"], rel=1e-5)


@pytest.mark.slow
def test_under_int8_the_margins_start_at_zero_too(train, adapter, flags):
    run = train(init_adapter=adapter, int8_matmul=True, max_steps=1, eval_dataset=flags["dataset"], **flags)
    before, step, _ = toys.read_jsonl(run.folder / "metrics.jsonl")
    assert (before["eval_reward_margin"], step["reward_margin"]) == pytest.approx((0, 0), abs=1e-6)


@pytest.mark.parametrize("objective", ["dpo", "orpo", "simpo", "kto"])
@pytest.mark.quick("dpo")
def test_rewards_are_reported_everywhere_and_the_reference_is_not_published(train, tmp_path, as_json, objective):
    rows = [{"prompt": f"{number}:", "chosen": " yes", "rejected": " no"} for number in range(24)]
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = {"dataset": data, "eval_fraction": 0.25, "eval_steps": 3, "rows_per_step": 4, "batch_size": 4, "lr": 3e-3}
    run = train(objective=objective, **flags)
    assert run.record["config"]["objective"] == objective and run.record["config"]["beta"] > 0
    assert run.record["eval_reward_accuracy"] == 1 and run.record["eval_reward_margin"] > 0
    assert {"reward_accuracy", "reward_margin"} <= run.steps[0].keys()
    assert "reward_accuracy 1" in run.output.partition("Evaluation loss after step")[2]
    card = (run.folder / "README.md").read_text()
    assert "| Evaluation reward accuracy | 1 |" in card and f"--objective={objective}" in card
    assert json.loads((run.folder / "best/run.json").read_text())["eval_loss"] == min(run.evaluations)
    with public_copy(run.folder, read_record(run.folder), card) as copy:
        assert (copy / "loss.png").exists() and not (copy / "reference.npz").exists()
    assert "text" in as_json("generate", run.folder / "best", prompt="1:", max_new_tokens=2, device=toys.DEVICE)


def test_kto_needs_two_rows_in_a_step(train, tmp_path):
    with pytest.raises(UserError, match="a step has only one row"):
        train(dataset=toys.write_jsonl(tmp_path / "rows.jsonl", rows_for("kto", 4)))


@pytest.mark.slow
def test_a_start_with_another_rate_keeps_it_and_one_with_another_model_does_not(train, flags):
    with pytest.raises(Stopped):
        train(1, Counting(stop_after=16), **flags)
    with pytest.raises(Stopped):
        train(1, Counting(stop_after=8), **flags | {"double_quant": False})
    assert "Computed 20 answers" in train(1, Counting(), **flags | {"double_quant": False, "lr": 1e-4}).output


@pytest.mark.slow
def test_plan_reads_the_objective_from_a_stream_too(llama, flags, as_json):
    assert as_json("plan", model_name=llama, dataset=flags["dataset"], streaming=True)["objective"] == "dpo"
