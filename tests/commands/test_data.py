"""`fsdpqlora data`."""

import shutil

import pytest

from fsdpqlora import cli
from tests.support import toys
from tests.support.commands import as_flags


def test_falling_back_on_the_default_model_or_data_is_said(llama, dataset_hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama, "meta-llama/Llama-2-7b-hf")
    (folder := dataset_hub / "yahma/alpaca-cleaned").mkdir(parents=True)
    toys.write_jsonl(folder / "train.jsonl", [{"instruction": "a", "output": "b"}])
    for flags, said in (
        ({"dataset": "dummy"}, "--model_name, meta-llama/Llama-2-7b-hf"),
        ({"model_name": toys.write_model("long", max_position_embeddings=256)}, "--dataset, alpaca_sample"),
    ):
        assert cli.main(["data", *as_flags(**flags)]) == 0
        lines = capsys.readouterr().out.splitlines()
        assert [line for line in lines if "default" in line] == [f"Using the default {said}"]


def test_the_context_is_2048_on_a_longer_model_and_data_needs_no_weights(as_json, tmp_path):
    model = toys.write_shape(tmp_path, "llama-3.1-8b")
    assert as_json("data", model_name=model, dataset="dummy", dataset_samples=1)["tokens"] == 2048


@pytest.mark.parametrize(
    ("flags", "count"), [({}, 3), ({"show": 0}, 0), ({"show": -1}, 12), ({"show": -1, "packing": True}, 12)], ids=str
)
def test_examples_are_in_file_order(as_json, llama, rows, rows_file, flags, count):
    assert as_json("data", model_name=llama, dataset=rows_file, **flags)["examples"] == rows[:count]
