"""Infers the chat, or the prompt and answer, from the values, when the column names only hint at them."""

from typing import Any

from fsdpqlora.data.chat.messages import ends_with_an_answer, role_of
from fsdpqlora.data.columns.names import (
    ABOUT_AN_ANSWER,
    ANSWERING,
    ASKING,
    BAD,
    CONTEXTS,
    EXTRA_COLUMNS,
    HAVE_A_ROLE,
    REWRITTEN,
    has_word,
    is_descriptive,
    is_judging,
    words_in,
)
from fsdpqlora.data.columns.options import count_options, options_among, picks_one
from fsdpqlora.data.columns.sample import Sample
from fsdpqlora.data.columns.values import are_categories, as_number, as_verdict, is_a_reference, most
from fsdpqlora.data.readers.cells import parsed_if_structure
from fsdpqlora.data.readers.rows import BOOKKEEPING

Sides = tuple[list[str], list[str]]  # the columns that may be the prompt, and the columns that may be the answer


def inferred_pair(names: list[str], known: Sides, sample: Sample) -> Sides:
    """Infers the prompt or answer that no exact name or flag gave. In any doubt, it returns `known` unchanged."""
    free = [name for name in names if name not in (*known[0], *known[1]) and sample.values(name)]
    answers = known[1] or _choice_columns(free, sample) or [name for name in free if _is_an_answer(name, names, sample)]
    left = [name for name in free if name not in (*answers, *options_among(free).values())]
    texts = [name for name in left if _holds_text(name, sample.values(name))]
    main = [name for name in texts if name not in HAVE_A_ROLE and not has_word(name, ABOUT_AN_ANSWER)]
    asking = known[0] or [name for name in main if has_word(name, ASKING)]
    prompts = asking or main or [name for name in texts if name in CONTEXTS]
    if len(prompts) != 1 or len(answers) != 1 or (not known[0] and has_word(prompts[0], ANSWERING)):
        return known
    # Any other prose may be a part of the prompt, or the real answer.
    if any(_is_prose(sample.values(name)) for name in main if name not in (*prompts, "input")):
        return known
    marks = [name for name in left if is_judging(name) and not is_descriptive(name)]
    if not known[1] and marks and set(marks).isdisjoint(EXTRA_COLUMNS["verdict"]):
        return known  # graded answers, such as students' answers, may be poor
    if not asking and sample.repeats(prompts[0], answers[0]):  # the "prompt" may be the whole example as text
        return known
    if not known[1] and has_word(answers[0], REWRITTEN) and not has_word(answers[0], ANSWERING) and known[0]:
        return known  # next to a question, a summary or translation restates the question and does not answer it
    return prompts, answers


def inferred_chat(names: list[str], sample: Sample) -> list[str]:
    """Returns the one column of whole chats, under any name, if there is no other prose."""

    def is_whole(cell: Any) -> bool:
        return ends_with_an_answer(turns := parsed_if_structure(cell)) and role_of(turns[0]) in ("system", "user")

    free = [name for name in names if name not in HAVE_A_ROLE]
    chats = [name for name in free if most(map(is_whole, sample.values(name)))]
    others = [name for name in free if name not in chats and _holds_text(name, sample.values(name))]
    has_other_prose = any(_is_prose(sample.values(name)) for name in others)
    return chats if len(chats) == 1 and not has_word(chats[0], BAD) and not has_other_prose else []


def holds_prose(name: str, sample: Sample) -> bool:
    return _holds_text(name, sample.values(name)) and _is_prose(sample.values(name))


def _holds_text(name: str, values: list[Any]) -> bool:
    is_constant = len(values) > 2 and all(value == values[0] for value in values)
    if is_constant or is_descriptive(name) or BOOKKEEPING.fullmatch(name):
        return False
    texts = (value if isinstance(value, str) else "" for value in values)
    return most(text and as_number(text) is as_verdict(text) is None and not is_a_reference(text) for text in texts)


def _is_prose(values: list[Any]) -> bool:
    return not are_categories(values) and most(" " in str(value) or not str(value).isascii() for value in values)


def _is_an_answer(name: str, names: list[str], sample: Sample) -> bool:
    noun = [word for word in words_in(name) if word not in ("text", "content", "body", "new")][-1:]
    is_named = any(map(ANSWERING.fullmatch, noun)) or has_word(name, REWRITTEN)
    is_named |= name == "a" and "q" in names and "b" not in names
    values = sample.values(name)
    if not is_named or has_word(name, BAD) or has_word(name, ABOUT_AN_ANSWER):
        return False
    if any(isinstance(parsed_if_structure(value), list) for value in values):  # a list may hold several answers
        return False
    return _holds_text(name, values) or (name.endswith("answer") and most(as_number(v) is not None for v in values))


def _choice_columns(names: list[str], sample: Sample) -> list[str]:
    """Returns the columns, such as `answerKey`, whose values are letters or indices of the row's options."""
    labels = options_among(names)
    series = list(labels.values())
    if len(series) == 2 and has_word(series[0], ANSWERING):  # the columns may be two candidate answers, with a winner
        return []
    lists = (cell for name in EXTRA_COLUMNS["options"] if name in names for cell in sample.values(name))
    count = max(map(count_options, lists), default=len(series))
    named = [name for name in names if has_word(name, ANSWERING) or name in ("label", "correct", "gold", "cop")]
    named = [name for name in named if name not in series and not has_word(name, BAD)]

    def picks(value: Any) -> bool:
        is_off_by_one = "1" in labels and str(value).strip() not in labels
        return picks_one(str(value), count) and not is_off_by_one

    return [name for name in named if all(map(picks, sample.values(name)))]
