"""A run with an evaluation set evaluates as it trains, keeps best/ and names it."""

import json

import pytest

from fsdpqlora.config.defaults import default_evaluation_steps
from tests.support import toys


@pytest.mark.parametrize(
    ("steps", "trained", "evaluated", "expected"),
    [
        (100, 100_000, 1000, [10, 20, 30, 40, 50, 60, 70, 80, 90]),
        (100, 100_000, 9000, [25, 50, 75]),  # a fourth would add 36,000 to the work of 300,000
        (100, 100_000, 50_000, []),
        (3, 100_000, 1, [1, 2]),
    ],
)
def test_the_steps_follow_from_the_token_counts(steps, trained, evaluated, expected):
    assert default_evaluation_steps(steps, trained, evaluated) == tuple(expected)


@pytest.fixture
def overfitting(tmp_path):
    """The held-out answer uses the trained letters, but in another order."""
    trained = toys.write_jsonl(tmp_path / "train.jsonl", [{"prompt": "q", "completion": "abababab"}] * 4)
    held_out = toys.write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "r", "completion": "aabbaabb"}])
    return {"dataset": trained, "eval_dataset": held_out, "batch_size": 4, "lr": 1e-3, "train_type": "full"}


def evaluated_steps(run):
    return [line["step"] for line in toys.read_jsonl(run.folder / "metrics.jsonl") if "eval_loss" in line]


def test_the_best_result_is_kept_and_named(train, overfitting):
    run = train(max_steps=20, **overfitting)
    assert evaluated_steps(run) == list(range(0, 21, 2))
    best = json.loads((run.folder / "best/run.json").read_text())
    assert best["eval_loss"] == min(run.evaluations) < run.evaluations[-1]
    for output in (run.output, train(max_steps=20, output_dir=run.folder, **overfitting).output):
        assert f"lowest after step {best['steps']}:" in output.splitlines()[-1]
        assert output.splitlines()[-1].endswith(str(run.folder / "best"))


def test_a_best_that_is_the_end_is_not_named(train, overfitting):
    run = train(max_steps=2, **overfitting | {"eval_dataset": overfitting["dataset"]})
    assert (run.folder / "best").is_dir() and "lowest" not in run.output


def test_never_evaluates_only_before_and_after(train, overfitting):
    run = train(max_steps=4, eval_steps="never", **overfitting)
    assert evaluated_steps(run) == [0, 4] and not (run.folder / "best").exists()
