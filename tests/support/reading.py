"""Reads data as a run would, with a tokenizer of one token a byte, and follows the advice that an error gives."""

import csv
import re
import shlex
from functools import cache

from fsdpqlora import Config
from fsdpqlora.commands.parser import parse_options
from fsdpqlora.config.flags import explicit_flags
from fsdpqlora.config.objectives import objective_class
from fsdpqlora.config.sections import DataConfig, section
from fsdpqlora.data.dataset import open_data
from fsdpqlora.data.encode import Encoder
from scripts.support.random_model import byte_tokenizer
from tests.support.templates import tokenizer_with
from tests.support.toys import write_jsonl

shared_tokenizer = cache(byte_tokenizer)


def load(source, tokenizer=None, context_length=9999, longest_context=0, **flags):
    tokenizer, config = tokenizer or shared_tokenizer(), Config(dataset=source, **flags)
    return open_data(
        Encoder(section(DataConfig, config), tokenizer, context_length, len(tokenizer)),
        config.max_steps == -1,
        longest_context,
    )


def documents(source, tokenizer=None, **flags):
    found = load(source, tokenizer, **flags).training.documents()
    return [sequence for document in found for sequence in document.sequences()]


def read(source, tokenizer=None, **flags):
    """Each row as its context and its targets, in text."""
    decode = (tokenizer or shared_tokenizer()).decode
    pairs = (document.tokens.T for document in documents(source, tokenizer, **flags))
    return [(decode(ids[labels == -100]), decode(labels[labels != -100])) for ids, labels in pairs]


def said(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def table(columns, *rows):
    return [dict(zip(columns.split(), row, strict=True)) for row in rows]


def write(folder, rows, kind="jsonl"):
    """A text is written as a CSV file as it is."""
    if isinstance(rows, str):
        (folder / "rows.csv").write_text(rows)
    elif kind == "csv":
        with (folder / "rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    else:
        return write_jsonl(folder / "rows.jsonl", rows)
    return folder / "rows.csv"


def opened(folder, rows, kind="jsonl", **flags):
    return load(write(folder, rows, kind), tokenizer_with("lfm2"), **flags)


def examples(folder, rows, kind="jsonl", **flags):
    """Each sequence as `prompt -> target`, with + before a good one and - before a bad one."""
    data = opened(folder, rows, kind, **flags)
    decode = data.encoder.tokenizer.decode
    found = []
    for sequence in (each for document in data.training.documents() for each in document.sequences()):
        ids, labels = sequence.tokens.T
        before = decode(ids[: (labels != -100).argmax()]).removeprefix("<s>")
        prompt = " | ".join(re.findall(r"<\|im_start\|>\w+\n(.*?)<\|im_end\|>", before, re.S) or [before])
        sign = {"NONE": "", "CHOSEN": "+", "REJECTED": "-"}[sequence.side.name]
        found.append(f"{sign}{prompt} -> {decode(labels[labels != -100][:-1])}")
    return found


def as_settings(line):
    return explicit_flags(parse_options(shlex.split(line), "train", "", {})[0])


def offered_flags(error):
    """Each set of flags that a message gives with their values."""
    lines = re.findall(
        r"(?:: |pass |\. )(--\w+ (?!and |or |takes |gives |names |leaves |skip ).*?)(?: does without)?\.?$",
        str(error),
        re.M,
    )
    return list(map(as_settings, lines))


def dealt(loader, rows=None, objective="sft"):
    """Each step as every rank gets it. `rows` is one epoch unless it is given."""
    maker = objective_class(objective)(Config())
    return (maker.make_step(loader, each, "train") for each in rows or loader.epoch())
