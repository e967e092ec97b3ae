import pytest
import regex

from fsdpqlora.evaluation.results import without_template_text
from fsdpqlora.metrics.base import Notes, Sample
from fsdpqlora.metrics.text import ExactMatch, TokenF1

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban", "high": true}}\n</tool_call>'
XML_CALL = "<tool_call><function=tide>\n{}\n{}\n</function></tool_call>"
PORT = "<parameter=port>Oban</parameter>"
DAY = "<parameter=day>Mon</parameter>"


def scores(answer, expected, pattern=None):
    metrics = (kind(pattern and regex.compile(pattern)) for kind in (ExactMatch, TokenF1))
    return tuple(metric.score([Sample("", expected, answer=answer)], Notes())[0] for metric in metrics)


@pytest.mark.parametrize(
    ("answer", "expected", "pattern", "score"),
    [
        (" High tide.\n", "High tide.", None, (True, 1)),
        ("high tide", "High tide.", None, (False, 1)),
        ("the tide is low", "tide low today", None, (False, 2 * 2 / 7)),
        ("北京", "南京", None, (False, 0.5)),
        ("दान", "दिन", None, (False, 0)),
        ("आज का दिन", "आज का दान", None, (False, 2 / 3)),
        ("दान", "दिन", r"\w+", (False, 0)),
        ("ดูมาก", "ดีมาก", None, (False, 3 / 4)),
        ("كَتَبَ", "كُتُب", None, (False, 0)),
        ("cafe\u0301", "caf\u00e9", None, (True, 1)),
        ("cafe", "cafe\u0301", None, (False, 0)),
        ("\u2764\ufe0f", "\u2600\ufe0f", None, (False, 0)),
        ("GPU很快", "gpu 很慢", None, (False, 2 / 3)),
        ("-5", "5", None, (False, 0)),
        ("", "a", None, (False, 0)),
        ("3 + 4 = 7, so 8", "It is 2 * 4.\n#### 8", r"\d+", (True, 1)),
        ("#### 8 apples", "#### 8", r"#### (\d+)", (True, 1)),
        ("8", "#### 8", r"#### (\d+)", (False, 0)),
        ("8", "eight", r"\d+", (None, None)),
        ('<tool_call>{"arguments":{"high":true,"port":"Oban"},"name":"tide"}</tool_call>', CALL, None, (True, 1)),
        (XML_CALL.format(PORT, DAY), XML_CALL.format(DAY, PORT), None, (True, 1)),
        ('{"b":1,"a":2}', '{"a": 2, "b": 1}', None, (False, 1)),  # which is no call
    ],
)
def test_a_score(answer, expected, pattern, score):
    assert scores(answer, expected, pattern) == score


@pytest.mark.parametrize("change", [("Oban", "O ban"), ("true", "1"), ("tide", "time"), ("</tool_call>", "")])
def test_another_call_is_a_miss(change):
    assert not scores(CALL.replace(*change), CALL)[0]


def test_a_prompt_is_shown_without_what_the_template_adds():
    prompts = [f"<s>system\nBe brief<e>\n<s>user\nWhen is {what}?<e>\n<s>assistant\n" for what in ("it", "ice")]
    assert without_template_text(prompts) == ["When is it?", "When is ice?"]
