"""Packing, streaming, evaluation and chats, in whole runs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from fsdpqlora import UserError
from fsdpqlora.cli import main
from tests import oracle, toys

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
@pytest.mark.sampled(every=4)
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
def test_evaluating_on_a_share_as_the_run_goes(train, every, expected):
    run = train(toys.TWO, eval_fraction=0.25, eval_steps=every, rows_per_step=3, num_epochs=2, **SMALL)
    assert [line["step"] for line in toys.read_jsonl(run.folder / "metrics.jsonl") if "eval_loss" in line] == expected
    assert len(set(run.evaluations)) == len(expected)


def test_a_bad_row_late_in_a_stream_stops_every_rank(train, tmp_path):
    path = toys.write_jsonl(tmp_path / "rows.jsonl", [{"text": "a"}] * 8200 + [{"text": None, "b": 1}, {"b": 1}])
    with pytest.raises(UserError, match="line 8202"):
        train(toys.TWO, dataset=path, streaming=True, max_steps=9, batch_size=1024, **SMALL)


def test_the_template_is_saved_and_untrained_tokens_are_named(train, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    tokenizer.save_pretrained(model)
    path = toys.write_jsonl(tmp_path / "rows.jsonl", [CHAT])
    assert "not been trained" not in train(model_name=model, dataset=path, **SMALL).output
    for file in model.glob("*.safetensors"):
        if (name := "model.embed_tokens.weight") in (tensors := load_file(file)):
            save_file(tensors | {name: tensors[name].index_fill(0, torch.tensor(1), 1e-20)}, file)
    assert "not been trained on the template's </s>" in train(model_name=model, dataset=path, **SMALL).output
    run = train(model_name=model, dataset=path, prompt_format="plain", **SMALL)
    assert "target  'Ho\\x1b</s>'" in run.output
    prompt = AutoTokenizer.from_pretrained(run.folder).apply_chat_template(
        CHAT["messages"][:1], tokenize=False, add_generation_prompt=True
    )
    assert prompt == "<s>### User:\nHi\n\n### Assistant:\n"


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
    assert "33 to 64" in text and "shortens 1 rows and drops 0, which loses 15 targets" in text
