"""A column is judged by its values: what bears on the answers stops the run, and ordinary columns do not."""

import random
import re
from contextlib import suppress

import pytest

from fsdpqlora import UserError
from fsdpqlora.system.logging import console
from tests.support.reading import examples, load, opened, said, table

ANSWERS = table("question answer", ("q", "At noon."), ("q", "Go away."), ("r", "At six."), ("r", "No idea."))
TRAINED = ["q -> At noon.", "q -> Go away.", "r -> At six.", "r -> No idea."]
HARMLESS = {
    "id": [0, 1, 2, 3],
    "Unnamed: 0": [5, 9, 2, 7],
    "lfd": [1, 2, 3, 4],
    "ticket": [48213, 10077, 93001, 55555],
    "rater_id": [0, 1, 0, 1],
    "created_at": [1.7e9, 1.8e9, 1.6e9, 1.5e9],
    "Datum": ["2026-01-02", "2026-01-03", "2026-02-01", "2026-03-01"],
    "source": ["web", "faq.pdf", "web", "mail"],
    "document": ["a.pdf", "b.pdf", "https://example.org/c", "d.docx"],
    "category": [0, 1, 1, 0],
    "sentiment": ["positive", "negative", "positive", "negative"],
    "difficulty": [1, 3, 2, 5],
    "num_tokens": [12, 40, 7, 9],
    "tags": [["a", "b"], ["c", "d"], [], ["e"]],
    "reviewed": [True] * 4,
    "points": [3, 3, 5, 5],
    "word_count": [2, 9, 4, 7],
    "source_file": ["a.png", "b.png", "c.png", "d.png"],
    "answer_html": ["<p>At <b>noon</b>.</p>", "Go&nbsp;away.", "<i>At six</i>", "No idea!"],
    "short_answer": ["noon", "", "six", ""],
    "answer_type": ["time", "rude", "time", "none"],
    "notes": ["checked by Tuesday", "", "see the table", "old"],
    "meta": [{"is_new": index % 2 == 0, "n": index} for index in range(4)],
}


def beside(column, values, rows=ANSWERS):
    return [row | {column: value} for row, value in zip(rows, values, strict=True)]


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize("column", HARMLESS)
def test_an_ordinary_column_needs_no_flag(tmp_path, column, kind):
    rows = beside(column, HARMLESS[column])
    assert examples(tmp_path, rows, kind) == TRAINED
    assert opened(tmp_path, rows, kind).training.stats.unused_columns == [column]


@pytest.mark.parametrize(
    "spelling",
    [
        "True/false",
        "1/0",
        "1.0/-1",
        "Y/N",
        "WAHR/FALSCH",
        "VRAI/FAUX",
        "VERDADERO/FALSO",
        "ИСТИНА/ЛОЖЬ",
        "DOĞRU/YANLIŞ",
        "ja/nein",
        "👍/👎",
        "Thumbs up/Thumbs down",
    ],
)
def test_a_verdict_is_known_in_any_spelling_and_under_any_name(tmp_path, spelling):
    rows = beside("zq", spelling.split("/") * 2)
    with pytest.raises(UserError, match=r"(?s)zq \(.*--ignore_columns zq"):
        examples(tmp_path, rows, "csv")
    assert examples(tmp_path, rows, "csv", label_column="zq", objective="sft") == TRAINED[::2]


def test_a_label_in_a_spreadsheets_language_needs_no_flag(tmp_path):
    assert examples(tmp_path, "question;answer;label\nq;a;WAHR\nr;b;FALSCH\n") == ["+q -> a", "-r -> b"]


@pytest.mark.parametrize(
    "image",
    [
        "harbour.jpg",
        "C:\\My photos\\a b.PNG",
        "https://example.org/a.webp?w=2",
        "data:image/png;base64," + "A" * 2000,
        ["a.png"],
        {"bytes": 9},
    ],
    ids=lambda image: str(image)[:20],
)
def test_an_image_under_any_name_makes_a_bad_row(tmp_path, image):
    rows = beside("zq", [image, None, None, None])
    with pytest.raises(UserError, match="line 1: it has zq"):
        examples(tmp_path, rows)
    assert examples(tmp_path, rows, on_bad_rows="skip") == TRAINED[1:]


def test_so_do_an_images_bytes(tmp_path):
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.Table.from_pylist(beside("zq", [b"\x89PNG.."] * 4)), tmp_path / "rows.parquet")
    with pytest.raises(UserError, match="row 1: it has zq"):
        load(tmp_path / "rows.parquet")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"question": "Resize boat.png", "answer": "Use <img src='a.png'>"},
            "Resize boat.png -> Use <img src='a.png'>",
        ),
        ({"question": "q", "option": {"A": "oak", "B": "cod"}, "answer": "B"}, "q\n\nA. oak\nB. cod -> B"),
        ({"question": "q", "options": {"temperature": 1}, "choice": "B", "answer": "a"}, "q -> a"),
        ({"question": "oak or cod?", "alts": ["oak", "cod"], "answer": "B"}, "oak or cod? -> B"),
        ({"question": "q", "parts": ["x", "y"], "answer": 72}, "q -> 72"),
        ({"question": "q", "explanation": "1. Take x. 2. Add y.", "topics": ["x", "y"], "answer": 2}, "q -> 2"),
        ({"question": "q", "answer": "assets/logo.png"}, "q -> assets/logo.png"),
        ({"question": "q", "answer": "a", "rejected": False}, "q -> a"),
        ({"question": "q", "answer": "a", "response": "a"}, "q -> a"),
        ({"question": "q", "answer": "a", "text": "Q: q A: a"}, "q -> a"),
        ({"messages": said("q"), "response": "12"}, "q -> 12"),
        ({"messages": said("q", "It is 12."), "answer": "12"}, "q -> It is 12."),
        ({"Q": "q", "A": "a"}, "q -> a"),
        ({"original": "q", "translated": "z", "terms": ["x", "y"]}, "q -> z"),
        ({"id": 1, "dialog": said("q", "a")}, "q -> a"),
        ({"utterances": [{"name": "user", "text": "q"}, {"name": "agent", "text": "a"}]}, "q -> a"),
        ({"id": 1, "userQuery": "q", "passage": "c", "final_answer": "a"}, "c\n\nq -> a"),
        ({"source_text": "q", "target_text": "a"}, "q -> a"),
        ({"context": "q", "target": "z"}, "q -> z"),
        ({"id": 1, "text": "It is late.", "summary": "Late!"}, "It is late. -> Late!"),
        (
            {"question": "q", "choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}], "answerKey": "B"},
            "q\n\nA. x\nB. y -> B",
        ),
        ({"question": "q", "answerA": "x", "answerB": "y", "answerC": "z", "label": "1"}, "q\n\nA. x\nB. y\nC. z -> 1"),
    ],
    ids=str,
)
def test_values_confirm_a_role_or_deny_it(tmp_path, row, expected):
    assert examples(tmp_path, [row]) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "wrong_answer": "a"},
        {"question": "q", "answers": ["a", "b"]},
        {"earlier": said("h", "i"), "Frage": "And now?"},
        {"question": "q", "solution_hint": "a", "result": "b"},
        {"question": "q", "student_answer": "z", "marks": 0},
        {"goal": "q", "sol1": "x", "sol2": "y", "label": 0},
        {"prompt": "q", "response_0": "a", "response_1": "b", "first_is_better": 1},
        {"prompt": "q", "response_a": "a", "response_b": "b", "weaker": "a"},
        {"bad_dialog": said("q", "a")},
        {"question": "q", "model_answer": "a", "reply_text": "b"},
        {"question": "q", "Antwort": "At noon.", "final_answer": "a"},
        {"question": "q", "Antwort": "Noon", "summary": "a"},
        {"topic": "q", "notes": "internal", "response": "a"},
        {"text": "Q: q A: At noon.", "answer": "At noon."},
        {"prompt": said("q"), "expected_answer": "a"},
        {"prompt": "q", "response_a": "a", "response_b": "b", "loser": "a"},
        {"prompt": "q", "response_1": "a", "response_2": "b", "turn": 1},
    ],
    ids=str,
)
def test_a_hint_in_a_name_is_not_enough_where_there_is_doubt(tmp_path, row):
    with pytest.raises(UserError, match="The columns are"):
        examples(tmp_path, [row])


def test_a_label_that_restates_a_yes_or_no_is_no_verdict(tmp_path):
    rows = table("question answer label", ("q", "Yes", 1), ("r", "No", 0))
    assert examples(tmp_path, rows) == ["q -> Yes", "r -> No"]


def test_a_spoiled_label_does_not_let_a_bad_answer_through(tmp_path):
    with pytest.raises(UserError, match="may say which answers are good"):
        examples(tmp_path, "question;answer;label\nq;a;WHAR\nr;b;FALSCH\n")


def test_a_label_of_three_classes_is_no_verdict(tmp_path):
    assert examples(tmp_path, "question,answer,label\nq,a,0\nr,b,1\ns,c,2\n") == ["q -> a", "r -> b", "s -> c"]


def test_kinds_of_reasoning_are_not_reasoning(tmp_path):
    rows = table("question answer reasoning", *(("q", "a", ("multi-hop", "lookup")[n % 2]) for n in range(10)))
    assert examples(tmp_path, rows) == ["q -> a"] * 10


@pytest.mark.slow
def test_a_sorted_file_hides_nothing(tmp_path):
    def rows(column, *values):
        return [{"question": f"q{value}", "answer": "a", column: value} for value in values for _ in range(1001)]

    with pytest.raises(UserError, match=r"zq .* may say"):
        examples(tmp_path, rows("zq", True, False))
    data = opened(tmp_path, rows("label", 0, 1, 2))
    assert (data.encoder.config.objective, data.training.rows) == ("sft", 3003)


@pytest.mark.parametrize("settling", [{"label_column": "ok"}, {"filter": "ok"}, {"check_columns": False}], ids=str)
def test_once_the_good_answers_are_settled_further_judgements_need_no_flag(tmp_path, settling):
    rows = beside("stars", [5, 1, 4, 2], beside("safe", [1, 1, 0, 1], beside("ok", [1, 0, 1, 0])))
    assert {"safe", "stars"} <= set(opened(tmp_path, rows, **settling).training.stats.unused_columns)


def test_an_answer_without_its_label_is_left_out(tmp_path):
    data = opened(tmp_path, beside("ok", [1, 0, None, ""]), label_column="ok", objective="sft")
    assert (data.training.rows, data.training.stats.skipped) == (1, {"marked bad": 1, "no label": 2})


def test_each_passage_is_kept_among_links_and_numbers(tmp_path):
    cells = ["https://example.org/a", "b.pdf", "1990", "c d"]
    assert [each.partition("\n")[0] for each in examples(tmp_path, beside("context", cells))] == cells
    assert examples(tmp_path, beside("document", cells))[1:3] == [TRAINED[1], f"1990\n\n{TRAINED[2]}"]


def test_the_roles_are_shown(tmp_path, capsys):
    rows = table("id passage Question answer cot ok", (1, "c", "q", "a", "r", 1))
    with console(is_main=True, verbose=False):
        opened(tmp_path, rows, filter="ok")
    lines = [line.split(None, 1) for line in capsys.readouterr().out.replace("not used", "unused").splitlines()[1:]]
    roles = {"filter": "ok", "context": "passage", "prompt": "Question", "answer": "answer", "reasoning": "cot"}
    assert dict(lines[:7]) == {"Role": "Column", "unused": "id"} | roles


def around(rows):
    return [{"question": f"q{index}"} | row for index, row in enumerate(rows)]


# Four rows of each shape, and the flags that it needs.
SHAPES = {
    "pairs": (ANSWERS, {}),
    "context": (beside("passage", ["c d", "e f", "g h", "i j"]), {}),
    "chats": ([{"messages": said(row["question"], row["answer"])} for row in ANSWERS], {}),
    "labels": (beside("is_correct", [True, False, True, False]), {}),
    "preferences": (around([{"chosen": "At noon.", "rejected": f"No {index}."} for index in range(4)]), {}),
    "winners": (
        around(table("response_a response_b winner", *((f"a {w}", f"b {w}", w) for w in ("A", "B", "tie", "B")))),
        {},
    ),
    "choices": (around([{"options": ["oak", "cod"], "answer": letter} for letter in "ABBA"]), {}),
    "explained": (beside("explanation", ["It is so.", "As told.", "By the moon.", "Ask us."]), {}),
    "scores": (beside("score", [5, 1, 4, 2]), {"filter": "score > 3"}),
}
OTHER_NAMES = {
    "question": ["prompt", "Instruction", "user query", "Frage", "input"],
    "answer": ["Response", "output", "final_answer", "Antwort"],
    "messages": ["conversations", "dialog"],
    "is_correct": ["label", "is_good", "ok", "richtig"],
    "chosen": ["good_answer", "preferred_output", "gut"],
    "rejected": ["bad_answer", "rejected_response", "schlecht"],
    "winner": ["preferred", "better", "Sieger"],
    "options": ["choices", "alts"],
    "explanation": ["rationale", "why"],
}


def targets(found):
    return [re.sub(r"(?s)(?![+-]).* -> ", "", example) for example in found]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.quick("labels", "chats")
def test_other_names_orders_and_harmless_columns_never_change_the_targets(tmp_path, shape):
    rows, flags = SHAPES[shape]
    expected = targets(examples(tmp_path, rows, **flags))
    chance = random.Random(shape)
    harmless = [name for name in HARMLESS if "answer" not in name]  # which are forms of those answers alone
    read = 0
    for _ in range(40):
        changed = rows
        for column in chance.sample(harmless, chance.randrange(5)):
            changed = beside(column, HARMLESS[column], changed)
        order = chance.sample(list(changed[0]), len(changed[0]))
        names = {
            name: chance.choice([name, *OTHER_NAMES.get(name, [])]) if chance.random() < 0.6 else name for name in order
        }
        names = {name: chance.choice([str, str.upper, str.title])(new) for name, new in names.items()}
        changed = [{names[name]: row[name] for name in order} for row in changed]
        with suppress(UserError):
            found = examples(tmp_path, changed, chance.choice(["jsonl", "csv"]), **flags)
            assert targets(found) == expected, changed
            read += 1
    assert read >= 15
