"""Which rows `eval` takes for held out, and what it says of prompts that were trained."""

import shutil
from pathlib import Path

import pytest

from fsdpqlora.cli import main
from fsdpqlora.data import packing
from tests.support import toys
from tests.support.toys import ONE_STEP

ASKING = {"device": toys.DEVICE, "max_new_tokens": 1}


def questions(path, prompts):
    return toys.write_jsonl(path, [{"question": prompt, "answer": "a"} for prompt in prompts])


def in_words(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), *(f"--{flag}={value}" for flag, value in ASKING.items())]) == 0
    return capsys.readouterr().out


@pytest.mark.slow
def test_trained_prompts_are_counted_while_the_data_is_as_it_was(train, as_json, tmp_path, capsys):
    data = questions(tmp_path / "train.jsonl", ["held", "p", "q", "r"])
    run = train(dataset=data, eval_fraction=0.25, **ONE_STEP).folder
    rows = [{"question": "p", "answer": "other"}, {"question": "q"}, {"question": "q"}, {"question": "held"}]
    asked = toys.write_jsonl(tmp_path / "asked.jsonl", [*rows, {"question": "new"}])
    found = as_json("eval", run, dataset=asked, before=True, **ASKING)
    assert found["trained_prompts"] == {"found": 2, "of": 4, "is_complete": True}
    assert [model["trained_prompts"] for model in found["models"]] == [None, found["trained_prompts"]]
    sentence = f"The training data of {run} has 2 of the 4 distinct prompts"
    assert sentence in Path(found["report"]).read_text() and sentence in in_words(capsys, run, f"--dataset={asked}")
    assert "has none of the 1 distinct prompt." in in_words(capsys, run)

    for change in (lambda: questions(data, ["x", "new", "y", "z"]), lambda: data.write_text("{"), data.unlink):
        change()
        found = as_json("eval", run, dataset=asked, **ASKING)
        assert found["trained_prompts"] == {"found": None, "of": 4, "is_complete": False}
        assert "was not searched" in Path(found["report"]).read_text()


@pytest.mark.slow
def test_a_first_stages_prompts_count_too(train, as_json, tmp_path, capsys):
    first = train(dataset=questions(tmp_path / "first.jsonl", "pq"), **ONE_STEP).folder
    pairs = toys.write_jsonl(
        tmp_path / "pairs.jsonl", [{"prompt": each, "chosen": "a", "rejected": "b"} for each in "qr"]
    )
    second = train(dataset=pairs, init_adapter=first, **ONE_STEP).folder
    asked = questions(tmp_path / "asked.jsonl", "pqrs")
    found = as_json("eval", first, second, dataset=asked, **ASKING)
    assert [tuple(model["trained_prompts"].values()) for model in found["models"]] == [(2, 4, True), (3, 4, True)]
    shutil.rmtree(first)
    assert f"The part that was searched of the training data of {second} has 2 of the 4" in in_words(
        capsys, second, f"--dataset={asked}"
    )


def test_only_a_streams_start_is_searched(train, as_json, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "POOL_ROWS", 4)
    prompts = [str(number) for number in range(2 * packing.POOL_ROWS)]
    run = train(dataset=questions(tmp_path / "train.jsonl", prompts), streaming=True, **ONE_STEP).folder
    found = as_json("eval", run, dataset=questions(tmp_path / "asked.jsonl", [prompts[0], prompts[-1]]), **ASKING)
    assert found["trained_prompts"] == {"found": 1, "of": 2, "is_complete": False}


@pytest.mark.parametrize("eval_grouping", ["prompts", "examples"])
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("prompt_column", ["prompt", "question"], ids=["raw", "chat"])
@pytest.mark.quick("raw-False-prompts", "chat-False-examples")
def test_exactly_the_held_out_rows_are_scored(train, as_json, tmp_path, eval_grouping, streaming, prompt_column):
    rows = [
        {prompt_column: f"q{prompt}", "completion": f"a{prompt}{answer}"} for prompt in range(8) for answer in "xyz"
    ]
    flags = {"eval_fraction": 0.25, "eval_grouping": eval_grouping, "streaming": streaming, "rows_per_step": 32}
    run = train(dataset=toys.write_jsonl(tmp_path / "rows.jsonl", rows), **ONE_STEP | flags)
    found = as_json("eval", run.folder, **ASKING)
    assert found["loss"] == pytest.approx(run.evaluations[-1], rel=1e-5)
    expected = [row["expected"] for row in toys.read_jsonl(Path(found["answers"]))]
    prompts = {answer[1] for answer in expected}
    assert len(set(expected)) == len(expected) == 6 and (len(prompts) == 2) == (eval_grouping == "prompts")
    assert found["trained_prompts"]["found"] == (0 if eval_grouping == "prompts" else len(prompts))
