"""Packing, streaming, evaluation and chats, in whole runs."""

import json
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.cli import main
from tests.support import oracle, toys

SMALL = {"train_type": "lora", "lora_rank": 2}
CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho\x1b"}]}


@pytest.mark.parametrize("flags", [{"packing": True}, {"packing": True, "streaming": True}], ids=str)
def test_a_packed_step_equals_the_unpacked_one(train, llama, adapter, rows, flags):
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    history = oracle.train(model, [rows], oracle.sgd)
    run = train(toys.TWO, init_adapter=adapter, rows_per_step=4, **flags, **oracle.SGD)
    oracle.assert_matches(run, adapter, model, history)


@pytest.mark.parametrize(
    "flags", [{"packing": True}, {"streaming": True}, {"packing": True, "streaming": True}], ids=str
)
@pytest.mark.parametrize("count", [1, 7, 101])
@pytest.mark.quick("101-{'packing': True}")
def test_every_target_counts_once_an_epoch_on_three_ranks(train, llama, tmp_path, count, flags):
    """With no learning, the summed loss shows which targets were taken, and not only how many."""
    rows = toys.token_rows([2 + 7 * row % 23 for row in range(count)])
    path = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    run = train(3, dataset=path, lr=0, num_epochs=2, shuffle=True, batch_size=5, context_length=64, **SMALL, **flags)
    half = len(run.steps) // 2
    for epoch in (run.steps[:half], run.steps[half:]):
        targets = sum(step["target_tokens"] for step in epoch)
        assert targets == sum(label != -100 for row in rows for label in row["labels"])
        loss = sum(step["loss"] * step["target_tokens"] for step in epoch) / targets
        oracle.assert_loss(oracle.plain_model(llama), rows, loss)


@pytest.mark.parametrize(("every", "expected"), [(2, [0, 2, 4, 6]), ("epoch", [0, 3, 6])])
@pytest.mark.slow
def test_evaluating_on_a_share_as_the_run_goes(train, every, expected):
    run = train(toys.TWO, eval_fraction=0.25, eval_steps=every, rows_per_step=3, num_epochs=2, **SMALL)
    assert [line["step"] for line in toys.read_jsonl(run.folder / "metrics.jsonl") if "eval_loss" in line] == expected
    assert len(set(run.evaluations)) == len(expected)


def with_small_pools(config):
    with patch("fsdpqlora.data.packing.POOL_ROWS", 8), patch("fsdpqlora.data.encode.BATCH_ROWS", 2):
        return fsdpqlora.train(config)


def test_a_bad_row_late_in_a_stream_stops_every_rank(train, tmp_path):
    path = toys.write_jsonl(tmp_path / "rows.jsonl", [{"text": "a"}] * 300 + [{"text": None, "id": 1}, {"b": 1}])
    flags = SMALL | {"output_dir": tmp_path / "run", "context_length": 4}
    with pytest.raises(UserError, match="line 302"):
        train(toys.TWO, with_small_pools, dataset=path, streaming=True, max_steps=9, batch_size=24, **flags)
    assert list(tmp_path.glob("run/checkpoints/step-*")), "the row was met before any step"


def test_the_template_is_saved(train, tmp_path):
    run = train(dataset=toys.write_jsonl(tmp_path / "rows.jsonl", [CHAT]), **SMALL)
    assert "target  'Ho\\x1b</s>'" in run.output
    prompt = AutoTokenizer.from_pretrained(run.folder).apply_chat_template(
        CHAT["messages"][:1], tokenize=False, add_generation_prompt=True
    )
    assert prompt == "<s>### User:\nHi\n\n### Assistant:\n"


@pytest.mark.parametrize("inside", ["", "output/run"])
@pytest.mark.slow
def test_a_runs_output_among_its_data_is_not_data(train, tmp_path, inside):
    toys.write_jsonl(tmp_path / "rows.jsonl", [{"text": "abc"}] * 4)
    for dataset in (tmp_path, tmp_path / "**/*.json*"):
        flags = {"dataset": dataset, "output_dir": tmp_path / inside, **SMALL}
        train(max_steps=1, overwrite=True, **flags)
        output = train(max_steps=2, **flags).output
        assert "Resuming after step 1," in output and "left out" not in output


def test_rows_from_python_resume(train):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]
    first = train(toys.TWO, dataset=rows, eval_dataset=rows[:1], max_steps=1, **SMALL)
    assert "Resuming after step 1," in train(dataset=rows, output_dir=first.folder, max_steps=2, **SMALL).output


@pytest.mark.slow
def test_a_context_that_has_grown_is_kept_and_a_refusal_names_one_that_fits(train, tmp_path, capsys):
    base = toys.write_model(tmp_path / "base", max_position_embeddings=9000, num_hidden_layers=1)
    path = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b" * 2200}])
    first = train(model_name=base, dataset=path, **SMALL)
    assert (first.record["config"]["context_length"], first.steps[0]["tokens"]) == (4096, 2203)
    assert (
        train(model_name=base, dataset=path, output_dir=first.folder, num_epochs=2, **SMALL).steps[1]["tokens"] == 2203
    )

    path = toys.write_jsonl(path, [{"prompt": "a", "completion": "b" * 100_000}])
    plan = ["plan", f"--model_name={toys.SHAPES / 'llama-3.1-8b'}", f"--tokenizer_name={base}", f"--dataset={path}"]
    plan += ["--gpu=4090", "--world_size=1", "--host_memory=12", "--json"]
    assert main(plan) == 0
    (advice,) = (each for each in json.loads(capsys.readouterr().out)["changes_that_fit"] if "--context_length" in each)
    assert main([*plan, *advice.split()]) == 0
    assert json.loads(capsys.readouterr().out)["fits"]


def test_a_columns_name_stays_text_in_the_terminal(llama, tmp_path, capsys):
    for row, status in (({"prompt": "a\x1b[2J", "completion": "b", "note\x1b[2J": 1}, 0), ({"note\x1b[2J": 1}, 2)):
        path = toys.write_jsonl(tmp_path / "rows.jsonl", [row])
        assert main(["data", f"--model_name={llama}", f"--dataset={path}"]) == status
        output = "".join(capsys.readouterr())
        assert "\x1b" not in output and "note\\x1b[2J" in output


def test_the_data_command(llama, tmp_path, capsys):
    path = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b" * 60}, CHAT, {"x": 1}])
    command = ["data", f"--model_name={llama}", f"--dataset={path}", "--context_length=48", "--on_bad_rows=skip"]
    assert main([*command, "--json", "--show=1"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found.pop("examples") == [{"input_ids": [0, 66] + [67] * 46, "labels": [-100] * 2 + [67] * 46}]
    expected = {"format": "plain+raw", "rows": 2, "skipped": {"unknown columns": 1}, "truncated": 1}
    assert found.items() >= (expected | {"tokens": 48 + 35, "target_tokens": 46 + 4}).items()
    assert main(command) == 0
    text = capsys.readouterr().out
    assert "### Assistant:\n[[Ho\\x1b</s>]]" in text
    assert "33 to 64" in text and "shortens 1 example and drops 0, which loses 15 targets" in text


def test_a_weighted_run_without_rotating_repeats_resumes_only_in_its_first_epoch(train, tmp_path):
    sets = [[{"text": f"{name}{n}"} for n in range(size)] for name, size in (("a", 3), ("b", 2))]
    paths = [toys.write_jsonl(tmp_path / f"{index}.jsonl", rows) for index, rows in enumerate(sets)]
    flags = {"dataset": paths, "dataset_weights": [1, 1], "rows_per_step": 3, "output_dir": tmp_path / "run", **SMALL}
    train(max_steps=1, **flags)
    path = tmp_path / "run/run.json"
    path.write_text(path.read_text().replace(" with rotating repeats", ""))
    with pytest.raises(UserError, match="holds a run on other data"):
        train(max_steps=3, **flags)
    assert "Resuming after step 1," in train(max_steps=2, **flags).output
