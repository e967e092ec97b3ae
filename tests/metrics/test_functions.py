"""A user's function as a metric of `eval`, and what `eval` adds by itself."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from fsdpqlora import UserError
from fsdpqlora.cli import main
from fsdpqlora.data.readers.rows import SourceRow
from fsdpqlora.evaluation.questions import read_questions
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.metrics.base import Notes, Sample
from fsdpqlora.metrics.function import FunctionMetric
from fsdpqlora.metrics.selection import make_metric
from tests.generation.support import write_table
from tests.support import toys
from tests.support.reading import said

CODE = """
import json
from helper_of_mine import LIMIT

def recording(**arguments):
    state, log_metric, log_extra = (arguments.pop(name) for name in ("trainer_state", "log_metric", "log_extra"))
    json.dump(arguments | {"step": state.global_step}, open("arguments.json", "w"))
    log_metric("mood", 7)
    log_extra("shouted", [text.upper() for text in arguments["completions"]])
    return [None if legs == "2" else len(text) for text, legs in zip(arguments["completions"], arguments["legs"])]

async def short(completions):
    return [len(text) <= LIMIT for text in completions]

def fragile(completions, legs):
    return [8 / (int(count) - 2) for count in legs]
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path[:])
    (tmp_path / "mine.py").write_text(CODE)
    (tmp_path / "helper_of_mine.py").write_text("LIMIT = 6\n")
    (tmp_path / "rows.csv").write_text("animal,sound,legs\ncat,Meow 1,4\nowl\x1b[2J,Hoo,2\na big dog,Woof,4\n")
    return tmp_path


def command(run, *metrics, dataset="rows.csv"):
    flags = [f"--dataset={dataset}", "--max_new_tokens=12", f"--device={toys.DEVICE}", "--output_dir=out"]
    return ["eval", str(run), *flags, *(["--metric", *metrics] if metrics else [])]


def test_a_function_gets_what_a_reward_gets_in_trl_and_the_expected_answers(as_json, sounds, folder):
    found = as_json(*command(sounds, "mine.py:recording", "mine.short", "trl.rewards.think_format_reward", "Number"))
    tokenizer = AutoTokenizer.from_pretrained(sounds)
    answers = ["Meow 1", "Hoo 4", "Woof 22"]
    assert json.loads(Path("arguments.json").read_text()) == {
        "prompts": ["cat", "owl\x1b[2J", "a big dog"],
        "completions": answers,
        "final_answers": answers,
        "completion_ids": [tokenizer.encode(f"{answer}</s>", add_special_tokens=False) for answer in answers],
        "expected": ["Meow 1", "Hoo", "Woof"],
        "animal": ["cat", "owl\x1b[2J", "a big dog"],
        "sound": ["Meow 1", "Hoo", "Woof"],
        "legs": ["4", "2", "4"],
        "step": 60,
    }
    scores = {"recording": 6.5, "short": 2 / 3, "think_format_reward": 0, "number": 1, "mood": 7, "exact_match": 1 / 3}
    assert {name: found[name] for name in scores} == scores
    rows = toys.read_jsonl(folder / "out/answers.jsonl")
    assert [(row["recording"], row["shouted"]) for row in rows] == [(6, "MEOW 1"), (None, "HOO 4"), (7, "WOOF 22")]


def test_an_exception_comes_with_its_row_and_the_users_traceback_and_the_answers_stay(sounds, folder, capsys):
    assert main(command(sounds, "mine.py:fragile")) == 2
    message = capsys.readouterr().err
    assert "fragile failed for row 2 (rows.csv, line 3)" in message and "'Hoo 4'" in message
    assert "return [8 / (int(count) - 2) for count in legs]" in message and "ZeroDivisionError" in message
    assert "fsdpqlora/" not in message and "\x1b" not in message
    assert [row["exact_match"] for row in toys.read_jsonl(folder / "out/answers.jsonl")] == [True, False, False]


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        ("numbr", "Did you mean number?"),
        ("mine.py", "file.py:name"),
        ("gone.py:f", "gone.py, which is not here"),
        ("mine.py:shrot", "Did you mean short?"),
        ("no_such.module", "No module named 'no_such'"),
        ("mine.py:loss", "loss is taken"),
        ("sql", "needs a --database"),
        ("json", "no expected answer is JSON"),
        ("trl.rewards.accuracy_reward", "missing a required argument: 'solution'"),
    ],
)
def test_a_wrong_metric_is_refused_before_anything_is_written(sounds, folder, capsys, metric, cause):
    assert main(command(sounds, metric)) == 2
    assert cause in capsys.readouterr().err and not (folder / "out").exists()


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        (0.5, "returned 0.5 for 2 answers"),
        ([1], "1 value for 2 answers"),
        ([1, float("nan")], "nan for row 2"),
        (["1", 1], "'1' for row 1"),
    ],
)
def test_a_wrong_return_value_is_refused(returned, cause):
    with pytest.raises(UserError, match=cause):
        FunctionMetric("f", lambda completions: returned).score([Sample("p", "e")] * 2, Notes())


def test_a_chats_prompts_and_completions_are_messages(sounds, tmp_path):
    rows = [{"messages": said("q1", "a1", "q2", "a2"), "topic": "x"}, {"messages": said("q3")}]
    questions = read_questions(
        TrainedRun.open(str(sounds), None, False), str(toys.write_jsonl(tmp_path / "c.jsonl", rows)), {}
    )
    samples = [
        Sample("", expected, row, answer="b") for row, expected in zip(questions.rows, ("a1", "a2", None), strict=True)
    ]
    seen = {}
    metric = FunctionMetric("f", lambda **arguments: seen.update(arguments) or [0] * 3)
    metric.prepare(samples)
    metric.score(samples, Notes())
    assert seen["prompts"] == [said("q1"), said("q1", "a1", "q2"), said("q3")]
    assert (seen["completions"], seen["topic"]) == ([[{"role": "assistant", "content": "b"}]] * 3, ["x", "x", None])


def test_trls_rewards_see_the_reasoning_and_final_answers_lack_it():
    samples = [
        Sample("p", "7", answer=answer, reasoning=reasoning)
        for reasoning, answer in (("Hm.", "7"), ("", "7"), ("Hm", ""))
    ]
    assert make_metric("trl.rewards.think_format_reward", {}, None).score(samples, Notes()) == [1, 0, 0]
    assert FunctionMetric("f", lambda final_answers: [each == "7" for each in final_answers]).score(
        samples, Notes()
    ) == [1, 1, 0]


def test_a_function_that_takes_expected_gets_only_the_rows_that_have_it():
    samples = [Sample("p", expected, SourceRow("", {}, [], False)) for expected in ("abc", None)]
    assert FunctionMetric("f", lambda expected: list(map(len, expected))).score(samples, Notes()) == [3, None]


def test_classes_get_choice_and_a_table_of_what_was_confused(sounds, folder, capsys, as_json):
    rows = [("cat", "meow_1"), ("a big dog", "woof_22"), ("a big dog", "meow_1"), ("owl\x1b[2J", "woof_22")]
    toys.write_jsonl(folder / "c.jsonl", [{"animal": animal, "sound": sound} for animal, sound in rows])
    assert main(command(sounds, dataset="c.jsonl")) == 0
    shown = capsys.readouterr().out
    assert "missed 2 of 4 by choice" in shown and "meow_1    woof_22  " in shown
    assert [row["choice"] for row in toys.read_jsonl(folder / "out/answers.jsonl")] == [True, True, False, False]
    shutil.rmtree("out")
    found = as_json(*command(sounds, dataset="c.jsonl"))
    assert found["confusion"] == {
        "meow_1": {"meow_1": 1, "woof_22": 1},
        "woof_22": {"woof_22": 1, "(no single option)": 1},
    }
    assert (found["choice"], found["exact_match"]) == (0.5, 0)
    assert found["intervals"]["choice"] == pytest.approx([0.15, 0.85], abs=1e-3)


def test_a_database_adds_sql(sounds, folder, as_json):
    with closing(sqlite3.connect("empty.db")) as connection:
        connection.execute("CREATE TABLE t (a)")
    write_table(folder / "q.csv", {"cat": "SELECT 1"})
    found = as_json(*command(sounds, dataset="q.csv"), "--database=empty.db")
    assert (found["sql"], found["token_f1"]) == (0, 0.5)


def test_the_report_has_the_settings_that_differ_and_the_misses_first(sounds, folder):
    other = shutil.copytree(sounds, folder / "other", ignore=shutil.ignore_patterns("eval-*", "checkpoints"))
    record = json.loads((other / "run.json").read_text())
    record["config"]["lr"] = 0.25
    (other / "run.json").write_text(json.dumps(record))
    write_table(folder / "q.csv", {"cat": "Meow 1", "a big dog": "Woof 23"})
    name, run, *flags = command(sounds, dataset="q.csv")
    assert main([name, run, "other", *flags]) == 0
    page = (folder / "out/report.html").read_text()
    settings = page.partition('id="settings"')[2].partition("</table>")[0]
    assert settings.count("<tr>") == 2 and "<th>lr</th><td>0.005</td><td>0.25</td>" in settings
    assert "9.5% to 90.5%" in page
    assert page.index("Woof <mark>23</mark>") < page.index("Woof <mark>22</mark>") < page.index("Meow 1")
