"""Several data sets in one run, and rows that come from Python."""

import json
from collections import Counter

import datasets
import pytest

from fsdpqlora import Config, UserError
from fsdpqlora.cli import main
from fsdpqlora.commands.trl import config_of
from fsdpqlora.data.readers.in_memory import with_rows_in_files
from tests.support.reading import load, read, shared_tokenizer
from tests.support.templates import tokenizer_with
from tests.support.toys import write_jsonl


@pytest.fixture
def two_sets(tmp_path):
    sizes = {"a": 12, "b": 3}
    return [
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(sizes[name])]) for name in sizes
    ]


def texts_in(documents):
    return Counter(shared_tokenizer().decode(document.tokens[1:-1, 0]) for document in documents)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("weights", "expected"), [(None, (12, 3)), ([1, 1], (12, 12)), ("0.25,0.5", (12, 24))])
def test_weights_are_shares_of_an_epoch_and_lose_no_row(two_sets, weights, expected, streaming):
    corpus = load(two_sets, dataset_weights=weights, streaming=streaming).training
    texts = texts_in(document for row in corpus.epoch(0) for document in row)
    assert len(texts) == 15 and corpus.rows == texts.total()
    counts = [sum(count for text, count in texts.items() if text[0] == name) for name in "ab"]
    assert counts == pytest.approx(expected, abs=1 if streaming and weights else 0)


@pytest.mark.parametrize("streaming", [False, True])
def test_equal_and_repeated_rows_fall_on_one_side(two_sets, streaming):
    data = load([*two_sets, two_sets[0]], dataset_weights=[1, 4, 1], eval_fraction=0.2, streaming=streaming)
    held, kept = texts_in(data.evaluation.documents()), texts_in(data.training.documents())
    assert (len(held), len(kept), len(held | kept)) == (3, 12, 15)


def test_the_documents_of_a_chat_fall_on_one_side(tmp_path):
    rows = [{"conversation": [[f"<{number}>", "a"], ["q", "b"]]} for number in range(10)]
    data = load(write_jsonl(tmp_path / "rows.jsonl", rows), tokenizer := tokenizer_with("qwen3"), eval_fraction=0.3)
    sequences = (each for document in data.evaluation.documents() for each in document.sequences())
    held = [tokenizer.decode(sequence.tokens[:, 0]).split("\n")[1][:3] for sequence in sequences]
    assert list(Counter(held).values()) == [2, 2, 2]


def test_the_flag_is_repeated_and_each_set_is_counted(llama, two_sets, capsys):
    command = ["data", f"--model_name={llama}", *(f"--dataset={path}" for path in two_sets), "--json"]
    assert main([*command, "--dataset_weights", "1", "1"]) == 0
    output = capsys.readouterr()
    found = json.loads(output.out)
    assert ([each["rows"] for each in found["datasets"]], found["rows"], found["epoch_rows"]) == ([12, 3], 15, 24)
    assert f"12 of {two_sets[0]}, 12 of {two_sets[1]}" in output.err
    assert main([*command, "--dataset_weights", "1", "1", "1"]) == 2


def test_trls_list_of_datasets(tmp_path, two_sets, capsys):
    entries = [{"path": "json", "data_files": str(two_sets[0]), "fraction": 3}]
    entries.append({"path": "org/set", "name": "en", "split": "sft", "fraction": 1})
    (path := tmp_path / "sft.json").write_text(json.dumps({"model_name_or_path": "m", "datasets": entries}))
    config = config_of(["--config", str(path)])
    assert (config.dataset, config.dataset_weights) == ([str(two_sets[0]), "org/set"], [3, 1])
    assert (config.dataset_config, config.dataset_split) == (["default", "en"], ["train", "sft"])
    assert f"--dataset={two_sets[0]} --dataset=org/set" in capsys.readouterr().out


def test_rows_from_python():
    rows = [{"prompt": "a", "completion": "é"}, {"prompt": "b", "completion": "007"}]
    one, other = (with_rows_in_files(Config(dataset=each)).dataset for each in (rows, datasets.Dataset.from_list(rows)))
    assert one == other
    assert read(one) == [("<s>a", "é</s>"), ("<s>b", "007</s>")]
    for bad in ([], datasets.Dataset.from_list(rows).to_iterable_dataset(), rows[0]):
        with pytest.raises(UserError, match="--dataset cannot be"):
            Config(dataset=bad)
