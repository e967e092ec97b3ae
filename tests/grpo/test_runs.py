"""A whole run on a reward: what it logs, when it fails, and how it resumes."""

import math
import os
import re
import signal
import sqlite3
import subprocess
import time
from functools import partial

import pytest

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.cli import main
from fsdpqlora.errors import Stopped
from fsdpqlora.export.redact import public_copy
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.runs.record import read_record
from fsdpqlora.training.callbacks.reward_guard import Reward
from tests.grpo.rewards import write_prompts
from tests.support import commands, oracle, toys
from tests.support.faults import Signalled
from tests.training.test_scores import logged, signalled_while_generating

LOW = "tests.grpo.rewards.low_tokens"


@pytest.fixture
def flags(tmp_path):
    prompts = write_prompts(tmp_path / "prompts.jsonl")
    flags = {"dataset": prompts, "reward": LOW, "num_generations": 4, "max_new_tokens": 4, "rows_per_step": 3}
    return flags | {"batch_size": 3, "lr": 1e-2, "max_steps": 2}


@pytest.fixture
def own(tmp_path, flags):
    """Returns the flags of a run whose reward has this body, in which `low` is a reward that can be learned."""

    def with_body(body):
        (tmp_path / "mine.py").write_text(
            "from tests.grpo.rewards import low_tokens, steps_done\n"
            "def mine(completion_ids, serial, trainer_state, **more):\n"
            f"    low, step = low_tokens(completion_ids), trainer_state.global_step\n"
            f"    done = steps_done({str(tmp_path / 'run')!r})\n    {body}\n"
        )
        return flags | {"reward": f"{tmp_path}/mine.py:mine", "output_dir": tmp_path / "run"}

    return with_body


def rollouts(run):
    return toys.read_jsonl(run.folder / "rollouts.jsonl")


def assert_same_run(one, other):
    assert all(tensor.equal(other.adapter[name]) for name, tensor in one.adapter.items())
    assert rollouts(one) == rollouts(other) and logged(one, "reward") == logged(other, "reward")


async def length(completion_ids, prompts, serial, log_metric, log_extra):
    assert serial == [number for number in serial[::4] for _ in range(4)], "whole groups"
    log_metric("calls", 1)
    log_extra("number", serial)
    return [len(ids) if number else None for ids, number in zip(completion_ids, serial, strict=True)]


@pytest.mark.gpu_check
def test_the_reward_rises_and_is_shown_everywhere(train, as_json, flags, tmp_path):
    flags |= {"reward_weights": [2, -0.1]}
    with pytest.raises(UserError, match="2 numbers for 1 reward"):
        train(**flags)
    flags |= {"max_steps": 16, "lr": 2e-2, "rows_per_step": 6, "eval_dataset": flags["dataset"]}
    run = train(toys.TWO, partial(fsdpqlora.train, rewards=[length]), **flags)
    record = run.record
    assert record["eval_reward"] > record["first_eval_reward"] + 0.4 and record["config"]["objective"] == "grpo"
    assert read_record(run.folder / "best").extra["eval_reward"] == max(logged(run, "eval_reward").values())
    assert {"reward/low_tokens", "reward/length", "no_signal", "cut_off", "calls"} <= run.steps[0].keys()
    assert "step 16/16  reward " in run.output and "loss" not in run.output.replace(str(tmp_path), "")
    kept = rollouts(run)
    assert [line["step"] for line in kept] == [step for step in range(1, 17) for _ in range(4)]
    for line in kept:
        assert line["reward"] == pytest.approx(2 * line["reward/low_tokens"] - 0.1 * (line["reward/length"] or 0))
        assert line["row"].endswith(f"line {line['number'] + 1}")
    card = (run.folder / "README.md").read_text()
    assert "| Evaluation `reward` before training |" in card and "6 prompts x 4 answers" in card
    assert "--max_new_tokens=4" in card and "Evaluation loss" not in card
    with public_copy(run.folder, read_record(run.folder), "") as copy:
        assert not (copy / "rollouts.jsonl").exists()
    found = as_json("eval", run.folder, metric=LOW, device=toys.DEVICE)
    assert found["rows"] == 6 and found["low_tokens"] > 0.7
    charts = re.findall(r'alt="([^"]*)"', (run.folder / "eval-1/report.html").read_text())
    assert all(any(name in chart for chart in charts) for name in ("reward/length", "no signal", "logprob gap"))


@pytest.mark.slow
@pytest.mark.parametrize("at", ["sampling", "the reference"])
def test_a_stopped_run_resumes_with_the_same_samples_and_bits(train, flags, adapter, tmp_path, at):
    flags |= {"max_steps": 3, "beta": 0.1, "init_adapter": adapter}
    # Each is in the second step. The trial and the divergence check have sampled for 12 calls before.
    stopping = partial(signalled_while_generating, 14) if at == "sampling" else Signalled(3)
    with pytest.raises(Stopped, match="Step 1 is saved"):
        train(toys.TWO, stopping, output_dir=tmp_path / "run", **flags)
    assert_same_run(train(toys.TWO, output_dir=tmp_path / "run", **flags), train(toys.TWO, **flags))


@pytest.mark.slow
@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU's bits may differ between runs")
def test_a_killed_run_resumes_with_the_same_samples_and_bits(llama, own, tmp_path):
    flags = own("import time; time.sleep(60 * (step == 3 and 'WAIT' in __import__('os').environ)); return low")
    flags |= {"model_name": llama, "max_steps": 5, "save_steps": 2, "world_size": 2, "device": "cpu", "beta": 0.1}

    def command(name):
        return [*commands.TRAIN, *commands.as_flags(**flags | {"output_dir": tmp_path / name})]

    def lines(name):
        path = tmp_path / name / "rollouts.jsonl"
        return path.read_text().splitlines() if path.exists() else []

    with subprocess.Popen(command("killed"), cwd=commands.ROOT, env=os.environ | {"WAIT": "1"}, process_group=0) as run:
        while len(lines("killed")) < 3 * 4 and run.poll() is None:
            time.sleep(0.1)
        ranks = [rank["pid"] for rank in read_record(tmp_path / "killed").ranks]
        for pid in (run.pid, *ranks):
            os.kill(pid, signal.SIGKILL)
    assert "Resuming after step 2" in commands.run(command("killed")).stdout
    assert commands.run(command("whole")).returncode == 0
    killed, whole = (oracle.read_adapter(tmp_path / name) for name in ("killed", "whole"))
    assert lines("killed") == lines("whole") and all(killed[name].equal(whole[name]) for name in whole)


def test_a_trial_without_a_signal_shows_answers_and_leaves_no_run_to_resume(train, own):
    flags = own("return [serial for serial in serial]") | {"rows_per_step": 6, "max_new_tokens": 2}
    expected = r"(?s)In a trial of 36 prompts.*The tide at Oban is.*\(reward 1, cut off\).*Raise --max_new_tokens"
    with pytest.raises(UserError, match=expected):
        train(toys.TWO, **flags)
    assert train(**own("return low") | {"max_steps": 1}).record["steps"] == 1


@pytest.mark.slow
def test_a_later_batch_may_pass_the_trial_and_a_step_without_a_signal_has_no_gradient(train, own):
    run = train(toys.TWO, **own("return [each * (number > 2) for each, number in zip(low, serial)]"))
    assert [(step["no_signal"], step["grad_norm"] > 0) for step in run.steps] == [(1, False), (0, True)]
    assert ["logprob_gap" in step for step in run.steps] == [False, True]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("[1 / (n - 4) for n in serial]", r"mine failed for .*prompts.jsonl, line 5:.*ZeroDivisionError"),
        ("[float('nan' if n == 4 else 1) for n in serial]", r"mine returned nan for .*prompts.jsonl, line 5:"),
        ("[1 for n in serial if n != 4]", r"mine returned 8 values for 12 answers, such as for .*jsonl, line 5:"),
    ],
    ids=["raises", "nan", "length"],
)
@pytest.mark.quick("raises")
def test_a_bad_reward_names_its_row_and_the_run_goes_on_once_it_is_mended(train, own, fault, message):
    with pytest.raises(UserError, match=f"(?s)The reward {message}.*Step 1 is saved"):
        train(toys.TWO, **own(f"return {fault} if step else low"))
    run = train(toys.TWO, **own("return low"))
    assert "Resuming after step 1" in run.output and "reward's code has changed" in run.output
    assert "already finished" in train(**own("return low")).output
    with pytest.raises(UserError, match="finished run, and its reward's code has changed"):
        train(**own("return [1 - each for each in low]"))


@pytest.mark.slow
def test_a_record_does_not_run_a_rewards_code(train, own, capsys, tmp_path):
    flags = own("return low") | {"eval_fraction": 0.4}
    run = train(**flags)
    (tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    refusal = "as a reward, and code runs only if you name it"
    with pytest.raises(UserError, match=refusal):
        train(**flags | {"reward": ..., "max_steps": 3})
    assert main(["train", f"--config={run.folder}/run.json"]) == 2 and refusal in capsys.readouterr().err
    assert main(["eval", str(run.folder), f"--device={toys.DEVICE}"]) == 0
    assert "mine, which is code and is left out" in capsys.readouterr().err
    assert main(["plan", f"--config={run.folder}/run.json"]) == 0
    toys.write_jsonl(tmp_path / "answers.jsonl", [{"prompt": f"q{n}", "completion": "a"} for n in range(5)])
    next_stage = {"objective": "sft", "init_adapter": run.folder, "dataset": tmp_path / "answers.jsonl"}
    next_stage |= {"config": run.folder / "run.json", "output_dir": tmp_path / "next"}
    assert main(["train", *commands.as_flags(**next_stage)]) == 0
    assert read_record(tmp_path / "next").config.reward is None


@pytest.mark.slow
def test_a_table_needs_only_a_metric_and_eval_then_asks_the_same_rows(train, as_json, sounds, tmp_path):
    rows = "".join(f"Q{number},{'meow' if number % 2 else 'woof 2'},{number % 3}\n" for number in range(10))
    (tmp_path / "rows.csv").write_text(f"question,answer,stars\n{rows}")
    flags = {"dataset": tmp_path / "rows.csv", "eval_fraction": 0.3, "objective": "grpo", "reward": "chrf"}
    run = train(init_adapter=sounds, metric="chrf", max_new_tokens=6, rows_per_step=2, max_steps=1, **flags)
    found = as_json("eval", run.folder, device=toys.DEVICE)
    assert found["rows"] == 3 and found["chrf"] == run.record["eval_chrf"] and found["trained_prompts"]["found"] == 0
    both = as_json("eval", sounds, run.folder, dataset=tmp_path / "rows.csv", device=toys.DEVICE, max_new_tokens=2)
    assert both["rows"] == 10
    with pytest.raises(UserError, match="--max_new_tokens was 6 and is now 7"):
        train(output_dir=run.folder, max_new_tokens=7, **flags)
    longer = train(output_dir=run.folder, max_steps=2, metric="none", dataset=flags["dataset"], batch_size=...)
    assert (longer.record["steps"], longer.record["config"]["max_new_tokens"]) == (2, 6)


@pytest.mark.slow
def test_the_held_out_reward_chooses_best_and_stops_the_run(train, own, flags):
    scripted = own("return [each / 100 + [0, 1, 3, 2, 2.5, 9][done] for each in low]")
    run = train(**scripted | {"eval_dataset": flags["dataset"], "eval_samples": 1, "early_stopping": 2, "max_steps": 5})
    assert run.record["steps"] == 4 and read_record(run.folder / "best").steps == 2
    assert "eval_reward has not improved in 2 evaluations since step 2" in run.output


@pytest.mark.slow
@pytest.mark.parametrize("is_held_out", [True, False])
def test_a_collapsed_reward_is_no_result(train, own, flags, is_held_out):
    collapsing = own("return low if done < 2 else [0.0] * len(low)") | {"save_steps": 1, "max_steps": 6}
    collapsing |= {"eval_dataset": flags["dataset"]} if is_held_out else {}
    prompts = "the held-out prompts" if is_held_out else "a sample of the training prompts"
    with pytest.raises(UserError, match=f"After step 6 the reward on {prompts} is 0, against 0.[456].*last good state"):
        train(toys.TWO, **collapsing)
    folder = collapsing["output_dir"]
    assert not (folder / "adapter_model.safetensors").exists() and not (folder / "checkpoints/step-5").exists()
    assert train(**collapsing, check_divergence=False).record["status"] == "finished"


@pytest.mark.slow
def test_an_annealed_reward_is_no_collapse(train, own, flags):
    annealed = own("return [each * (1 - step / trainer_state.max_steps) for each in low]")
    run = train(**annealed | {"lr": 1e-9, "max_steps": 4, "eval_dataset": flags["dataset"]})
    assert run.record["eval_reward"] == run.record["first_eval_reward"] > 2 * run.steps[-1]["reward"]


@pytest.mark.slow
def test_an_evaluation_without_any_reward_saves_and_stops(train, own, flags):
    evaluated = {"eval_dataset": flags["dataset"], "eval_steps": 2}
    with pytest.raises(UserError, match=r"(?s)No answer to a held-out prompt got a reward.*Step 2 is saved"):
        train(toys.TWO, **own("return [None] * len(low) if done else low") | evaluated)
    run = train(**own("return low") | evaluated)
    assert "Resuming after step 2" in run.output and run.record["eval_reward"] > 0 and run.adapter


@pytest.mark.slow
def test_a_database_that_only_a_metric_reads_may_come_and_go(train, flags, tmp_path):
    sqlite3.connect(tmp_path / "rows.db").executescript("create table t (a)").connection.close()
    rows = toys.write_jsonl(tmp_path / "sql.jsonl", [{"prompt": f"q{n}", "answer": f"select {n}"} for n in range(3)])
    flags |= {"dataset": rows, "eval_dataset": rows, "output_dir": tmp_path / "run"}
    train(**flags | {"max_steps": 1})
    assert "eval_sql" in train(**flags, metric="sql", database=tmp_path / "rows.db").record
    assert train(**flags | {"max_steps": 3}, metric="none").record["config"]["database"] is None


@pytest.mark.parametrize(
    ("start", "now", "has_collapsed"),
    [
        (Reward(0.09, 0, 0.025), Reward(0, 0), True),
        (Reward(0.09, 0, 0.025), Reward(0.03, 0, 0.015), False),  # within the noise
        (Reward(1, 1), Reward(0.9, 0, 0.02), False),
        (Reward(1, 1), Reward(0.4, 0, 0.04), True),
        (Reward(-20, -60, 1), Reward(-30, -70, 1), False),
        (Reward(-20, -60, 1), Reward(-64, -64), True),
        (Reward(0, 0), Reward(0, 0), False),
        (Reward(0.5, 0), Reward(math.nan, math.nan), False),
    ],
)
def test_what_counts_as_a_collapse(start, now, has_collapsed):
    assert now.has_collapsed_from(start) == has_collapsed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"objective": "grpo"}, "needs a --reward"),
        ({"reward": "numbr"}, "--reward cannot be numbr. Did you mean number"),
        ({"reward": "gone.py:f"}, "--reward gone.py:f names the file"),
        ({"reward": "sql"}, "--reward sql needs a --database"),
        ({"reward": "number", "objective": "sft"}, "--reward has no meaning with the objective sft"),
        ({"temperature": 0.5}, "--temperature needs --objective grpo"),
        ({"reward": "number", "temperature": 0}, "a number above 0"),
        ({"reward": "number", "num_generations": 1}, "a whole number from 2"),
        ({"reward": "number", "reward_weights": "0"}, "is 0 for every reward"),
        ({"reward": "number", "packing": True}, "--packing has no meaning"),
        ({"reward": "number", "lora_dropout": 0.1}, "--lora_dropout has no meaning"),
        ({"reward": "number", "train_type": "full", "beta": 0.1}, "--beta needs adapters"),
        ({"objective": "dpo", "beta": 0}, "--beta 0 has no meaning"),
    ],
)
def test_a_mistake_is_refused_before_any_rank_starts(tmp_path, flags, cause):
    with pytest.raises(UserError, match=cause):
        fsdpqlora.train(fsdpqlora.Config(output_dir=tmp_path, **flags))


def test_the_answers_limit_makes_another_run_only_under_a_reward():
    def folders(**flags):
        return {folder_of(fsdpqlora.Config(max_new_tokens=limit, **flags)) for limit in (8, 9)}

    assert len(folders(reward="number")) == 2 and len(folders(metric="number")) == 1
