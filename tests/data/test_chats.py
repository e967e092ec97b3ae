"""Under real templates, which TRL ships. What each turn should train is spelled out here."""

import json
import re
from itertools import groupby
from pathlib import Path

import pytest
import trl
from transformers import AddedToken, AutoTokenizer

from fsdpqlora import UserError
from fsdpqlora.console import console
from scripts.random_model import byte_tokenizer
from tests.reading import documents, load, read
from tests.toys import write_jsonl

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
ENDS = {
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_training": "<|im_end|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "phi3": "<|end|>",
    "smollm2": "<|im_end|>",
    "mistral": "</s>",
}
TOOL = {"name": "f", "description": "Does it", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "f", "arguments": {"x": "é", "y": None}}
CALLED = '<tool_call>\n{"name": "f", "arguments": {"x": "é", "y": null}}\n</tool_call>'


def chat(*contents, roles=("user", "assistant")):
    return [{"role": roles[index % len(roles)], "content": content} for index, content in enumerate(contents)]


def tokenizer_with(name, merges=False):
    """With the template's tags as special tokens, as its own model has them."""
    tokenizer = AutoTokenizer.from_pretrained("gpt2", bos_token="<s>", eos_token="</s>") if merges else byte_tokenizer()
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    tags = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", tokenizer.chat_template)))
    tokenizer.add_tokens([AddedToken(tag, special=True, rstrip=name == "phi3" and merges) for tag in tags])
    return tokenizer


def turns(tmp_path, row, tokenizer, **flags):
    """The whole text, and each stretch of targets."""
    (document,) = documents(write_jsonl(tmp_path / "rows.jsonl", [row]), tokenizer, **flags)
    stretches = groupby(document.tokens.tolist(), lambda pair: pair[1] != -100)
    trained = [tokenizer.decode([label for _, label in pairs]) for is_target, pairs in stretches if is_target]
    return document.tokens[:, 0].tolist(), trained


@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize("name", ENDS)
def test_targets_are_the_answers_and_their_ends(tmp_path, name, merges):
    tokenizer, end = tokenizer_with(name, merges), ENDS[name]
    quoted = tokenizer.apply_chat_template(chat("a", "Paris é😀"), tokenize=False).removeprefix("<s>")
    answers = ["Paris é😀", "", "assistant", "Two\n\nlines."]
    messages = chat(f"Say {quoted}", answers[0], "", answers[1], "user", answers[2], "Paris é😀", answers[3])
    ids, trained = turns(tmp_path, {"messages": messages}, tokenizer)
    thought = "<think>\n\n</think>\n\n"
    leads = {"mistral": [" "] * 4, "qwen3": ["", "", "", thought], "qwen3_training": [thought] * 4}.get(name, [""] * 4)
    assert trained == [lead + answer + end for lead, answer in zip(leads, answers, strict=True)]
    assert ids == tokenizer.apply_chat_template(messages, date_string="26 Jul 2024")["input_ids"]
    assert turns(tmp_path, {"messages": messages}, tokenizer, train_on="last_turn")[1] == trained[-1:]


def test_every_template_of_trl_trains_the_answers_and_nothing_of_the_others(tmp_path):
    messages = [*chat("SYSTEM", roles=["system"]), *chat("ASK1", "ANSWER1", "ASK2")]
    messages += [{"role": "assistant", "function_call": CALL}, {"role": "function", "content": "RESULT"}]
    row, tokenizer = {"messages": [*messages, *chat("ANSWER2", roles=["assistant"])], "tools": [TOOL]}, byte_tokenizer()
    for path in sorted(TEMPLATES.glob("*.jinja")):
        if "_training" not in path.name and "_v" not in path.name.replace("llama3_1_v", ""):
            tokenizer.chat_template = path.read_text()
            ids, (first, call, last) = turns(tmp_path, row, tokenizer)
            assert re.search(r"ANSWER1\s*<[^\s]+>$", first) and re.search(r"ANSWER2\s*<[^\s]+>$", last), path.name
            assert "é" in call and not re.search("SYSTEM|ASK|RESULT|Does it|header_id", first + call + last), path.name
            assert all(word in tokenizer.decode(ids) for word in ("SYSTEM", "ASK1", "RESULT", "Does it")), path.name


def calling(call, result=None, **columns):
    ask, answer = chat("q", "a")
    return {"messages": [ask, call, result or {"role": "tool", "content": "7"}, answer], **columns}


WAYS_TO_CALL = [
    calling(
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "c", "function": CALL | {"arguments": arguments}}],
        },
        tools=[{"type": "function", "function": TOOL}],
    )
    for arguments in (CALL["arguments"], json.dumps(CALL["arguments"]))
] + [
    calling({"role": "assistant", "function_call": CALL}, {"role": "function", "content": 7}, functions=[TOOL]),
    calling(
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "7"},
        tools=json.dumps([TOOL]),
    ),
    *(
        calling(
            {"role": "assistant", "content": [{"type": "tool_call", key: json.dumps(CALL)}]},
            {"role": "tool", "content": [{"type": "text", key: "7"}]},
            tools=[TOOL],
        )
        for key in ("text", "value")
    ),
]


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "gemma", "smollm2", "phi3"])
def test_every_way_to_write_a_call_gives_the_same_tokens(tmp_path, name):
    tokenizer = tokenizer_with(name)
    first, *others = (turns(tmp_path, row, tokenizer) for row in WAYS_TO_CALL)
    call = '{"name": "f", "parameters": {"x": "é", "y": null}}' if name == "llama3_1" else CALLED
    assert first[1] == [call + ENDS[name], "a" + ENDS[name]]
    assert others == [first] * len(others)
    if name == "qwen2_5":
        assert (
            first[0]
            == tokenizer.apply_chat_template(WAYS_TO_CALL[0]["messages"], WAYS_TO_CALL[0]["tools"])["input_ids"]
        )


@pytest.mark.parametrize("name", ["qwen3", "llama3"])
@pytest.mark.parametrize(
    "answer",
    [
        {"content": "a", "reasoning_content": "r"},
        {"content": "<think>\nr\n</think>\n\na"},
        {"content": [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}]},
    ],
)
def test_reasoning_is_trained_where_the_template_keeps_it(tmp_path, capsys, name, answer):
    messages = [*chat("q"), {"role": "assistant"} | answer] * 2
    with console(speaks=True, verbose=False):
        _, trained = turns(tmp_path, {"messages": messages}, tokenizer_with(name))
    whole = f"<think>\nr\n</think>\n\na{ENDS[name]}"
    assert trained == ["a<|im_end|>" if name == "qwen3" else whole, whole]
    assert ("leaves out some" in capsys.readouterr().err) == (name == "qwen3")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": chat("hello", "q", "a", roles=("assistant", "user"))}, ["hello", "a"]),
        ({"messages": chat("q", "a", "b", "more", roles=("user", "assistant", "assistant"))}, ["a", "b"]),
        ({"messages": [*chat("q"), {"role": "assistant", "content": "a", "weight": 0}, *chat("q", "b")]}, ["b"]),
        ({"prompt": chat("q", "a", "q"), "completion": chat("b", roles=["assistant"])}, ["b"]),
        ({"conversations": [{"from": "human", "value": " q "}, {"from": "gpt", "value": "\na "}]}, ["\na "]),
        ({"question": "q", "answer": 42, "tools": "a drill"}, ["42"]),
        ({"prompt": str(chat("if (a) {x} {y}")), "completion": str(chat("b", roles=["assistant"]))}, ["b"]),
        ({"messages": chat("q", "a", "", "q", "b", roles=("user", "assistant", "system"))}, ["a", "b"]),
        (
            {
                "messages": [
                    *chat("q"),
                    {"from": "gpt", "value": "a", "weight": 0},
                    {"from": "gpt", "function_call": CALL},
                ]
            },
            [CALLED],
        ),
    ],
)
def test_unusual_chats(tmp_path, row, expected):
    assert turns(tmp_path, row, tokenizer_with("smollm2"))[1] == [f"{answer}<|im_end|>" for answer in expected]


def test_a_tokenizer_without_offsets_gives_the_same(tmp_path, monkeypatch):
    row, tokenizer = {"messages": chat("q", "a b", "q", "c")}, tokenizer_with("llama3")
    expected = turns(tmp_path, row, tokenizer)
    monkeypatch.setattr(type(tokenizer), "is_fast", False)
    assert turns(tmp_path, row, tokenizer) == expected


def test_a_template_that_never_ends_a_turn_or_prompts_for_one(tmp_path):
    (path := tmp_path / "own.jinja").write_text(
        "{{ bos_token * 2 }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    ids, trained = turns(tmp_path, {"messages": chat("q", "a", "q", "b")}, byte_tokenizer(), chat_template=path)
    assert trained == [" a", " b</s>"]
    assert ids.count(0) == 1


def test_what_a_template_refuses_is_a_bad_row(tmp_path):
    with pytest.raises(UserError, match=r"line 1: the chat template refuses it .*must alternate"):
        turns(tmp_path, {"messages": chat("q", "q", "a", roles=("user", "user", "assistant"))}, tokenizer_with("gemma"))


def test_prompt_formats(tmp_path):
    path, tokenizer = (
        write_jsonl(tmp_path / "rows.jsonl", [{"instruction": "q", "output": "a"}]),
        tokenizer_with("phi3"),
    )
    found = {style: read(path, tokenizer, prompt_format=style)[0] for style in ("raw", "chat", "plain")}
    assert found == {
        "raw": ("<s>q", "a</s>"),
        "chat": ("<|user|>\nq<|end|>\n<|assistant|>\n\n</s>", "a<|end|>"),
        "plain": ("<s>### User:\nq\n\n### Assistant:\n\n", "a</s>"),
    }


@pytest.mark.parametrize(
    ("template", "warning"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "not been trained on the template's <|im_end|>, <|im_start|>"),
        (TEMPLATES / "gemma.jinja", "--add_tokens '<end_of_turn>'"),
    ],
)
def test_a_borrowed_template_brings_a_warning_on_a_base_model(tmp_path, capsys, template, warning):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat("q", "a")}])
    with console(speaks=True, verbose=False):
        load(path, AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M"), chat_template=template)
    assert warning in capsys.readouterr().err
