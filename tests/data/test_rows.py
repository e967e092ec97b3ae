import json

import pytest
from transformers import AutoTokenizer

from fsdpqlora import UserError
from fsdpqlora.cli import main
from fsdpqlora.system.logging import console
from scripts.support.random_model import byte_tokenizer
from tests.support import reading, toys
from tests.support.reading import documents, load, read
from tests.support.toys import write_jsonl

ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "2 + 2\n", "completion": " 4", "id": 7}, ("<s>2 + 2\n", " 4</s>")),
        ({"prompt": "<s>a", "completion": "b</s>"}, ("<s>a", "b</s>")),
        ({"prompt": "", "completion": 42}, ("<s>", "42</s>")),
        ({"prompt": "{x}", "completion": "{{ y }}"}, ("<s>{x}", "{{ y }}</s>")),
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
        ({"question": "q", "answer": "a"}, ("<s>### User:\nq\n\n### Assistant:\n\n", "a</s>")),
        (
            {"System_Prompt": "s", " Instruction": "q", "context": "c", "RESPONSE": True},
            ("<s>### System:\ns\n\n### User:\nc\n\nq\n\n### Assistant:\n\n", "true</s>"),
        ),
        ({"text": "abc", "id": 1, "source": "web", "date": "May", "url": "u"}, ("<s>", "abc</s>")),
        ({"input_ids": [66, 67, 68], "completion_mask": [0, 0, 1]}, ("ab", "c")),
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


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", ', "not valid JSON"),
        (b"[" * 100_000, "nested over 100"),
        (b'{"text": "a", "x": ' + b"[" * 101 + b"]" * 101 + b"}", "nested over 100"),
        (b'{"prompt": "\xc3\xa9 \xe9", "completion": "a"}', "not UTF-8"),
        (b'{"prompt": "\\ud83d", "completion": "a"}', "surrogate"),
        (b'["a"]', "not a JSON object"),
        (b'{"x": "a", "y": "b"}', "no known shape"),
        (b'{"prompt": "a", "completion": null}', "completion is null"),
        (b'{"prompt": "a", "completion": " "}', "completion is blank"),
        (b'{"question": "", "answer": "a"}', "question is blank"),
        (b'{"prompt": ["a"], "completion": "a"}', "prompt is a list"),
        (b'{"problem": "a", "solution": "b", "answer": 1}', "several ways"),
        (b'{"instruction": "a", "instances": [{"output": "b"}]}', "\\n.*\\n  instances.0.output"),
        (b'{"chosen": [{"role": "user"}]}', "no known shape"),
        (b'{"Text": "a", "text ": "b"}', "2 columns are named text"),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', "message 1 has the role 'narrator'"),
        (b'{"messages": [{"role": "user", "content": [{"type": "audio"}]}]}', "part of type audio"),
        (b'{"messages": [{"from": "function_call", "value": "{"}]}', "message 1, not valid JSON"),
        (b'{"messages": [' + b"{}," * 2000 + b"{}]}", "over 2,000 messages"),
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
    with console(is_main=True, verbose=False):
        assert read(path, context_length=4) == [("<s>a", "bc"), ("<s>a", "b</s>")]
    output = capsys.readouterr()
    assert "1 cut to 4 tokens; 1 left out (cut before its targets)" in output.out
    assert "2 rows of" in output.err and "cuts off 60% of the targets" in output.err


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("lengths", "limit", "expected"),
    [([10] * 99 + [24], 999, 16), ([10] * 9 + [25], 999, 32), ([10] * 99 + [99, 130], 999, 128), ([90], 48, 48)],
    ids=str,
)
def test_a_context_grows_until_under_a_hundredth_of_the_targets_is_lost(tmp_path, lengths, limit, expected, streaming):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b" * (n - 3)} for n in lengths])
    lost = sum(max(0, n - expected) for n in lengths)
    data = load(path, context_length=16, longest_context=limit, streaming=streaming)
    assert (data.encoder.context_length, data.training.stats.lost_targets) == (expected, lost)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_context_that_cuts_off_most_targets_must_be_asked_for(llama, tmp_path, as_json, capsys, streaming):
    limit = json.loads((llama / "config.json").read_text())["max_position_embeddings"]
    path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "a", "answer": "b" * 4 * limit}])
    command = ["data", f"--model_name={llama}", f"--dataset={path}", f"--streaming={streaming}"]
    for more in ([], [f"--context_length={9 * limit}"]):
        assert main([*command, *more]) == 2
        assert f"or pass --context_length {limit} to train on what fits" in capsys.readouterr().err
    assert as_json(*command, context_length=limit)["tokens"] == limit


def test_a_context_grows_for_long_prompts_and_not_for_plain_text(tmp_path):
    for row, expected in (({"prompt": "a" * 40, "completion": "b"}, 64), ({"text": "a" * 400}, 16)):
        data = load(write_jsonl(tmp_path / "rows.jsonl", [row]), context_length=16, longest_context=999)
        assert data.encoder.context_length == expected


@pytest.mark.parametrize("columns", [("prompt", "completion"), ("question", "answer")])
def test_a_huge_row_is_tokenized_in_pieces(tmp_path, monkeypatch, columns):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    path = write_jsonl(
        tmp_path / "rows.jsonl", [dict(zip(columns, ("Say it " * 90, "Some words.\n" * 400), strict=True))]
    )
    (whole,) = documents(path, tokenizer)
    sizes, real = [], type(tokenizer).__call__
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(type(tokenizer), "__call__", lambda *a, **k: sizes.append(len("".join(a[1]))) or real(*a, **k))
    for name in ("tokenize.PIECE", "tokenize.AT_ONCE"):
        monkeypatch.setattr(f"fsdpqlora.data.{name}", 300)
    assert documents(path, tokenizer)[0].tokens.tolist() == whole.tokens.tolist()
    assert max(sizes) < 800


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
    assert read(preset) == [expected or read(path, dataset_samples=1)[0]] * count
    assert len(read(preset, dataset_samples=550)) == 550


def test_dummy_rows_fill_the_context():
    assert [len(document.tokens) for document in documents("dummy", context_length=40)] == [40] * 512


MARKED = {"text": "Q: a\nA: b\nQ: c\nA: d"}


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"de": "a", "en": "b"}, {"prompt_column": "DE", "completion_column": "en", "prompt_format": "raw"}, "b</s>"),
        ({"problem": "a", "solution": "b", "answer": "c"}, {"completion_column": "answer"}, "c</s>"),
        ({"prompt": "a", "completion": "b", "body": "c"}, {"text_column": "body"}, "c</s>"),
        ({"prompt": "a", "completion": "b"}, {"train_on": "all"}, "ab</s>"),
        ({"input_ids": [66, 67, 68], "labels": [-100, -100, 69]}, {"train_on": "all"}, "bc"),
        (MARKED, {"response_template": "\\nA:"}, " b\nQ: c\nA: d</s>"),
        (MARKED, {"response_template": "A:", "train_on": "last_turn"}, " d</s>"),
    ],
)
def test_flags_choose_the_targets(tmp_path, row, flags, expected):
    assert read(write_jsonl(tmp_path / "rows.jsonl", [row]), **flags)[0][1] == expected


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        (MARKED, {"response_template": "Answer:"}, "line 1: the text lacks"),
        (MARKED, {"train_on": "completion"}, "--response_template"),
        (MARKED, {"text_column": "txt"}, "Did you mean text"),
        (MARKED, {"dataset_split": "test"}, "no configs or splits"),
        (MARKED, {"eval_fraction": 0.5}, "leaves no row"),
        ({"messages": [{"role": "user", "content": "a"}]}, {"prompt_format": "raw"}, "this is a chat"),
        ({"q": "a"}, {"on_bad_rows": "skip"}, "No row .* line 1: its columns make no known shape"),
    ],
)
def test_flags_that_do_not_suit_the_rows(tmp_path, row, flags, message):
    with pytest.raises(UserError, match=message):
        read(write_jsonl(tmp_path / "rows.jsonl", [row]), **flags)


def test_a_flag_without_effect_and_an_unused_column_are_named(tmp_path, capsys):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"instruction": "a", "output": "b", "id": 7, "topic": "c"}])
    with console(is_main=True, verbose=False):
        load(path, response_template="A:")
    output = capsys.readouterr()
    assert "columns not used: id, topic" in output.out
    assert "--response_template has no effect on alpaca rows" in output.err


def test_skipped_rows_are_counted_by_reason(tmp_path):
    lines = [
        '{"text": "a"',
        '{"text": "b"}',
        "{",
        '{"text": [1], "id": 1}',
        '{"text": "", "id": 2}',
        "7",
        '{"text": "c"}',
    ]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    assert read(path, on_bad_rows="skip") == [("<s>", "b</s>"), ("<s>", "c</s>")]
    skipped = load(path, on_bad_rows="skip").training.stats.skipped
    assert skipped == {"not JSON": 2, "bad message": 1, "empty": 1, "not an object": 1}


@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M", None])
def test_a_text_file_becomes_windows_in_which_every_token_is_a_target_once(tmp_path, monkeypatch, name):
    monkeypatch.setattr("fsdpqlora.data.tokenize.PIECE", 500)
    monkeypatch.setattr("fsdpqlora.data.readers.files.BLOCK", 100)
    tokenizer = AutoTokenizer.from_pretrained(name) if name else byte_tokenizer()
    text = "".join(f" = Title {n} = \n\n\n Some words, and  more.\n\n" for n in range(100))
    (path := tmp_path / "wiki.txt").write_text(text)
    windows = [document.tokens for document in documents(path, tokenizer, context_length=32)]
    targets = [label for window in windows for label in window[:, 1] if label != -100]
    assert targets == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id][1:]
    assert {len(window) for window in windows[:-1]} == {32}
    assert name or {window[0, 0] for window in windows} == {tokenizer.bos_token_id}


def test_a_config_of_a_dataset_on_the_hub(dataset_hub):
    (folder := dataset_hub / "org/set").mkdir(parents=True)
    configs = [{"config_name": name, "data_files": f"{name}.jsonl", "default": name == "en"} for name in ("en", "de")]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for name in ("en", "de"):
        toys.write_jsonl(folder / f"{name}.jsonl", [{"text": name}])
    assert reading.read("org/set", dataset_config="de") == [("<s>", "de</s>")]


@pytest.mark.parametrize(("context_length", "warns"), [(101, False), (100, True)])
def test_a_warning_comes_when_a_row_loses_its_end(tmp_path, capsys, context_length, warns):
    path = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "", "completion": "a" * 99}])
    with console(is_main=True, verbose=False):
        reading.load(path, context_length=context_length)
    assert ("cuts off" in capsys.readouterr().err) == warns


def test_a_small_loss_of_targets_is_not_called_none(tmp_path, capsys):
    path = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "", "completion": "a" * 299}])
    with console(is_main=True, verbose=False):
        reading.load(path, context_length=300)
    assert "cuts off under 1% of the targets" in capsys.readouterr().err


def test_only_its_owner_can_read_the_token_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load(write_jsonl(tmp_path / "rows.jsonl", [{"text": "private"}]))
    (entry,) = tmp_path.glob("fsdpqlora/tokens/*")
    assert entry.stat().st_mode & 0o777 == 0o700
