"""`--metric` and `--early_stopping` in a run."""

import json
import os
import signal
from functools import partial

import pytest

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.errors import Stopped
from fsdpqlora.export.redact import public_copy
from fsdpqlora.generation.decoder import Decoder
from fsdpqlora.runs.record import read_record
from tests.generation.support import HELD_OUT, SOUNDS, write_table
from tests.support import toys
from tests.support.reading import said

SCRIPTED = """
def scripted(completions, trainer_state):
    return [{scores}[trainer_state.global_step]] * len(completions)
"""


@pytest.fixture
def tables(tmp_path):
    flags = {"prompt_column": "animal", "completion_column": "sound", "rows_per_step": 4, "batch_size": 4, "lr": 5e-3}
    return flags | {
        "dataset": write_table(tmp_path / "train.csv", SOUNDS),
        "eval_dataset": write_table(tmp_path / "test.csv", HELD_OUT),
    }


@pytest.fixture
def scripted(tables, tmp_path):
    """Returns the flags of a run whose metric has these scores, from step 0 on."""

    def flags(*scores):
        (tmp_path / "mine.py").write_text(SCRIPTED.format(scores=list(scores)))
        return tables | {"metric": f"{tmp_path}/mine.py:scripted", "max_new_tokens": 1, "eval_steps": 1}

    return flags


def logged(run, name):
    return {line["step"]: line[name] for line in toys.read_jsonl(run.folder / "metrics.jsonl") if name in line}


@pytest.mark.gpu_check
@pytest.mark.parametrize("strategy", ["full_shard", "ddp"])
@pytest.mark.quick("full_shard")
def test_the_scores_are_evals_and_scoring_changes_no_bit(train, as_json, sounds, tables, strategy):
    flags = tables | {"init_adapter": sounds, "sharding_strategy": strategy, "lora_dropout": 0.1, "lr": 8e-3}
    flags |= {"max_steps": 2, "eval_steps": 1, "save_steps": 1, "check_divergence": False}
    names = ["chrf", "number", "token_f1", "stopped"]
    run = train(toys.TWO, metric=names[:3], max_new_tokens=9, **flags)
    plain = train(toys.TWO, **flags)
    assert all(tensor.equal(plain.adapter[name]) for name, tensor in run.adapter.items())
    assert len(set(logged(run, "eval_chrf").values())) > 1
    for step in (1, 2):
        found = as_json(
            "eval", run.folder / f"checkpoints/step-{step}", device=toys.DEVICE, output_dir=run.folder / f"{step}"
        )
        assert [found[name] for name in names] == [logged(run, f"eval_{name}")[step] for name in names]
        kept = [line for line in toys.read_jsonl(run.folder / "eval_samples.jsonl") if line["step"] == step]
        assert [line["answer"] for line in kept] == [
            line["answer"] for line in toys.read_jsonl(run.folder / f"{step}/answers.jsonl")
        ]
    assert run.record["eval_chrf"] == found["chrf"] and "cat -> Meow 1" in run.output
    assert "| Evaluation `chrf` |" in (run.folder / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (lambda n: {"instruction": f"q{n}", "input": "i", "output": f"a {n}"}, {"prompt_format": "alpaca"}),
        (lambda n: {"prompt": f"q{n} ", "completion": f"a {n}"}, {"packing": True}),
        (lambda n: {"messages": said(f"q{n}", "a", "r", f"b {n}")}, {"streaming": True}),
        (lambda n: {"question": f"q{n}", "answer": f"a {n}"}, {"train_on": "all"}),
        (lambda n: {"prompt": said(f"q{n}"), "chosen": f"a {n}", "rejected": "b"}, {}),
    ],
    ids=["alpaca", "raw", "chat", "all", "dpo"],
)
def test_held_out_rows_are_asked_as_eval_asks_them_and_keep_their_columns(train, as_json, tmp_path, row, flags):
    (tmp_path / "mine.py").write_text(
        "def own(prompts, completions, expected, serial):\n"
        "    assert all(f'q{number}' in str(prompt) for prompt, number in zip(prompts, serial))\n"
        "    return [number + sum(map(ord, str(text))) for number, text in zip(serial, completions)]\n"
    )
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [row(number) | {"serial": number} for number in range(8)])
    base = toys.write_model(tmp_path / "base", max_position_embeddings=512)
    metric = f"{tmp_path}/mine.py:own"
    run = train(
        model_name=base, dataset=data, eval_fraction=0.25, max_steps=1, metric=metric, max_new_tokens=6, **flags
    )
    assert as_json("eval", run.folder, metric=metric, device=toys.DEVICE)["own"] == run.record["eval_own"]


@pytest.mark.slow
def test_the_test_split_is_scored_too(train, tables, tmp_path):
    flags = tables | {
        "dataset": tmp_path,
        "eval_dataset": ...,
        "output_dir": tmp_path.with_name(f"{tmp_path.name}-run"),
    }
    run = train(**flags, test_split="test", max_steps=1, metric="token_f1", max_new_tokens=2)
    assert list(logged(run, "test_token_f1")) == [1] and "test_token_f1" in run.record


def test_the_first_metric_chooses_best_and_stops_the_run_also_across_a_resume(train, scripted, tables):
    flags = scripted(0.1, 0.2, 0.9, 0.5, 0.9 - 1e-9, 0.3, 0.95, 0.2) | {"early_stopping": 3}
    first = train(max_steps=3, **flags)
    del flags["early_stopping"], flags["eval_steps"]
    run = train(max_steps=7, output_dir=first.folder, **flags)
    assert (run.record["status"], run.record["steps"], run.record["planned_steps"]) == ("finished", 5, 7)
    assert "eval_scripted has not improved in 3 evaluations since step 2" in run.output
    assert run.evaluations == sorted(run.evaluations, reverse=True), "the loss would choose the last step"
    best = json.loads((run.folder / "best/run.json").read_text())
    assert (best["steps"], best["eval_scripted"]) == (2, 0.9) and "was highest after step 2" in run.output
    assert "already finished, after 5 steps" in train(max_steps=7, output_dir=run.folder, **flags).output
    for metric in ("none", "token_f1"):  # neither trains on, nor touches best/
        assert train(max_steps=7, output_dir=run.folder, metric=metric, **tables).record["steps"] == 5
        assert read_record(run.folder / "best").steps == 2
    longer = train(max_steps=7, output_dir=run.folder, early_stopping=0, **flags)
    assert (longer.record["steps"], longer.record["planned_steps"], read_record(run.folder / "best").steps) == (
        7,
        None,
        6,
    )


def test_without_a_metric_the_loss_stops_a_run(train, rows_file):
    run = train(toys.TWO, eval_dataset=rows_file, eval_samples=1, lr=0, max_steps=9, early_stopping=2)
    assert (run.record["status"], run.record["steps"], run.record["result_steps"]) == ("finished", 2, 2)
    assert "eval_loss has not improved in 2 evaluations since step 0" in run.output


@pytest.mark.slow
@pytest.mark.parametrize(("eval_steps", "patience", "warns"), [("epoch", 1, False), ("epoch", 2, True), (1, 2, False)])
def test_a_run_with_too_few_evaluations_to_stop_early_says_so(train, tables, eval_steps, patience, warns):
    run = train(
        num_epochs=2, eval_steps=eval_steps, early_stopping=patience, **tables | {"rows_per_step": 2, "batch_size": 2}
    )
    assert ("cannot stop a run with 1 evaluation before its end" in run.output) == warns


@pytest.mark.slow
def test_among_equal_scores_the_loss_chooses_best_but_does_not_keep_the_run_going(train, scripted):
    run = train(max_steps=9, early_stopping=2, **scripted(0, 0, 0))
    assert run.record["steps"] == read_record(run.folder / "best").steps == 2


@pytest.mark.slow
def test_a_metric_that_is_added_to_a_finished_run_scores_it(train, tables):
    first = train(max_steps=1, **tables)
    run = train(max_steps=1, output_dir=first.folder, metric="token_f1", **tables)
    assert list(logged(run, "eval_token_f1")) == [1] and len(run.steps) == 1
    longer = train(max_steps=2, output_dir=first.folder, **tables)
    assert list(logged(longer, "eval_token_f1")) == [1, 2], "a built-in metric is inherited"


@pytest.mark.slow
def test_a_finished_run_is_scored_again_only_if_its_metric_has_changed(train, scripted):
    first = train(max_steps=1, **scripted(0, 0.4))
    assert "already finished" in train(max_steps=1, output_dir=first.folder, **scripted(0, 0.4)).output
    assert train(max_steps=1, output_dir=first.folder, **scripted(0, 0.75)).record["eval_scripted"] == 0.75


@pytest.mark.slow
def test_a_metric_that_fails_saves_the_run(train, scripted, tmp_path):
    flags = {"max_steps": 3, "output_dir": tmp_path / "run"}
    with pytest.raises(UserError, match=r"(?s)scripted failed for row 1 .*IndexError.*Step 2 is saved"):
        train(toys.TWO, **flags, **scripted(0, 1))
    run = train(toys.TWO, **flags, **scripted(0, 1, 2, 3))
    assert "Resuming after step 2" in run.output and logged(run, "eval_scripted") == {2: 2, 3: 3}
    assert logged(run, "earlier_eval_scripted") == {0: 0, 1: 1}, "other code gave those"
    assert [read_record(run.folder / name).steps for name in ("earlier-best", "best")] == [1, 3]
    with public_copy(run.folder, read_record(run.folder), "") as copy:
        assert not (copy / "eval_samples.jsonl").exists() and str(tmp_path) not in (copy / "run.json").read_text()


def signalled_while_generating(at_call, config):
    run, calls = Decoder.run, []

    def signalling(*arguments):
        calls.append(None)
        if len(calls) == at_call:
            os.kill(os.getpid(), signal.SIGTERM)
        assert len(calls) <= at_call
        return run(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decoder, "run", signalling)
        return fsdpqlora.train(config)


@pytest.mark.slow
def test_a_signal_ends_generating_at_once_and_the_run_resumes(train, tables, tmp_path):
    flags = tables | {"max_steps": 2, "eval_steps": 1, "metric": "token_f1", "max_new_tokens": 4}
    with pytest.raises(Stopped, match="Step 1 is saved"):
        train(toys.TWO, partial(signalled_while_generating, 6), output_dir=tmp_path / "run", **flags)
    run, whole = train(toys.TWO, output_dir=tmp_path / "run", **flags), train(toys.TWO, **flags)
    assert list(logged(run, "eval_token_f1")) == [0, 1, 2]
    assert all(tensor.equal(whole.adapter[name]) for name, tensor in run.adapter.items())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"metric": "json"}, "--metric needs --eval_dataset"),
        ({"early_stopping": 1}, "--early_stopping needs --eval_dataset"),
        ({"early_stopping": 1, "eval_fraction": 0.5, "eval_steps": "never"}, "contradicts --eval_steps never"),
        ({"database": "a.db"}, "--database needs --metric sql"),
        ({"max_new_tokens": 3}, "--max_new_tokens needs a --metric"),
        ({"metric": "gone.py:f", "eval_fraction": 0.5}, "gone.py, which is not here"),
    ],
)
def test_a_flag_without_effect_is_refused_before_any_rank_starts(tmp_path, flags, cause):
    with pytest.raises(UserError, match=cause):
        fsdpqlora.train(fsdpqlora.Config(output_dir=tmp_path, **flags))
