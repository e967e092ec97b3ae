"""`eval` against PEFT's own `generate`, and the rows that it takes."""

import io
import json
import shutil
import weakref
from html.parser import HTMLParser
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoTokenizer

from fsdpqlora import UserError, inference
from fsdpqlora.cli import main
from fsdpqlora.evaluation.questions import read_questions
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.scheduling.scheduler import Scheduler
from fsdpqlora.launcher import generation
from tests.generation.support import HELD_OUT, SOUNDS, write_table
from tests.support import oracle, toys
from tests.support.patches import spy
from tests.support.reading import said
from tests.support.templates import tokenizer_with


@pytest.fixture
def run(sounds):
    return sounds


@pytest.fixture
def evaluate(as_json, run):
    def evaluated(*runs, **flags):
        found = as_json("eval", *runs or [run], **{"device": toys.DEVICE, "max_new_tokens": 12} | flags)
        return found, toys.read_jsonl(Path(found["answers"]))

    return evaluated


@pytest.mark.gpu_check
@pytest.mark.parametrize("batch_size", [1, 3, 64])
@pytest.mark.quick("64")
def test_the_answers_are_pefts_and_the_loss_is_the_runs(evaluate, run, llama, batch_size):
    found, rows = evaluate(before=True, batch_size=batch_size)
    record = json.loads((run / "run.json").read_text())
    losses = record["first_eval_loss"], record["eval_loss"]
    assert (found["before"]["loss"], found["loss"]) == pytest.approx(losses, rel=1e-4)
    assert (found["before"]["exact_match"], found["exact_match"], found["rows"]) == (0, 0.8, 5)
    assert found["stopped"] >= 0.8 > found["before"]["stopped"]
    tokenizer = AutoTokenizer.from_pretrained(run)
    models = {
        "before": oracle.dequantized_model(llama),
        str(run): oracle.with_adapter(oracle.dequantized_model(llama), run),
    }
    for row, (animal, sound) in zip(rows, 2 * list(HELD_OUT.items()), strict=True):
        inputs = tokenizer.apply_chat_template(said(animal), add_generation_prompt=True, return_tensors="pt")
        (ids,) = models[row["model"]].generate(**inputs.to(toys.DEVICE), max_new_tokens=12, do_sample=False)
        assert row["prompt"] + row["answer"] + "</s>" * row["stopped"] == tokenizer.decode(ids)
        assert row["expected"] == sound


def test_the_page_and_the_screen_keep_rows_as_text(run, tmp_path, capsys):
    rows = write_table(tmp_path / "rows.csv", {animal: sound[::-1] for animal, sound in list(SOUNDS.items())[1:]})
    flags = [f"--dataset={rows}", f"--output_dir={tmp_path}", f"--device={toys.DEVICE}"]
    assert main(["eval", str(run), str(run / "checkpoints/step-60"), *flags]) == 0
    shown = capsys.readouterr().out
    assert "missed 3 of 3" in shown and "owl\\x1b[2J" in shown and "\x1b" not in shown
    assert shown.count(" 0.0% ") >= 2  # a line for each

    tags, texts = [], []
    page = HTMLParser()
    page.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    page.handle_data = texts.append
    page.feed((tmp_path / "report.html").read_text().replace("<mark>", "").replace("</mark>", ""))
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    assert "<b>cow</b>" in texts and texts.count("<script>3") == 2
    assert [attributes["src"][:18] for tag, attributes in tags if "src" in attributes] == ["data:image/svg+xml"]
    assert main(["eval", str(run), *flags]) == 2
    assert "already holds answers.jsonl" in capsys.readouterr().err


@pytest.mark.filterwarnings("error:Glyph")
def test_a_folders_name_stays_text(run, tmp_path, capfd):
    folder = shutil.copytree(run, tmp_path / "run\x1b[2J 北京 <b>", ignore=shutil.ignore_patterns("eval-*"))
    flags = [f"--device={toys.DEVICE}", "--max_new_tokens=2"]
    assert main(["eval", str(folder), *flags]) == 0
    assert main(["eval", str(folder / "gone"), *flags]) == 2
    shown = capfd.readouterr()
    assert "\x1b" not in shown.out + shown.err and "run\\x1b[2J 北京" in shown.out
    page = (folder / "eval-1/report.html").read_text(encoding="utf-8")
    assert "\x1b" not in page and "run\\x1b[2J 北京 &lt;b&gt;</span>" in page


@pytest.mark.parametrize(
    "command",
    [
        ["generate", "--prompt=caf\udce9"],
        ["generate", "--prompt=a", "--input=caf\udce9"],
        ["generate", "--prompt=a", "--system=caf\udce9"],
        ["generate", "--prompt=a", '--chat_template_kwargs={"a": "caf\udce9"}'],
        ["chat", "--system=caf\udce9"],
        ["chat", '--chat_template_kwargs={"a": "caf\\udce9"}'],
        ["eval", "--match=caf\udce9"],
        ["eval", '--chat_template_kwargs={"a": "caf\udce9"}'],
    ],
    ids=ascii,
)
def test_an_option_that_is_not_utf8_is_refused(run, capsys, command):
    assert main([command[0], str(run), *command[1:]]) == 2
    assert f"error: {command[-1].partition('=')[0]} is not UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])  # as a UTF-8 locale reads, and the C locale
def test_chat_refuses_a_line_that_is_not_utf8(run, monkeypatch, capsys, errors):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("café\n".encode("cp1252")), "utf-8", errors))
    assert main(["chat", str(run), f"--device={toys.DEVICE}"]) == 2
    assert "error: A line of the input is not UTF-8" in capsys.readouterr().err


def test_match_compares_a_part(evaluate, run, tmp_path, capsys):
    rows = write_table(tmp_path / "rows.csv", {"cat": "It says 1", "a big dog": "It says 2"})
    assert evaluate(dataset=rows, match=r"\d+")[0]["exact_match"] == 0.5
    for pattern, cause in (("(", "not a regular expression"), ("####", "found in no expected answer")):
        assert main(["eval", str(run), f"--dataset={rows}", f"--match={pattern}"]) == 2
        assert cause in capsys.readouterr().err


def test_rows_without_answers_are_answered(evaluate, tmp_path):
    (tmp_path / "rows.csv").write_text("animal\ncat\na big dog\n")
    found, rows = evaluate(dataset=tmp_path / "rows.csv")
    assert [(row["expected"], row["answer"]) for row in rows] == [(None, "Meow 1"), (None, "Woof 22")]
    assert (found["loss"], found["exact_match"], found["stopped"]) == (None, None, 1)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Animal": "cat", "Sound": "x"}, "x</s>"),
        ({"prompt": "cat", "completion": "x"}, "x</s>"),
        ({"messages": said("cat", "x")}, "x</s>"),
        ({"question": "cat", "chosen": "x", "rejected": "y"}, "x</s>"),
        ({"query": "cat", "sound": "x"}, "x</s>"),
        ({"animal": "cat", "answer": "x"}, "x</s>"),
        ({"messages": said("cat", "")}, None),
        ({"animal": "cat", "sound": ""}, None),
        ({"question": "cat"}, None),
        ({"text": "cat"}, None),
        ({"messages": said("cat")}, None),
    ],
    ids=str,
)
def test_any_row_is_asked_in_the_runs_format(run, tmp_path, row, expected):
    opened = TrainedRun.open(str(run), None, False)
    decode = opened.spec.pretrained.tokenizer.decode
    (question,) = read_questions(opened, str(toys.write_jsonl(tmp_path / "rows.jsonl", [row])), {}).asked
    assert decode(question.prompt) == "<s>### User:\ncat\n\n### Assistant:\n"
    assert (question.expected and decode(question.expected)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("written", "flags"),
    [
        ([{"instruction": f"q{number}", "input": "i", "output": "a"} for number in range(8)], {}),
        ([{"prompt": f"q{number}", "completion": " a"} for number in range(8)], {"packing": True}),
        ([{"messages": said(f"q{number}", "a", "r", "b")} for number in range(8)], {"streaming": True}),
        ([{"text": f"t{number}"} for number in range(8)], {}),
    ],
    ids=["alpaca", "raw", "chat", "text"],
)
def test_the_runs_own_held_out_rows_give_its_loss(train, evaluate, tmp_path, written, flags):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", written)
    base = toys.write_model(tmp_path / "base", max_position_embeddings=512)
    trained = train(model_name=base, dataset=data, eval_fraction=0.25, max_steps=1, **flags)
    found, _ = evaluate(trained.folder)
    assert found["loss"] == pytest.approx(trained.evaluations[-1], rel=1e-4)
    assert found["rows"] == (0 if "text" in written[0] else 4 if "messages" in written[0] else 2)


@pytest.mark.slow
def test_reasoning_is_not_compared(train, evaluate, tmp_path):
    base = toys.write_model(tmp_path / "base", vocab_size=320)
    tokenizer_with("qwen3").save_pretrained(base)
    row = {"question": "cat", "reasoning": "Hm.", "answer": "Meow"}
    flags = {"train_type": "full", "template_tokens": "none", "max_steps": 40, "lr": 3e-3}
    trained = train(model_name=base, dataset=toys.write_jsonl(tmp_path / "rows.jsonl", [row]), **flags)
    asked = toys.write_jsonl(tmp_path / "asked.jsonl", [row | {"reasoning": "Other."}, {"question": "cat"}])
    found, rows = evaluate(trained.folder, dataset=asked, max_new_tokens=30)
    assert [(each["reasoning"], each["answer"]) for each in rows] == [("Hm.", "Meow")] * 2
    assert found["exact_match"] == 1


def test_before_switches_the_adapters_off_in_place_of_loading_again(evaluate, run):
    with spy(generation, "load_run") as loading:
        found, _ = evaluate(before=True, max_new_tokens=1)
    assert loading.call_count == 1
    assert found["before"]["loss"] == pytest.approx(json.loads((run / "run.json").read_text())["first_eval_loss"])


@pytest.mark.slow
def test_a_model_is_freed_before_the_next_is_loaded(evaluate, run):
    load, models = inference.parallelize_and_load, []

    def watched(model, *arguments):
        assert not any(earlier() for earlier in models)
        models.append(weakref.ref(model.blocks[0].layer))
        load(model, *arguments)

    with patch.object(inference, "parallelize_and_load", watched):
        evaluate(run, run / "best", before=True, max_new_tokens=1)
    assert len(models) == 2


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"world_size": 2}, {"world_size": 3, "sharding_strategy": "full_shard"}], ids=str)
def test_several_ranks_give_one_ranks_scores(evaluate, run, flags):
    if toys.DEVICE != "cpu" and flags["world_size"] > torch.cuda.device_count():
        pytest.skip("needs more GPUs")
    (one, answers), (several, rows) = (evaluate(run, run / "best", before=True, **each) for each in ({}, flags))
    assert rows == answers
    assert [each["loss"] for each in several["models"]] == pytest.approx([each["loss"] for each in one["models"]], 1e-4)


def test_chat_loads_once_and_remembers_until_it_is_cleared(run, monkeypatch, capsys):
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("cat\n\na big\\\ndog\n/clear\n" + "x" * 200 + "\na big dog\n/exit\ncat\n")
    )
    with spy(generation, "load_run") as loading, spy(Scheduler, "add") as asking:
        assert main(["chat", str(run), f"--device={toys.DEVICE}", "--max_new_tokens=9"]) == 0
    first, second, third = (
        AutoTokenizer.from_pretrained(run).decode(call.args[1].prompt) for call in asking.call_args_list
    )
    assert second.startswith(f"{first}Meow 1</s>") and "a big\ndog" in second and "cat" not in third
    shown = capsys.readouterr()
    assert shown.out.startswith("Meow 1\n") and shown.out.endswith("Woof 22\n") and "no room to answer" in shown.err
    assert loading.call_count == 1


@pytest.mark.slow
def test_each_sampling_flag_has_its_effect(run, as_json, capsys):
    def answer(**flags):
        return as_json("generate", run, prompt="cat", max_new_tokens=8, device=toys.DEVICE, **flags)["text"]

    assert answer(temperature=9, seed=1) == answer(temperature=9, seed=1) != answer(temperature=9, seed=2)
    for flags in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert answer(temperature=9, **flags) == "Meow 1"
    assert answer(repetition_penalty=0.01) != "Meow 1"
    assert main(["chat", str(run), "--top_p=0.9"]) == 2
    assert "--top_p needs a --temperature" in capsys.readouterr().err


def asked(folder, dataset, **flags):
    opened = TrainedRun.open(str(folder), None, False)
    decode = opened.spec.pretrained.tokenizer.decode
    questions = read_questions(opened, dataset and str(dataset), flags).asked
    return [(decode(prompt), expected and decode(expected)) for prompt, expected, _ in questions]


def test_lines_turns_and_typed_columns(run, tmp_path):
    (tmp_path / "lines.txt").write_text("cat\n\ndog\n")
    assert [prompt.split("\n")[1] for prompt, _ in asked(run, tmp_path / "lines.txt")] == ["cat", "dog"]
    chat = toys.write_jsonl(tmp_path / "chat.jsonl", [{"messages": said(*"qar")}])
    assert [expected for _, expected in asked(run, chat)] == ["a</s>", None]
    for flag in ("prompt_column", "completion_column"):
        with pytest.raises(UserError, match="nope is not among the columns"):
            asked(run, write_table(tmp_path / "rows.csv", SOUNDS), **{flag: "nope"})


@pytest.mark.parametrize(
    ("row", "flags", "prompt"),
    [
        ({"text": "Q: x\nA: y"}, {"response_template": "\\nA:"}, "<s>q\nA:"),
        ({"prompt": "x", "completion": "y"}, {}, "<s>q"),
    ],
    ids=["response", "raw"],
)
@pytest.mark.slow
def test_a_run_without_a_template_is_asked_in_its_own_words(train, tmp_path, row, flags, prompt):
    folder = train(dataset=toys.write_jsonl(tmp_path / "rows.jsonl", [row]), **flags).folder
    rows = [{"question": "q", "answer": "a"}, {"messages": said(*"qa")}, {"text": prompt[3:]}]
    assert asked(folder, toys.write_jsonl(tmp_path / "asked.jsonl", rows)) == [(prompt, "a</s>")] * 2 + [(prompt, None)]


@pytest.mark.slow
def test_only_the_rows_that_were_held_out_are_asked(train, tmp_path):
    rows = [{"prompt": f"q{number}" + "x" * 30 * (number == 3), "completion": "a"} for number in range(20)]
    rows[0]["completion"] = "a" * 30
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    folder = train(dataset=data, train_on="all", eval_fraction=0.2, context_length=20, max_steps=1).folder
    assert asked(folder, None) == [("<s>q0", None), *((f"<s>q{number}", "a</s>") for number in (8, 12, 16))]
    toys.write_jsonl(data, rows[1:])
    with pytest.raises(UserError, match="which rows it held out is not known"):
        asked(folder, None)
