"""Each piece of advice is followed, and must give the prompts and the targets that it promises."""

import pytest

from fsdpqlora import UserError
from fsdpqlora.system.logging import console
from tests.support.reading import examples, load, offered_flags, opened, said, table
from tests.support.toys import write_jsonl

BOTH = ["q -> a", "q -> b"]
LABELLED = ["+q -> a", "-q -> b"]
EITHER = [["q -> a"], ["q -> b"], BOTH]  # the good one first
PROSE = "It rained. " * 20


def judged(column, good, bad):
    return [{"prompt": "q", "answer": "a", column: good}, {"prompt": "q", "answer": "b", column: bad}]


# Each has its rows, its flags, what the message says, and what each set of flags in it then trains.
ADVICE = {
    "verdict": (judged("is_good", True, False), {}, r"is_good \(true, false\)", [LABELLED, *EITHER]),
    "verdict in words": (judged("Checked by?", "pass", "FAIL"), {}, "'pass', 'FAIL'", [LABELLED, *EITHER]),
    "verdict of the bad": (judged("is_toxic", "no", "yes"), {}, "is_toxic", EITHER),
    "nested verdict": (
        judged("meta", {"correct": 1, "new": True}, {"correct": 0, "new": False}),
        {},
        r"meta.correct \(1, 0\) may",
        [LABELLED, *EITHER],
    ),
    "harmless": (judged("harmless", True, False), {}, "harmless", [LABELLED, *EITHER]),
    "negated": (judged("no_errors", True, False), {}, "no_errors", [LABELLED, *EITHER]),
    "verdict under a category's name": (judged("class", "good", "poor"), {}, "class", [LABELLED, *EITHER]),
    "verdict in a table's JSON": (judged("meta", '{"ok": 1}', '{"ok": 0}'), {}, "meta.ok", [LABELLED, *EITHER]),
    "percentage": (judged("zq", "95%", "9%"), {}, "may score", EITHER),
    "fraction": (judged("reward_model", "10/10", "2/10"), {}, "may score", EITHER),
    "corrected answer": (
        table("question answer corrected", ("q", "It does not leave.", "It does leave.")),
        {},
        "second answer",
        [["q -> It does not leave."]],
    ),
    "another number": (table("question answer correct_answer", ("q", 5, 1)), {}, "second answer", [["q -> 5"]]),
    "link to an image": (
        table("image_url question answer", ("https://example.org/1", "q", "a")),
        {},
        "it has",
        [["q -> a"]],
    ),
    "unsure verdict": (
        [*judged("label", "good", "bad"), {"prompt": "q", "answer": "c", "label": "unsure"}],
        {},
        "'unsure'",
        [["q -> a"], [*BOTH, "q -> c"]],
    ),
    "verdict on a text": (
        table("text kept ext stage", ("a", True, "x", 1), ("b", False, "y", 1)),
        {},
        "kept",
        [[" -> a"], [" -> b"], [" -> a", " -> b"]],
    ),
    "verdict beside ignored columns": (
        [row | {"context": "c"} for row in judged("ok", 1, 0)],
        {"ignore_columns": "context"},
        "ok",
        [LABELLED, *EITHER],
    ),
    "score": (judged("helpfulness", 4, 0), {}, r"helpfulness \(4, 0\)", EITHER),
    "score in a table": ("prompt;answer;Note (1-6)\nq;a;4,5\nq;b;2\n", {}, "Note", EITHER),
    "rank": (judged("rank", 1, 2), {}, "rank", EITHER),
    "options": (
        table("question alts answer", ("q", ["oak", "cod"], "B")),
        {},
        "letters or indices.* alts",
        [["q\n\nA. oak\nB. cod -> B"], ["q -> B"]],
    ),
    "lettered text": (
        "question,list,answer\nq,A) oak B) cod,b\n",
        {},
        "letters or indices",
        [["q\n\nA) oak B) cod -> b"], ["q -> b"]],
    ),
    "a column for each option": (
        table("question alt_1 alt_2 answer", ("q", "oak", "cod", 2)),
        {},
        "alt_1 .* and alt_2",
        [["q\n\n1. oak\n2. cod -> 2"], ["q -> 2"]],
    ),
    "options beside a nested question": (
        table("question answerKey", ({"stem": "q", "choices": ["oak", "cod"]}, "B")),
        {"prompt_column": "question.stem", "completion_column": "answerKey"},
        "question.choices",
        [["q\n\nA. oak\nB. cod -> B"], ["q -> B"]],
    ),
    "options beside a template": (
        table("question options answer", ("q", ["oak", "cod"], 1)),
        {"prompt_template": "{{ question }}?"},
        "as_options",
        [["q? -> 1"]],
    ),
    "image": (table("pic question answer", ("a/b c.JPG", "q", "a")), {}, "it has pic", [["q -> a"]]),
    "nested image": (table("meta question answer", ({"f": "b.png"}, "q", "a")), {}, "it has meta.f", [["q -> a"]]),
    "second answer": (table("question answer answer_2", ("q", "a", "b")), {}, "second answer", [["q -> a"]]),
    "second chat": (table("messages other", (said("q", "a"), said("q", "b"))), {}, "second answer", [["q -> a"]]),
    "only good labels": (judged("label", True, True), {}, "as good", [BOTH, ["+q -> a", "+q -> b"]]),
    "only bad labels": (judged("label", 0, 0), {}, "as bad", [BOTH, ["-q -> a", "-q -> b"]]),
    "text and label": (table("text label", ("t", "a")), {}, "has a label", [["t -> a"], [" -> t"]]),
    "text and a number": ([{"Text": "t", "is spam": 1, "id": 7}], {}, "has a label", [["t -> 1"], [" -> t"]]),
    "text and a word": (table("id date text mood", (7, "May", "t", "a")), {}, "has a label", [["t -> a"], [" -> t"]]),
    "sentence and label": (table("sentence label idx", ("t", 0, 3)), {}, "no known shape", [["t -> 0"]]),
    "prose": (table("content url", (PROSE, "u")), {}, "no known shape", [[f" -> {PROSE}"]]),
    "chat and answer": (table("context response", (said("q"), "a")), {}, "no known shape", [["q -> a"]]),
    "prompt of a pair": (table("Ticket chosen rejected", ("q", "a", "b")), {}, "no prompt", [LABELLED]),
    "no header": ("Is it calm?,Yes.\nWhen?,Noon.\n", {}, "no header", [["Is it calm? -> Yes.", "When? -> Noon."]]),
    "a pair in TRL's order": (
        table("prompt chosen rejected", ("q", "a", "b")),
        {"column_order": "trl"},
        "preference data",
        [LABELLED, ["q -> a"]],
    ),
    "a label in TRL's order": (judged("label", 1, 0), {"column_order": "trl"}, "good or bad", [LABELLED, ["q -> a"]]),
    "a class that a stream has late": (
        [*judged("label", 1, 0) * 500, {"prompt": "q", "answer": "c", "label": 2}],
        {"streaming": True},
        "line 1001: label is 2",
        [[*BOTH * 500, "q -> c"]],
    ),
}


@pytest.mark.parametrize("name", ADVICE)
def test_advice_gives_what_it_says(tmp_path, name):
    rows, flags, cause, expected = ADVICE[name]
    with pytest.raises(UserError, match=cause) as error:
        examples(tmp_path, rows, **flags)
    assert [examples(tmp_path, rows, **flags | more) for more in offered_flags(error.value)] == expected


@pytest.mark.parametrize(
    ("rows", "listed", "flags", "expected"),
    [
        (
            table("post_id history score_A score_B ref_A ref_B labels", ("x", "q", 3, 20, "b", "a", 0)),
            "ref_A +'b'",
            {
                "prompt_column": "history",
                "candidate_columns": ["ref_A", "ref_B"],
                "winner_column": "labels",
                "winner_values": [1, 0],
            },
            LABELLED,
        ),
        (
            "model_a,model_b,prompt,response_a,response_b,winner_model_a,winner_model_b,winner_tie\n"
            'm,n,"[""q""]","[""b""]","[""a""]",0,1,0\nm,n,"[""r""]","[""c""]","[""d""]",0,0,1\n',
            "winner_tie +'0', '1'",
            {
                "prompt_column": "prompt.0",
                "candidate_columns": ["response_a.0", "response_b.0"],
                "winner_column": "winner_model_a",
                "winner_values": [1, 0],
            },
            LABELLED,
        ),
        (
            table(
                "prompt response_0 response_1 better_response_id safer_response_id",
                ("q", "a", "b", 0, 1),
                ("r", "c", "d", 1, 0),
            ),
            "safer_response_id",
            {"winner_column": "safer_response_id"},
            ["+q -> b", "-q -> a", "+r -> c", "-r -> d"],
        ),
        (
            table("topic text stance", ("Free ferries", "I would ride.", "pos"), ("Free ferries", "Who pays?", "neg")),
            "stance +'pos', 'neg'",
            {"prompt_template": "{{ topic }}: {{ text }}", "completion_column": "stance"},
            ["Free ferries: I would ride. -> pos", "Free ferries: Who pays? -> neg"],
        ),
        (
            table("fname dialogue summary topic", ("dev_0", "A: Late? B: Yes.", "It is late.", "ferry")),
            "fname +'dev_0'",
            {"prompt_column": "dialogue", "completion_column": "summary"},
            ["A: Late? B: Yes. -> It is late."],
        ),
        (
            table("data_source prompt reward_model", ("sums", said("q"), {"style": "rule", "ground_truth": "4"})),
            "reward_model.ground_truth +'4'",
            {"completion_column": "reward_model.ground_truth"},
            ["q -> 4"],
        ),
        (
            table("db_id question query", ("harbour", "q", "SELECT 1")),
            "query +'SELECT 1'",
            {"prompt_column": "question", "completion_column": "query"},
            ["q -> SELECT 1"],
        ),
        (
            table("Persona Pregunta Respuesta Frecuencia", ("Visitante 1", "¿Cuándo?", "Hoy.", 1.5)),
            "Respuesta +'Hoy.'",
            {"prompt_column": "Pregunta", "completion_column": "Respuesta"},
            ["¿Cuándo? -> Hoy."],
        ),
        (
            table("messages reference_answer ground_truth", (said("q"), "It is 4.", "4")),
            "reference_answer +'It is 4.'",
            {"completion_column": "reference_answer"},
            ["q -> It is 4."],
        ),
        (
            table("messages target nums", (said("q"), "12", "[3, 4]")),
            r"no answer, and target \('12'\) may be a grader's",
            {"completion_column": "target"},
            ["q -> 12"],
        ),
        (table("prompt answer", (said("q"), 12)), "a grader's", {"completion_column": "answer"}, ["q -> 12"]),
        (
            table("translation", ({"de": "Fähre", "en": "ferry"},)),
            "translation.de +'Fähre'",
            {"prompt_column": "translation.de", "completion_column": "translation.en"},
            ["Fähre -> ferry"],
        ),
        (
            table("context question answers", ("c", "q", {"text": ["Oban", "in Oban"], "answer_start": [0, 1]})),
            "answers.text",
            {"completion_column": "answers.text.0"},
            ["c\n\nq -> Oban"],
        ),
        (
            table("problem solution answer", ("q", "a", 1)),
            "several ways",
            {"completion_column": "solution"},
            ["q -> a"],
        ),
        (
            table("source target", (["q", "r"], "a")),
            "source is a list",
            {"prompt_template": "{{ source | join(' ') }}"},
            ["q r -> a"],
        ),
        (table("question topic", ("q", "tides")), "topic +'tides'", {"text_column": "question"}, [" -> q"]),
        (
            "ham,See you at noon.\nspam,Win now!\nham,Fine.\n",
            "no header",
            {"column_names": ["answer", "question"]},
            ["See you at noon. -> ham", "Win now! -> spam", "Fine. -> ham"],
        ),
        ([["q", "a"]] * 2, "--column_names", {"column_names": ["question", "answer"]}, ["q -> a"] * 2),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_unclear_columns_are_shown_and_no_command_is_guessed(tmp_path, rows, listed, flags, expected):
    with pytest.raises(UserError, match=listed) as error:
        examples(tmp_path, rows)
    assert offered_flags(error.value) == []
    assert all(f"--{flag}" in str(error.value) for flag in flags if flag != "prompt_column")
    assert examples(tmp_path, rows, **flags) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "q", "role": "prompter", "replies": [{"text": "a"}]}, "tree of replies"),
        ({"context": "c", "qas": [{"question": "q"}, {"question": "r"}]}, "several items under qas"),
        ({"query": "<img>harbour.jpg</img>Which boat?", "response": "a"}, "cannot see images"),
        ({"messages": said("<image>a.png</image>", "a")}, "cannot see images"),
        ({"messages": [{"role": "user"}, said("q", "a")[1]]}, "nothing asks"),
        ({"messages": said(" ", "a")}, "nothing asks"),
    ],
)
def test_what_no_flag_settles_gets_none(tmp_path, row, cause):
    with pytest.raises(UserError, match=cause) as error:
        examples(tmp_path, [row])
    assert offered_flags(error.value) == []


def test_advice_on_evaluation_data_works_although_the_training_data_lacks_the_column(tmp_path):
    flags = {"eval_dataset": write_jsonl(tmp_path / "judged.jsonl", judged("ok", 1, 0))}
    rows = table("question answer", ("r", "c"))
    with pytest.raises(UserError, match=r"judged\.jsonl: ok") as error:
        examples(tmp_path, rows, **flags)
    found = [opened(tmp_path, rows, **flags | more).evaluation.rows for more in offered_flags(error.value)]
    assert found == [1, 1, 1, 2]


def test_advice_never_replaces_a_filter(tmp_path):
    rated = write_jsonl(tmp_path / "rated.jsonl", judged("stars", 5, 1))
    with pytest.raises(UserError, match="The --filter reads none") as error:
        load([rated, write_jsonl(tmp_path / "judged.jsonl", judged("ok", 1, 0))], filter="stars > 3")
    assert [list(flags) for flags in offered_flags(error.value)] == [["label_column"], ["ignore_columns"]]


def test_an_explanation_is_trained_only_when_the_notice_is_followed(tmp_path, capsys):
    rows = "question,answer,Explanation\nq,a,INTERNAL\n"
    with console(is_main=True, verbose=False):
        assert examples(tmp_path, rows) == ["q -> a"]
    (flags,) = offered_flags(capsys.readouterr().out)
    for asking in (flags, {"reasoning_column": "any"}):
        assert examples(tmp_path, rows, **asking) == ["q -> <think>\nINTERNAL\n</think>\n\na"]
