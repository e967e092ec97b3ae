"""Rows as prompts for a reward."""

import json

import pytest

from fsdpqlora import Config, UserError
from fsdpqlora.cli import main
from fsdpqlora.data.prompts.encoder import row_of
from fsdpqlora.distributed.world import OneProcess
from fsdpqlora.training.resolve import resolve
from tests.support import toys
from tests.support.reading import said

TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    "{{ '[a]' if add_generation_prompt }}"
)


@pytest.fixture
def read(llama, tmp_path):
    """Returns the run's data, from rows or from a file's text."""

    def data(rows, name="rows.jsonl", **flags):
        path = tmp_path / name
        path.write_text(rows) if isinstance(rows, str) else toys.write_jsonl(path, rows)
        (tmp_path / "chat.jinja").write_text(TEMPLATE)
        flags = {"model_name": llama, "chat_template": tmp_path / "chat.jinja"} | flags
        config = Config(dataset=path, objective="grpo", **flags)
        return resolve("data", config, None, None, OneProcess()).data

    return data


def asked(data):
    decode = data.encoder.tokenizer.decode
    return [(decode(each.tokens[:, 0]).removeprefix("<s>"), row_of(each)[1]) for each in data.training.documents()]


@pytest.mark.parametrize(
    ("row", "flags", "prompt", "expected"),
    [
        ({"question": "q", "answer": 4}, {}, "[u]q[a]", "4"),
        ({"Question": "q", "Answer": " "}, {}, "[u]q[a]", None),
        ({"prompt": "q"}, {}, "[u]q[a]", None),
        ({"text": "q"}, {}, "[u]q[a]", None),
        ({"prompt": "q"}, {"chat_template": None}, "q", None),
        ({"prompt": "q", "nums": [3, 4], "is_good": False, "score": 3}, {}, "[u]q[a]", None),
        ({"prompt": "q", "label": False}, {}, "[u]q[a]", None),
        ({"prompt": "q", "label": False}, {"completion_column": "label"}, "[u]q[a]", "false"),
        ({"question": "q", "answer": "wrong", "label": False}, {}, "[u]q[a]", None),
        ({"problem": "q", "solution": "long", "answer": "4"}, {}, "[u]q[a]", None),
        ({"problem": "q", "solution": "long", "answer": "4"}, {"completion_column": "answer"}, "[u]q[a]", "4"),
        ({"question": "q", "context": "c", "reasoning": "because", "answer": "4"}, {}, "[u]c\n\nq[a]", "4"),
        ({"prompt": said("q"), "solution": "4"}, {}, "[u]q[a]", "4"),
        ({"prompt": said("q"), "grader": {"truth": "4"}}, {}, "[u]q[a]", None),
        ({"prompt": said("q"), "grader": {"truth": "4"}}, {"completion_column": "grader.truth"}, "[u]q[a]", "4"),
        ({"messages": said("q"), "target": "12", "nums": "[3, 4]"}, {}, "[u]q[a]", "12"),
        ({"messages": said("q"), "context": "c"}, {}, "[u]c\n\nq[a]", None),
        ({"messages": said("q", "a", "r")}, {}, "[u]q[a]a</s>[u]r[a]", None),
        ({"messages": said("q", "a", "r", "b")}, {}, "[u]q[a]a</s>[u]r[a]", "b"),
        ({"messages": said("q", "so 8"), "answer": "2"}, {}, "[u]q[a]", "2"),
        ({"messages": json.dumps(said("q", "so 8")), "answer": "2"}, {}, "[u]q[a]", "2"),
        ({"messages": said("q", "so 8"), "answer": "2"}, {"ignore_columns": "answer"}, "[u]q[a]", "so 8"),
        (
            {"messages": said("q", "a", "r", "so 8"), "gold": "2"},
            {"completion_column": "gold"},
            "[u]q[a]a</s>[u]r[a]",
            "2",
        ),
        ({"messages": said("q", "so 8"), "problem": "q", "solution": "long", "answer": "2"}, {}, "[u]q[a]", None),
        ({"prompt": said("q", "so 8"), "answer": "2"}, {}, "[u]q[a]", "2"),
        ({"prompt": "q", "chosen": "good", "rejected": "bad"}, {}, "[u]q[a]", "good"),
        ({"a": 2, "b": 3}, {"prompt_template": "{{ a }}+{{ b }}"}, "[u]2+3[a]", None),
        ({"prompt": "q", "context": "c", "answer": "4"}, {"column_order": "trl", "prompt_format": "trl"}, "q", "4"),
        ({"prompt": said("q"), "input": "secret"}, {"column_order": "trl", "prompt_format": "trl"}, "[u]q[a]", None),
    ],
)
def test_each_row_is_one_prompt_and_keeps_its_columns(read, row, flags, prompt, expected):
    data = read([row], **flags)
    assert asked(data) == [(prompt, expected)]
    assert row_of(next(data.training.documents()))[0].columns == row


def test_a_blank_answer_does_not_change_the_format(read, tmp_path):
    flags = {"chat_template": None, "model_name": toys.write_model(tmp_path / "base", max_position_embeddings=512)}
    data = read([{"instruction": "q", "output": output} for output in ("a", "")], **flags)
    (one, _), (other, expected) = asked(data)
    assert one == other and expected is None and data.formats == ["alpaca"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "q one\n\nq two\n"),
        ("a.csv", "My prompts\n\nPROMPT;level\nq one;1\n;\nq two;2\n"),
        ("a.tsv", "query\nq one\nq two"),
    ],
)
@pytest.mark.parametrize("streaming", [False, True])
def test_files_of_prompts_alone(read, name, text, streaming):
    assert asked(read(text, name, streaming=streaming)) == [("[u]q one[a]", None), ("[u]q two[a]", None)]


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ("What is the tide?\nAnd the wind?\n", {"name": "a.csv"}, "no header"),
        ([{"x": 1, "y": 2}], {}, "Pass --prompt_column"),
        ([{"question": "q", "text": "a passage", "answer": "a"}], {}, "several ways"),
        ([{"prompt": "q", "answer": "a"}], {"completion_column": "anwser"}, "Did you mean answer"),
        ([{"prompt": "q"}, {"prompt": "", "level": 2}], {}, "line 2: prompt is blank"),
        ([{"prompt": said("q", "Let me")}], {"column_order": "trl"}, "Continuing a turn is not supported"),
        ([{"prompt": "q" * 200}], {}, "--context_length of 127"),
    ],
)
def test_what_is_refused(read, rows, flags, cause):
    with pytest.raises(UserError, match=cause):
        read(rows, **flags)


def test_a_column_that_the_model_does_not_see_is_named(llama, tmp_path, capsys):
    rows = toys.write_jsonl(tmp_path / "rows.jsonl", [{"question": "What is it?", "snippet": "f()", "answer": "4"}])
    assert main(["data", f"--model_name={llama}", f"--dataset={rows}", "--reward=number"]) == 0
    assert "columns not in the prompt: snippet" in "".join(capsys.readouterr())


def test_a_long_prompt_is_left_out_and_never_cut(read):
    data = read([{"prompt": "q"}, {"prompt": "q" * 30}], context_length=20)
    assert asked(data) == [("[u]q[a]", None)] and data.training.stats.skipped == {"longer than --context_length": 1}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_changed_cell_is_other_data_and_a_moved_file_is_not(read, streaming):
    def fingerprint(name, truth):
        return read([{"prompt": "q", "truth": truth}], name, streaming=streaming).training.fingerprint

    assert fingerprint("a.jsonl", 1) == fingerprint("b.jsonl", 1) != fingerprint("a.jsonl", 2)
