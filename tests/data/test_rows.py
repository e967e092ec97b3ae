import json

import pytest
from transformers import AutoTokenizer

from fsdpqlora import UserError
from fsdpqlora.console import console
from fsdpqlora.data.encode import load_documents
from scripts.random_model import VOCABULARY, byte_tokenizer
from tests.toys import write_jsonl

ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."


def read(source, samples=None, context_length=999, tokenizer=None):
    """Each row as its context and its targets, in text."""
    tokenizer = tokenizer or byte_tokenizer()
    documents = load_documents(str(source), samples, tokenizer, context_length, len(tokenizer))
    rows = []
    for row in range(len(documents)):
        ids, labels = documents.input_ids[documents.span(row)], documents.labels[documents.span(row)]
        rows.append((tokenizer.decode(ids[labels == -100]), tokenizer.decode(labels[labels != -100])))
    return rows


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "2 + 2\n", "completion": " 4", "id": 7}, ("<s>2 + 2\n", " 4</s>")),
        ({"prompt": "<s>a", "completion": "b</s>"}, ("<s>a", "b</s>")),
        ({"prompt": "", "completion": 42}, ("<s>", "42</s>")),
        ({"prompt": "{x}", "completion": ""}, ("<s>{x}", "</s>")),
        (
            {"instruction": "Add", "input": "", "output": "3"},
            (f"<s>{ALPACA.format('')}\n\n### Instruction:\nAdd\n\n### Response:", "3</s>"),
        ),
        (
            {"instruction": "Add", "input": "1 2", "output": "3"},
            (
                f"<s>{ALPACA.format(', paired with an input that provides further context')}\n\n"
                "### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:",
                "3</s>",
            ),
        ),
        ({"input_ids": [66, 67, 68]}, ("a", "bc")),
        ({"input_ids": [66, 67, 68], "labels": [-100, -100, 69]}, ("ab", "d")),
        ({"input_ids": [1, 66, 67, 1], "attention_mask": [0, 1, 1, 0]}, ("a", "b")),
    ],
)
def test_shapes(tmp_path, row, expected):
    assert read(write_jsonl(tmp_path / "rows.jsonl", [row])) == [expected]


def test_a_token_that_spans_the_join_is_a_target(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "The answer is ", "completion": "blue"}])
    assert read(path, tokenizer=tokenizer) == [("The answer is", " blue<|endoftext|>")]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", "\n \n")])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    line = json.dumps({"prompt": "é\u2028", "completion": "ü"}, ensure_ascii=False)
    (path := tmp_path / "rows.jsonl").write_bytes(f"{line}{newline}{line}".encode(encoding))
    assert read(path) == [("<s>é\u2028", "ü</s>")] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", ', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"prompt": "\xe9", "completion": "a"}', "not UTF-8"),
        (b'{"prompt": "\\ud83d", "completion": "a"}', "surrogate"),
        (b'["a"]', "not a JSON object"),
        (b'{"q": "a", "a": "b"}', "has the keys q, a"),
        (b'{"prompt": "a", "completion": null}', "completion is null"),
        (b'{"prompt": [{"role": "user"}], "completion": "a"}', "prompt is a list"),
        (b'{"input_ids": [1, 2.5]}', "whole numbers"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "2 input_ids but 1 labels"),
        (b'{"input_ids": [1, 258]}', "token 258 is outside"),
        (b'{"input_ids": [1, 2], "labels": [1, -1]}', "token -1 is outside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    (path := tmp_path / "rows.jsonl").write_bytes(b'{"input_ids": [1, 2]}\n\n' + line)
    with pytest.raises(UserError, match=f"rows.jsonl, line 3: .*{message}"):
        read(path)


def test_long_rows_are_cut_and_counted(tmp_path, capsys):
    rows = [{"prompt": "a", "completion": "bcdef"}, {"prompt": "abcdef", "completion": "g"}]
    path = write_jsonl(tmp_path / "rows.jsonl", [*rows, {"prompt": "a", "completion": "b"}])
    with console(speaks=True, verbose=False):
        assert read(path, context_length=4) == [("<s>a", "bc"), ("<s>a", "b</s>")]
    output = capsys.readouterr()
    assert "2 cut to 4 tokens; 1 left out" in output.out
    assert "cuts off 60% of the targets" in output.err


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no rows"),
        ([{"input_ids": [5]}, {"input_ids": []}], "No row"),
        ([{"prompt": "abcdef", "completion": "g"}], "--context_length of 4"),
    ],
)
def test_nothing_to_learn(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        read(write_jsonl(tmp_path / "rows.jsonl", rows), context_length=4)


@pytest.mark.parametrize(
    ("preset", "file", "row", "count", "expected"),
    [
        ("alpaca", "yahma/alpaca-cleaned/train", {"instruction": "a", "input": "", "output": "b"}, 600, None),
        ("alpaca_sample", "yahma/alpaca-cleaned/train", {"instruction": "a", "input": "", "output": "b"}, 512, None),
        (
            "guanaco",
            "timdettmers/openassistant-guanaco/train",
            {"text": "### Human: a### Assistant: b### Human: c"},
            600,
            ("<s>### Human: a### Assistant: ", "b### Human: c</s>"),
        ),
        (
            "sql",
            "knowrohit07/know_sql/validation",
            {"context": "c", "question": "q", "answer": "a"},
            600,
            ("<s>###Context:\nc\n###Question:\nq\n###Answer:\n", "a</s>"),
        ),
        (
            "orca_math",
            "microsoft/orca-math-word-problems-200k/train",
            {"question": "q", "answer": "a"},
            512,
            ("<s>###Question:\nq\n###Answer:\n", "a</s>"),
        ),
    ],
)
def test_presets(tmp_path, monkeypatch, preset, file, row, count, expected):
    """`datasets` takes a folder at the hub id's path in place of the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (path := tmp_path / f"{file}.jsonl").parent.mkdir(parents=True)
    write_jsonl(path, [row] * 600)
    assert read(preset) == [expected or read(path, samples=1)[0]] * count
    assert len(read(preset, samples=550)) == 550


def test_dummy_rows_fill_the_context():
    documents = load_documents("dummy", None, byte_tokenizer(), 40, VOCABULARY)
    assert [documents.length(row) for row in range(len(documents))] == [40] * 512
