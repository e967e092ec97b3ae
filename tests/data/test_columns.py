"""No column that bears on the answer is dropped."""

import re

import pytest

from fsdpqlora import UserError
from fsdpqlora.data.columns.row_templates import RowTemplate
from fsdpqlora.generation.prompts import Prompter
from scripts.support.random_model import byte_tokenizer
from tests.support.reading import load, read, said
from tests.support.templates import served, tokenizer_with, turns_in
from tests.support.toys import write_jsonl

HISTORY = [["h", "i"]]
LETTERED = "q\n\nA. oak\nB. cod"


def trained(tmp_path, rows, **flags):
    """Each target, with the texts of the turns before it."""
    tokenizer = tokenizer_with("lfm2")
    data = load(write_jsonl(tmp_path / "rows.jsonl", rows), tokenizer, **flags)
    found = []
    for prompt, target in turns_in(data.training.documents()):
        before = tokenizer.decode(prompt).removeprefix("<s>")
        turns = re.findall(r"<\|im_start\|>\w+\n(.*?)<\|im_end\|>", before, re.S) or [before]
        found.append([*turns, tokenizer.decode(target[:-1])])
    return found


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "q", "input": "x", "output": "a"}, ["q\n\nx", "a"]),
        ({"system": "s", "instruction": "q", "input": "", "output": "a", "history": HISTORY}, list("shiqa")),
        ({"query": "q", "response": "a", "history": str(HISTORY)}, list("hiqa")),
        ({"question": "q", "answer": "a", "history": said("h", "i")}, list("hiqa")),
        ({"question": "q", "answer": "a", "history": "Smokes"}, ["Smokes\n\nq", "a"]),
        ({"instruction": "q", "context": "c", "output": "a"}, ["c\n\nq", "a"]),
        ({"question": "q", "passage": "c", "answer": True}, ["c\n\nq", "true"]),
        ({"question": "q", "contexts": ["c", "d"], "answer": "a"}, ["c\n\nd\n\nq", "a"]),
        ({"question": "c" * 40 + "q", "context": "c" * 40, "answer": "a"}, ["c" * 40 + "q", "a"]),
        ({"prompt": "q", "input": "x", "completion": " a"}, ["q\n\nx", " a"]),
        ({"system": "s", "history": HISTORY, "prompt": "q", "completion": "a"}, ["s", "h", "i", "q", "a"]),
        ({"Question": "q", "A": "oak", "B": "cod", "C": "", "Answer": "B"}, [LETTERED, "B"]),
        ({"question": "q", "option_a": "oak", "option_b": "cod", "answer": "B"}, [LETTERED, "B"]),
        ({"question": "q", "options": ["oak", "cod"], "answer": "B"}, [LETTERED, "B"]),
        ({"question": "q", "options": "['A. oak', 'B. cod']", "answer": "B"}, [LETTERED, "B"]),
        ({"question": "q", "choices": {"text": ["oak", "cod"], "label": ["A", "B"]}, "answer": "B"}, [LETTERED, "B"]),
        ({"question": "q", "choices": ["oak", "cod"], "answer": 1}, ["q\n\noak\ncod", "1"]),
        ({"question": "q", "choices": ["1.5", "J. Doe"], "answer": "B"}, ["q\n\nA. 1.5\nB. J. Doe", "B"]),
        ({"question": "q", "choices": ["1", "2"], "answer": 1}, ["q\n\n1\n2", "1"]),
        ({"question": "q", "choices": "['oak' 'cod']", "answer": "B"}, [LETTERED, "B"]),
        ({"question": "q", "choices": {"text": ["oak", "cod"], "label": None}, "answer": "B"}, [LETTERED, "B"]),
        ({"instruction": "do", "question": "q", "output": "a"}, ["do\n\nq", "a"]),
        ({"instruction": "do", "output": "a", "text": "### Task: do ### Answer: a"}, ["do", "a"]),
        ({"instruction": "do", "messages": said("q", "a"), "prompt": "q"}, ["do\n\nq", "a"]),
        ({"system": "", "system_prompt": "s", "question": "q", "answer": "a"}, list("sqa")),
        ({"messages": said("q", "a"), "reasoning": "off"}, ["q", "a"]),
        ({"conversations": ["q", "a"]}, ["q", "a"]),
        ({"messages": said([{"type": "text", "text": "c"}, {"type": "text", "text": "q"}], "a")}, ["c\nq", "a"]),
        (
            {"text": "a", "contents": "b", "url": "u", "pile_set_name": "web", "dump": "x", "stage": 1, "ext": "c"},
            ["", "a"],
        ),
        ({"question": "q", "reasoning": "r", "answer": "a"}, ["q", "<think>\nr\n</think>\n\na"]),
        ({"prompt": "q", "rationale": "r", "completion": "a"}, ["q", "a"]),
        (
            {"messages": said("q", "a"), "system": "s", "history": HISTORY, "document": "c", "cot": "r"},
            ["s", "h", "i", "c\n\nq", "<think>\nr\n</think>\n\na"],
        ),
        ({"id": 7, "source": "web", "date": "May", "question": "q", "answer": "a", "label": "easy"}, ["q", "a"]),
    ],
    ids=str,
)
def test_every_column_that_bears_on_the_answer_is_used(tmp_path, row, expected):
    assert trained(tmp_path, [row]) == [expected]


def test_named_columns_keep_the_others_unless_those_are_ignored(tmp_path):
    rows, flags = [{"ask": "q", "passage": "c", "say": "a"}], {"prompt_column": "ask", "completion_column": "say"}
    assert trained(tmp_path, rows, **flags) == [["c\n\nq", "a"]]
    assert trained(tmp_path, rows, ignore_columns="Passage", **flags) == [["q", "a"]]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "input": "x", "completion": "a", "label": False}, ["q", "a"]),
        ({"text": "a", "label": 1}, ["", "a"]),
        ({"messages": [said("q")[0] | {"mood": "sad"}, said("q", "a")[1]], "chosen": "b", "rejected": "c"}, ["q", "a"]),
    ],
)
def test_trls_reading_is_kept(tmp_path, row, expected):
    assert trained(tmp_path, [row], column_order="trl") == [expected]


def test_rows_that_are_marked_or_have_images(tmp_path):
    rows = [{"messages": said("q", "b"), "weight": 0}, {"messages": said("q", "a"), "weight": 1, "images": []}]
    assert trained(tmp_path, rows) == [["q", "a"]]
    with pytest.raises(UserError, match="it has images"):
        trained(tmp_path, [rows[1] | {"images": ["a.png"]}])


def test_a_blank_cell_is_no_answer_in_a_template(tmp_path):
    flags = {"prompt_template": "{{ port }} {{ range }}", "completion_template": "High at {{ high }}."}
    rows = [{"port": "Oban", "range": 3, "high": high} for high in ("", 6)]
    assert trained(tmp_path, rows, on_bad_rows="skip", **flags) == [["Oban 3", "High at 6."]]


def test_a_raw_pair_keeps_its_system_prompt_and_history(tmp_path):
    rows = [{"system": "s", "history": HISTORY, "prompt": "q", "completion": "a"}]
    assert trained(tmp_path, rows, prompt_format="trl") == [["s\n\nhi</s>\nq", "a"]]


def test_templates_over_columns(tmp_path):
    rows = [{"Port": "{{ 7 * 7 }}", "High tide": 6.5, "kinds": "['a', 'b']", "context": "c", "system": "s"}]
    flags = {"prompt_template": r"Tide at {{ port }}?\n{{ (kinds | from_json)[1] }}"}
    flags["completion_template"] = "{{ high_tide }}, or {{ row['High tide'] }}"
    assert trained(tmp_path, rows, **flags) == [["s", "Tide at {{ 7 * 7 }}?\nb", "6.5, or 6.5"]]
    (table := tmp_path / "rows.csv").write_text("Tides of May\n\nport;high\nOban;6\n")
    flags = {"prompt_template": "{{ port }}:", "completion_column": "high", "prompt_format": "raw"}
    assert read(table, **flags) == [("<s>Oban:", "6</s>")]


def test_a_template_reads_columns_as_attributes_of_the_row(tmp_path):
    rows = [{"question": "q", "items": "nets", "High tide": 6, "port": "Oban"}]
    flags = {"prompt_template": "{{ row.question }} {{ row.items.upper() }}{{ row.absent | default('?') }}"}
    flags["completion_template"] = "{{ row.high_tide }} in {{ row.get('port') }}"
    assert trained(tmp_path, rows, **flags) == [["q NETS?", "6 in Oban"]]
    assert load(tmp_path / "rows.jsonl", **flags).training.stats.unused_columns == []


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ prot }}", "reads prot.* Did you mean port"),
        ("{{ row.prot }}", "line 1: --prompt_template fails.* 'prot'"),
        ("{{ row.__class__ }}", "line 1: --prompt_template fails"),
        ("{{ port ", "not valid Jinja"),
        ("{port}", "names no column"),
        ("{{ note }}", "line 1: a cell in --prompt_template is null"),
        ("{{ port.__class__ }}", "line 1: --prompt_template fails"),
    ],
)
def test_a_mistake_in_a_template(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        trained(tmp_path, [{"port": "Oban", "note": None, "answer": "a"}], prompt_template=template)


@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize(
    ("row", "flags", "asked"),
    [
        ({"prompt": "It is ", "completion": "blue"}, {}, {"user": "It is "}),
        ({"system": "s", "prompt": "q:", "completion": " a"}, {}, {"system": "s", "user": "q:"}),
        ({"instruction": "q", "output": " a"}, {"prompt_format": "alpaca"}, {"user": "q"}),
        ({"instruction": "q", "input": "x", "output": " a"}, {"prompt_format": "alpaca"}, {"system": "x", "user": "q"}),
        ({"text": "q\nA: a"}, {"response_template": r"\nA:"}, {"user": "q"}),
        ({"question": "q", "answer": "a"}, {"prompt_format": "plain"}, {"user": "q"}),
    ],
    ids=str,
)
@pytest.mark.quick(
    "{'question': 'q', 'answer': 'a'}-{'prompt_format': 'plain'}-{'user': 'q'}-False",
    "{'text': 'q\\\\nA: a'}-{'response_template': '\\\\\\\\nA:'}-{'user': 'q'}-False",
    "{'instruction': 'q', 'input': 'x', 'output': ' a'}-{'prompt_format': 'alpaca'}-{'system': 'x', 'user': 'q'}-False",
    "{'prompt': 'It is ', 'completion': 'blue'}-{}-{'user': 'It is '}-False",
)
def test_the_template_that_ships_writes_the_trained_prompt(tmp_path, row, flags, asked, merges):
    tokenizer = tokenizer_with("lfm2", merges)
    data = load(write_jsonl(tmp_path / "rows.jsonl", [row]), tokenizer, **flags)
    ((prompt, _),) = turns_in(data.training.documents())
    tokenizer.chat_template = data.trained_template()
    assert served(tokenizer, [{"role": role, "content": text} for role, text in asked.items()]) == prompt
    prompter = Prompter(data.formats, data.encoder.config, tokenizer, {})
    assert prompter.encode(asked["user"], None, asked.get("system")) == prompt


def test_without_a_template_a_system_prompt_puts_alpaca_rows_under_plain_headings(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"system": "s", "instruction": "q", "output": "a"}])
    assert read(path, byte_tokenizer()) == [("<s>### System:\ns\n\n### User:\nq\n\n### Assistant:\n\n", "a</s>")]


@pytest.mark.parametrize(
    ("cell", "template", "expected"),
    [
        ('"High tide"', "{{ a | from_json }}", "High tide"),
        ("2", "{{ (a | from_json) + 1 }}", "3"),
        ("x", "{{ a | from_json }}", "x"),
    ],
)
def test_from_json_parses_any_value(cell, template, expected):
    assert RowTemplate("prompt_template", template).render({"a": cell}) == expected
