"""The shapes of row that we know, and what in each is context and what is target."""

from dataclasses import dataclass
from typing import Any

IGNORED = -100

Row = dict[str, Any]


class BadRow(Exception):
    """What is wrong with a row. Whoever knows its file and line adds them."""


@dataclass(frozen=True)
class Text:
    format: str
    prompt: str
    completion: str


@dataclass(frozen=True)
class Tokens:
    format: str
    input_ids: list[int]
    labels: list[int]  # unshifted, IGNORED where there is no target


Example = Text | Tokens


def recognise(row: Any) -> Example:
    if isinstance(row, dict):
        if "input_ids" in row:
            return tokenized(row)
        if {"prompt", "completion"} <= row.keys():
            return Text("raw", _text(row, "prompt"), _text(row, "completion"))
        if {"instruction", "output"} <= row.keys():
            return alpaca(row)
    found = f"has the keys {', '.join(row) or '(none)'}" if isinstance(row, dict) else "is not a JSON object"
    raise BadRow(f"the row {found}. Give each line prompt and completion, or instruction and output, or input_ids.")


def alpaca(row: Row) -> Text:
    """The prompt of Stanford Alpaca, to the letter: models trained on it are asked with it."""
    instruction = _text(row, "instruction")
    context = "" if row.get("input") is None else _text(row, "input")
    prompt = (
        "Below is an instruction that describes a task"
        + (", paired with an input that provides further context" if context else "")
        + ". Write a response that appropriately completes the request.\n\n"
        + f"### Instruction:\n{instruction}\n\n"
        + (f"### Input:\n{context}\n\n" if context else "")
        + "### Response:"
    )
    return Text("alpaca", prompt, _text(row, "output"))


def guanaco(row: Row) -> Text:
    question, marker, rest = _text(row, "text").partition("### Assistant: ")
    return Text("guanaco", question + marker, rest)


def question_and_answer(row: Row) -> Text:
    context = f"###Context:\n{_text(row, 'context')}\n" if "context" in row else ""
    return Text("question", f"{context}###Question:\n{_text(row, 'question')}\n###Answer:\n", _text(row, "answer"))


def tokenized(row: Row) -> Tokens:
    input_ids = _whole_numbers(row, "input_ids")
    labels = input_ids if row.get("labels") is None else _whole_numbers(row, "labels")
    if len(labels) != len(input_ids):
        raise BadRow(f"{len(input_ids)} input_ids but {len(labels)} labels. Give one label a token, -100 for none.")
    mask = [1] * len(input_ids) if row.get("attention_mask") is None else _whole_numbers(row, "attention_mask")
    if len(mask) != len(input_ids):
        raise BadRow(f"{len(input_ids)} input_ids but an attention_mask of {len(mask)}. Make them equally long.")
    kept = [position for position, attended in enumerate(mask) if attended]  # a flat batch has no padding
    return Tokens("tokenized", [input_ids[i] for i in kept], [labels[i] for i in kept])


def _text(row: Row, key: str) -> str:
    value = row[key]
    if type(value) not in (str, int, float):
        kind = {type(None): "null", list: "a list", dict: "an object"}.get(type(value), str(value).lower())
        raise BadRow(f"{key} is {kind}. It must be text.")
    try:
        return str(value).encode().decode()
    except UnicodeError:
        raise BadRow(f"{key} holds half of a surrogate pair, as when an emoji is cut in two. Remove it.") from None


def _whole_numbers(row: Row, key: str) -> list[int]:
    if not isinstance(row[key], list) or not all(type(item) is int for item in row[key]):
        raise BadRow(f"{key} must be a list of whole numbers.")
    return row[key]
