"""`generate --dataset`: the rows that it takes, and the file that it writes."""

import csv
import json
from unittest.mock import patch

import pytest

from fsdpqlora import UserError
from fsdpqlora.cli import main
from fsdpqlora.evaluation.answer_files import Journal, write_answers
from fsdpqlora.evaluation.table_prompts import read_prompt_rows
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.scheduling.scheduler import Scheduler
from fsdpqlora.generation.streaming import Answer
from fsdpqlora.system.logging import console
from tests.generation.support import SOUNDS
from tests.support import commands, toys
from tests.support.patches import spy
from tests.support.reading import said

ROWS = [{"id": number, "animal": animal} for number, animal in enumerate(SOUNDS)]


@pytest.fixture
def generate(sounds, tmp_path):
    def run(**flags):
        defaults = {"dataset": tmp_path / "in.jsonl", "output": tmp_path / "out.jsonl", "max_new_tokens": 12}
        flags = {name: value for name, value in (defaults | flags).items() if value is not None}
        return main(["generate", str(sounds), *commands.as_flags(device=toys.DEVICE, **flags)])

    toys.write_jsonl(tmp_path / "in.jsonl", ROWS)
    return run


def test_a_killed_command_resumes_and_the_rows_keep_their_order(generate, tmp_path):
    add = Journal.add

    def killed_after_two(journal, key, answer):
        add(journal, key, answer)
        if len(journal.answers) == 2:
            journal._write('["a torn li')
            raise KeyboardInterrupt

    with patch.object(Journal, "add", killed_after_two):
        assert generate() == 130
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl.partial"]
    with spy(Scheduler, "add") as asking:
        assert generate() == 0
    assert asking.call_count == 2
    expected = [row | {"completion": SOUNDS[row["animal"]], "stopped": True} for row in ROWS]
    assert toys.read_jsonl(tmp_path / "out.jsonl") == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.slow
def test_answers_from_other_settings_are_not_reused_and_each_row_has_its_own_seed(generate, tmp_path):
    toys.write_jsonl(tmp_path / "in.jsonl", [{"animal": "cat"}] * 2)
    with patch("fsdpqlora.commands.generate.write_answers", side_effect=KeyboardInterrupt):
        assert generate() == 130
    for name in ("out.jsonl", "again.jsonl"):
        assert generate(temperature=9, seed=1, output=tmp_path / name) == 0
    first, second = toys.read_jsonl(tmp_path / "out.jsonl")
    assert len({first["completion"], second["completion"], "Meow 1"}) == 3
    assert toys.read_jsonl(tmp_path / "again.jsonl") == [first, second]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"output": "in.jsonl"}, "already exists"),
        ({"output": "out.xlsx"}, ".jsonl or .csv"),
        ({"output": "mine.csv"}, "holds no unfinished answers"),
        ({"output": None}, "needs an --output"),
        ({"prompt": "cat"}, "either --prompt or --dataset"),
        ({"prompt": "cat", "dataset": None}, "--output needs a --dataset"),
        ({"input": "x"}, "--input goes with --prompt"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_and_changes_no_file(generate, tmp_path, monkeypatch, capsys, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.csv.partial").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert generate(**flags) == 2
    assert words in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_two_commands_do_not_share_an_output(tmp_path):
    with Journal(tmp_path / "out.csv"), pytest.raises(UserError, match="Another command"):
        Journal(tmp_path / "out.csv")


def test_no_column_is_overwritten_and_no_cell_is_a_formula(tmp_path):
    rows = [{"=1": "@a", "Completion": "mine", "n": -5}, {"n": "-1+2", "chat": [{"é": None}]}]
    answers = [Answer(' =HYPERLINK("x")', "\t=1", False), None]
    write_answers(tmp_path / "out.csv", rows, answers)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=1", "Completion", "n", "chat", "generated_completion", "stopped", "reasoning"],
            ["'@a", "mine", "-5", "", '\' =HYPERLINK("x")', "false", "'\t=1"],
            ["", "", "'-1+2", '[{"é": null}]', "", "", ""],
        ]
    write_answers(tmp_path / "out.jsonl", rows, answers)
    added = {"generated_completion": answers[0].text, "stopped": False, "reasoning": "\t=1"}
    assert toys.read_jsonl(tmp_path / "out.jsonl") == [rows[0] | added, rows[1] | dict.fromkeys(added)]


@pytest.fixture(scope="module")
def opened(sounds):
    return TrainedRun.open(str(sounds), None, False)


def prompts_of(opened, path, system=None, **flags):
    rows = read_prompt_rows(opened, str(path), flags, system)
    return [row.prompt and opened.spec.pretrained.tokenizer.decode(row.prompt) for row in rows]


ASKED = "<s>### User:\nq\n\n### Assistant:\n"
TIE = {"prompt": "q", "response_a": "a", "response_b": "b", "winner": "tie"}


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"animal": "q", "sound": "a"}, {}),
        ({"animal": "q", "sound": ""}, {}),
        ({"Question": "q"}, {}),
        ({"prompt": "q", "completion": "a", "is_correct": False}, {}),
        ({"prompt": "q", "completion": "a", "label": False}, {}),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {}),
        ({"messages": said(*"qa")}, {}),
        ({"messages": said("q")}, {}),
        ({"messages": said(*"qa"), "weight": 0}, {}),
        (TIE, {"candidate_columns": ["response_a", "response_b"], "winner_column": "winner"}),
        ({"x": "q", "y": "z"}, {"prompt_column": "x"}),
    ],
    ids=str,
)
def test_every_layout_gives_one_prompt_without_its_answer(opened, tmp_path, row, flags):
    assert prompts_of(opened, toys.write_jsonl(tmp_path / "in.jsonl", [row] * 2), **flags) == [ASKED] * 2


def test_turns_lines_tokens_and_a_system_prompt(opened, tmp_path):
    rows = [{"messages": said(*"xyqa")}, {"input_ids": [70, 71, 72], "labels": [-100, -100, 72]}]
    chat, tokens = prompts_of(opened, toys.write_jsonl(tmp_path / "in.jsonl", rows))
    assert chat.endswith(ASKED[3:]) and "\ny</s>" in chat and len(tokens) == 2
    (tmp_path / "in.txt").write_text("q\n\nq\n")
    assert prompts_of(opened, tmp_path / "in.txt", "Hm") == [f"<s>### System:\nHm\n\n{ASKED[3:]}"] * 2


def test_a_row_that_cannot_be_asked_is_named_or_left_without_an_answer(opened, tmp_path):
    (path := tmp_path / "in.jsonl").write_text("\n".join([json.dumps({"animal": each}) for each in ("q", "x" * 200)]))
    with pytest.raises(UserError, match=r"line 2: its prompt has 2\d\d tokens"):
        prompts_of(opened, path)
    assert prompts_of(opened, path, on_bad_rows="skip") == [ASKED, None]


@pytest.mark.parametrize("table", ["How do I pay?\nMy card is lost\nIt broke", "1,A cat\n2,A dog\n3,A cow"])
def test_a_table_without_a_header_loses_no_row(opened, tmp_path, table):
    (path := tmp_path / "in.csv").write_text(table)
    with pytest.raises(UserError, match=r"no header.*--column_names"):
        prompts_of(opened, path)
    assert len(prompts_of(opened, path, column_names=["id", "animal"][-1 - ("," in table) :])) == 3


def test_the_columns_that_are_not_asked_are_named(opened, tmp_path, capsys):
    path = toys.write_jsonl(tmp_path / "in.jsonl", [{"animal": "q", "title": "t", "sound": "a"}])
    with console(is_main=True, verbose=False):
        prompts_of(opened, path)
    assert "The prompts come from animal, and not from sound, title" in capsys.readouterr().out


@pytest.mark.parametrize(
    "table", ["Tickets\n\nquestion\nq\nq", "sep=,\nAnimal\nq\nq", "Tickets;\nid;question\n1;q\n2;q"]
)
def test_a_title_above_the_header_of_prompts_alone_is_skipped(opened, tmp_path, table):
    (path := tmp_path / "in.csv").write_text(table)
    assert prompts_of(opened, path) == [ASKED] * 2


def test_a_table_without_prompts_is_not_asked_for_answers(opened, tmp_path):
    with pytest.raises(UserError, match=r"no prompt is found among date, id\. Pass --prompt_column"):
        prompts_of(opened, toys.write_jsonl(tmp_path / "in.jsonl", [{"id": 1, "date": "2024-01-31"}]))
