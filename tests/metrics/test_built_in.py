"""Each metric, on answers that are right but spelled otherwise, and on answers that are wrong but alike."""

import statistics

import pytest
import regex
import sacrebleu

from fsdpqlora.metrics.base import Notes, Sample
from fsdpqlora.metrics.selection import fitting_names, make_metric
from fsdpqlora.metrics.summary import interval, ratio_interval

QUESTION = "<s>user\nThe capital of Italy?\n\nA. Paris\nB. Rome\nC. New York\nD. York<|im_end|>\n<s>assistant\n"
INLINE = "The capital of Italy? (A) Paris (B) Rome (C) Oslo"
SENTIMENTS = ["positive", "very positive", "negative", "neutral"]
INTENTS = ["card_arrival", "card_not_working", "top_up_failed"]
ORDER = '{"item": "tea", "count": 2, "gift": true, "sizes": [1, 2]}'


def score(name, answer, expected, others=(), prompt="", match=None):
    metric = make_metric(name, {}, None, match and regex.compile(match))
    samples = [Sample(prompt, each, answer=answer) for each in (expected, *others)]
    metric.prepare(samples)
    return metric.score(samples, Notes())[0]


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        (
            "1000",
            ["1,000", "$1,000.00", "It is 1e3.", "10 * 100 = 1000", "1\u202f000", "**1000**", "1.000,00"],
            ["100", "1,0000", "-1000", "1000 or 999", "1.000", "", "1,000.5"],
        ),
        (
            "It is 2 * 4.\n#### 8",
            ["8.0", "08", "Eight.", "\\boxed{8}", "16/2", "8 m2", "答案是8", "\u0668"],
            ["18", "0.8", ".8", "8.5", "1/8", "eighteen", "3,8"],
        ),
        ("-5", ["\u22125", "x = -5.", "-$5", "(-5)"], ["5", "10-5", "3 - 5", "COVID-5"]),
        ("0.5", [".5", "1/2", "\\frac{1}{2}", "0,5", "0.50", "5e-1"], ["5", "0.05", "2", "1 1/2", "0.5000001", "1/0"]),
        ("1234567.5", ["1,234,567.5", "1.234.567,5", "12,34,567.5"], ["234567.5", "1,234,567"]),
        ("3", ["1, 2, 3", "1,2,3", "pages 1-3", "3."], ["3, 2, 1", "9" * 5000, "3e999"]),
        ("24 cm^2", ["24", "The area is $24 \\text{ cm}^2$."], ["30 cm^2", "2", "24^2"]),
        ("10,\\!000", ["10 000", "10\\,000", "1 \\times 10^{4}"], ["25,\\!000", "20 000", "5 x 10^4"]),
        ("3\\sqrt{2}", ["So $\\boxed{3\\sqrt2}$."], ["5\\sqrt{2}", "2"]),
        ("\\frac{\\pi}{4}", ["\\dfrac{\\pi}{4}"], ["\\frac{3\\pi}{4}", "4"]),
        ("3:30", ["At 3:30."], ["4:30", "30"]),
        ("2.5", ["2\\frac{1}{2}", "2 1/2"], ["\\frac{1}{2}"]),
        ("12345678901234567890", ["12,345,678,901,234,567,890"], ["12345678901234567891"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_number(expected, right, wrong):
    assert [answer for answer in right + wrong if score("number", answer, expected)] == right


@pytest.mark.parametrize(
    ("expected", "others", "prompt", "right", "wrong"),
    [
        (
            "B",
            [],
            QUESTION,
            [
                "b",
                "(B)",
                "B.",
                "**B**",
                "B. Rome",
                "Rome",
                "It is rome.",
                "The answer is b.",
                "A capital city: Rome",
                "Not A, but B",
                "A is wrong. Answer: B",
                "B. A is in France.",
                "The answer is B. Choice A is wrong.",
                "Answer: B. The other answer, C, is a city.",
                "The answer is B.\n\nQuestion: Of France?\nAnswer: A",
                "The correct option is B. Paris is in France.",
                "B is correct, because Paris is in France.",
                "**B. Rome**\n\nExplanation:\n- A. Paris is in France",
            ],
            [
                "A",
                "Paris",
                "A or B",
                "Because",
                "B. Paris",
                "Romeo",
                "B is incorrect.",
                "I don't think it's B",
                "The answer is not B",
                "A. Paris\nB. Rome",
                "B. Rome\nA. Paris",
                "B is tempting, but the answer is A",
                "",
                "Answer: B or C",
            ],
        ),
        ("Rome", [], INLINE, ["B", "(b)", "Option B"], ["C", "Oslo", "B, C"]),
        ("D. York", [], QUESTION, ["York", "D"], ["New York", "C"]),
        (
            "A",
            ["B"],
            "",
            ["a", "A)", "I think A is right", "The answer is A since it fits", "Option A looks correct", "Answer: A"],
            ["A cat", "B", "AB"],
        ),
        (
            "positive",
            SENTIMENTS,
            "",
            [
                "Positive.",
                "The tone is POSITIVE",
                '"positive"',
                "Not negative: positive",
                "Sentiment: positive. It has no negative words.",
            ],
            [
                "very positive",
                "not positive",
                "positively awful",
                "not very positive",
                "It isn't really positive",
                "positive or negative",
                "positive, negative or neutral",
                "non-positive",
                "It isn't positive.",
            ],
        ),
        (
            "card_arrival",
            INTENTS,
            "",
            [
                "Card arrival",
                "card-arrival",
                "Intent: card_arrival",
                "The customer asks where a new card is, so this is the card arrival intent, I think",
            ],
            [
                "card_arrival_late",
                "I am sorry to hear that. Card arrival times vary from one country to another, and",
                "card",
                "card_not_working",
            ],
        ),
        (
            "yes",
            ["no"],
            "",
            ["Yes!", "Yes, there is no doubt."],
            ["No", "yes/no", "Yes, no", "yesterday", "No, not yes"],
        ),
        (
            "no",
            ["yes"],
            "",
            ["No.", "No it is not", "The answer is no"],
            ["I have no idea", "There is no way to tell."],
        ),
        ("spam", ["not spam"], "", ["Spam"], ["This is not spam."]),
        ("not spam", ["spam"], "", ["This is not spam.", "NOT_SPAM"], ["spam"]),
        ("C", ["C++", "C#", "Go"], "", ["It is C."], ["C++", "C#"]),
        ("1", ["0", "-1"], "", ["Label: 1"], ["-1", "10", "0.1", "1.5"]),
        ("正面", ["负面"], "", ["这是正面的"], ["不正面", "负面"]),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_choice(expected, others, prompt, right, wrong):
    assert [answer for answer in right + wrong if score("choice", answer, expected, others, prompt)] == right


def test_json():
    right = ['{"sizes":[1,2],"gift":true,"count":2.0,"item":"t\\u0065a"}', f"```json\n{ORDER}\n```", f"Here: {ORDER}."]
    right += [f"Here [JSON]: {ORDER}", f"```json\n{ORDER}\n```\nSend it with:\n```sh\ncurl\n```"]
    changes = [("2,", '"2",'), ("true", "1"), ("[1, 2]", "[2, 1]"), ("tea", "Tea"), ("}", ', "x": null}'), ("}", "")]
    wrong = [ORDER.replace(*change) for change in changes]
    wrong += [f"[{ORDER}]", f'{{"order": {ORDER}', ORDER * 2, ORDER.replace("{", '{"count": 3, '), "", "[" * 10**5]
    assert [answer for answer in right + wrong if score("json", answer, ORDER)] == right
    assert score("json", '{"code": "```a```"}', '{"code":"```a```"}')
    assert not score("json", '{"code": "```1```", "a": 1}', '{"code": "```1```", "a": 2}')


def test_chrf_is_sacrebleus():
    expected = "The ferry leaves Oban at noon."
    answers = ["The ferry  leaves Oban at noon.", "At noon, the ferry leaves Oban.", "The fairy loves urban news.", ""]
    scores = [score("chrf", answer, expected) for answer in answers]
    assert scores == pytest.approx([sacrebleu.sentence_chrf(answer, [expected]).score / 100 for answer in answers])
    assert 1 == scores[0] > scores[1] > 0.6 > 0.3 > scores[2] > scores[3] == 0


@pytest.mark.parametrize(
    ("name", "expected"), [("number", "many"), ("json", "{oops"), ("choice", "a\nb"), ("chrf", None)]
)
def test_a_row_that_a_metric_cannot_read_gets_no_score(name, expected):
    assert score(name, "1", expected) is None


def test_match_picks_the_part_that_a_metric_reads():
    assert score("number", "Total: 1,000 in 3 days", "Total: 1000 in 4 days", match=r"Total: (\S+)")


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ([ORDER, "[1]", f"```json\n{ORDER}\n```"], ["json"]),
        (["12", "-0.5", "$1,000", "So 3 + 4.\n#### 7"], ["number"]),
        (["spam", "ham", "Spam", "ham"], ["choice"]),
        (["A", "B", "(c)"], ["choice"]),
        (["0", "1", "1", "0"], ["number", "choice"]),
        (["-1", "1", "0", "1.0", "0", "-1", "1", "1"], ["number", "choice"]),
        (["3", "12", "12", "3"], ["number"]),
        (["0.5", "2", "2", "0.5"], ["number"]),
        (["1,10", "2,3"], []),
        (["Meow 1", "Woof 22"], []),
        ([ORDER, "See [1]"], []),
        (["Paris", "Rome", "Oslo", "Rome"], []),
        ([None], []),
    ],
    ids=str,
)
def test_the_metrics_that_fit(expected, names):
    assert fitting_names([Sample("", each) for each in expected], None) == names


def test_answers_among_their_prompts_options_are_choices():
    assert fitting_names([Sample(QUESTION, "Rome"), Sample(INLINE, "Oslo")], None) == ["choice"]


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (1, 16), (37, 40), (40, 40)])
def test_the_interval_of_a_share_is_wilsons(right, rows):
    """That is, the true shares from which the observed one is at most 1.96 standard deviations away."""
    shares = [each / 10**4 for each in range(10**4 + 1)]
    plausible = [share for share in shares if (right / rows - share) ** 2 <= 1.96**2 * share * (1 - share) / rows]
    found = interval([True] * right + [False] * (rows - right) + [None])
    assert found == pytest.approx((plausible[0], plausible[-1]), abs=1e-4)


@pytest.mark.parametrize(("rows", "quantile"), [(2, 12.706), (5, 2.776), (11, 2.228), (31, 2.042)])
def test_the_interval_of_other_scores_is_students(rows, quantile):
    values = [number**2 % 7 + 2.5 for number in range(rows)]
    low, high = interval(values)
    assert (low + high) / 2 == pytest.approx(statistics.mean(values))
    assert (high - low) / 2 == pytest.approx(quantile * statistics.stdev(values) / rows**0.5, rel=5e-3)
    assert ratio_interval([3 * value for value in values], [3] * rows) == pytest.approx((low, high))
