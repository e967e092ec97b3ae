"""Pairs and labelled answers, in the shapes that people have them in."""

import json

import numpy as np
import pytest

from fsdpqlora import Config, UserError
from fsdpqlora.cli import main
from fsdpqlora.data.batch import Position
from fsdpqlora.data.loader import Loader
from tests.support.preferences import pairs
from tests.support.reading import dealt, load, said, shared_tokenizer
from tests.support.templates import served, tokenizer_with
from tests.support.toys import write_jsonl

ASKED = "<s><|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
IN_A_CHAT = [("CHOSEN", ASKED, "a<|im_end|>"), ("REJECTED", ASKED, "b<|im_end|>")]
AS_TEXT = [("CHOSEN", "<s>q", " a</s>"), ("REJECTED", "<s>q", " b</s>")]


def answers(tmp_path, rows, template="lfm2", **flags):
    """Each sequence's side, all before its first target, and its targets."""
    tokenizer = tokenizer_with(template)
    found = []
    for document in load(write_jsonl(tmp_path / "rows.jsonl", rows), tokenizer, **flags).training.documents():
        for sequence in document.sequences():
            ids, labels = sequence.tokens.T
            prompt = tokenizer.decode(ids[: np.argmax(labels != -100)])
            found.append((sequence.side.name, prompt, tokenizer.decode(labels[labels != -100])))
    return found


def asked(tokenizer, messages, **kwargs):
    return tokenizer.decode(served(tokenizer, messages, **kwargs))


def turn(text):
    return said("q", text)[1:]


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {}, IN_A_CHAT),
        ({"prompt": "q", "chosen": " a", "rejected": " b"}, {"prompt_format": "trl"}, AS_TEXT),
        ({"chosen": "q a", "rejected": "q b"}, {}, AS_TEXT),
        ({"Prompt": "q", "Chosen": "a", "Rejected": "b"}, {"prompt_format": "chat"}, IN_A_CHAT),
        ({"question": "q", "chosen": "a", "rejected": "b", "rationale": "b is rude", "label": 0}, {}, IN_A_CHAT),
        ({"instruction": "q", "input": "", "chosen": "a", "rejected": "b"}, {}, IN_A_CHAT),
        ({"prompt": said("q"), "chosen": turn("a"), "rejected": turn("b")}, {}, IN_A_CHAT),
        ({"prompt": str(said("q")), "chosen": str(turn("a")), "rejected": str(turn("b"))}, {}, IN_A_CHAT),
        ({"chosen": said("q", "a"), "rejected": said("q", "b")}, {}, IN_A_CHAT),
        ({"prompt": "q", "chosen": said("q", "a"), "rejected": said("q", "b"), "messages": said("q")}, {}, IN_A_CHAT),
        (
            {
                "conversations": [{"from": "human", "value": "q"}],
                "chosen": {"from": "gpt", "value": "a"},
                "rejected": {"from": "gpt", "value": "b"},
            },
            {},
            IN_A_CHAT,
        ),
        (
            {"input": {"messages": said("q")}, "preferred_output": turn("a"), "non_preferred_output": turn("b")},
            {},
            IN_A_CHAT,
        ),
        (
            {
                "conversations": json.dumps([{"from": "human", "value": "q"}]),
                "chosen": json.dumps({"from": "gpt", "value": "a"}),
                "rejected": str({"from": "gpt", "value": "b"}),
            },
            {},
            IN_A_CHAT,
        ),
        (
            {"input": json.dumps({"messages": said("q")}), "chosen": json.dumps(turn("a")), "rejected": turn("b")},
            {},
            IN_A_CHAT,
        ),
        (
            {"x": said("q", "b"), "y": said("q", "a")},
            {"chosen_template": "{{ y }}", "rejected_template": "{{ x }}"},
            IN_A_CHAT,
        ),
        ({"messages": said("q", "a"), "chosen": "a", "rejected": "b"}, {}, IN_A_CHAT),
        ({"messages": said("q", "a"), "rejected_response": "b"}, {}, IN_A_CHAT),
        ({"messages": said("q", "a"), "rejected_messages": said("q", "b")}, {}, IN_A_CHAT),
        ({"query": "q", "response": "a", "rejected_response": "b"}, {}, IN_A_CHAT),
        ({"text": "q", "good": "a", "bad": "b"}, {"chosen_column": "good", "rejected_column": "bad"}, IN_A_CHAT),
        ({"question": "q", "answer": "a", "response": "b"}, {"rejected_column": "response"}, IN_A_CHAT),
        (
            {"x": "q", "both": ["b", "a"]},
            {"prompt_column": "x", "chosen_template": "{{ both[1] }}", "rejected_template": "{{ both[0] }}"},
            IN_A_CHAT,
        ),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_each_shape_of_a_pair(tmp_path, row, flags, expected):
    assert answers(tmp_path, [row], **flags) == expected
    assert answers(tmp_path, [row], objective="kto", **flags) == expected
    ((side, prompt, target),) = answers(tmp_path, [row], objective="sft", **flags)
    assert (side, prompt + target) == ("NONE", "".join(expected[0][1:]))


@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": said("q", "a"), "label": True}, {"messages": said("q", "b"), "label": False}],
        [{"question": "q", "answer": "a", "Label": "TRUE"}, {"question": "q", "answer": "b", "Label": "false"}],
        [{"prompt": said("q"), "completion": turn(text), "label": label} for text, label in (("a", 1), ("b", 0))],
    ],
)
def test_labelled_answers(tmp_path, rows):
    assert answers(tmp_path, rows) == IN_A_CHAT
    assert load(tmp_path / "rows.jsonl", tokenizer_with("lfm2")).encoder.config.objective == "kto"
    assert answers(tmp_path, rows, objective="sft") == [("NONE", *IN_A_CHAT[0][1:])]


def test_earlier_turns_are_the_prompt(tmp_path):
    pair = {"chosen": said("h", "i", "q", "a"), "rejected": said("h", "i", "q", "b")}
    labelled = [{"messages": pair["chosen"], "label": True}, {"messages": pair["rejected"], "label": False}]
    prompt = asked(tokenizer_with("lfm2"), said("h", "i", "q"))
    expected = [("CHOSEN", prompt, "a<|im_end|>"), ("REJECTED", prompt, "b<|im_end|>")]
    assert answers(tmp_path, [pair]) == answers(tmp_path, labelled) == expected


def test_an_answer_of_several_turns_has_each_behind_the_prompt_that_a_server_builds(tmp_path):
    thinking = [
        message | {"reasoning": "r"} if message["role"] == "assistant" else message for message in said(*"qaxy")
    ]
    rows = [{"chosen": thinking, "rejected": said("q", "b")}]
    tokenizer = tokenizer_with("qwen3")
    assert [answer[:2] for answer in answers(tmp_path, rows, "qwen3")] == [
        ("CHOSEN", asked(tokenizer, said("q"))),
        ("CHOSEN", asked(tokenizer, said(*"qax"))),
        ("REJECTED", asked(tokenizer, said("q"))),
    ]
    sampler = load(tmp_path / "rows.jsonl", tokenizer).training
    (ranks,) = dealt(Loader(sampler, 1, 1, 2, False), objective="dpo")
    (busy,), (idle,) = (step.micro_batches for step in ranks)
    first, second, third = busy.seq_targets
    assert (busy.target_counts, idle.target_counts, len(idle.seq_lens)) == ((first + second, third), (), 3)


@pytest.mark.parametrize("template", ["qwen3", "gemma4_v10"])
@pytest.mark.parametrize("thinker", ["chosen", "rejected"])
def test_both_answers_follow_one_prompt_where_only_one_has_reasoning(tmp_path, template, thinker):
    row = {"prompt": said("q"), "chosen": turn("a"), "rejected": turn("b")}
    row[thinker] = turn("<think>\nSix hours on.\n</think>\n\nc")
    found = {side.lower(): (prompt, target) for side, prompt, target in answers(tmp_path, [row], template)}
    thinking = asked(tokenizer_with(template), said("q"), enable_thinking=True)
    assert [prompt for prompt, _ in found.values()] == [thinking, thinking]
    assert [side for side, (_, target) in found.items() if "Six hours on." in target] == [thinker]


def test_a_rejected_text_replaces_all_calls_of_the_last_answer(tmp_path):
    calls = [{"role": "tool_call", "content": json.dumps({"name": name, "arguments": {}})} for name in ("f", "g")]
    good, bad = answers(tmp_path, [{"messages": [*said("q"), *calls], "rejected_response": "b"}])
    assert (good[1], bad) == (ASKED, IN_A_CHAT[1])


@pytest.mark.parametrize(
    ("prompt", "flags"), [("qa", {"prompt_format": "raw"}), (f"{ASKED}a", {})], ids=["raw", "rendered"]
)
def test_both_answers_start_where_the_first_joins_the_prompt(tmp_path, prompt, flags):
    tokenizer = tokenizer_with("lfm2")
    tokenizer.add_tokens(["ab"])
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": prompt, "chosen": "b", "rejected": "c"}])
    (pair,) = load(path, tokenizer, **flags).training.documents()
    labels = [sequence.tokens[:, 1] for sequence in pair.sequences()]
    assert [tokenizer.decode(each[each != -100]) for each in labels] == ["ab</s>", "ac</s>"]


@pytest.mark.parametrize(
    ("row", "flags", "cause"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, {}, "are the same"),
        ({"chosen": "q a", "rejected": "q a"}, {}, "are the same"),
        ({"chosen": said("q", "a"), "rejected": said("q", "a")}, {}, "are the same"),
        ({"chosen": said("q", "a"), "rejected": said("x", "b")}, {}, "same up to an answer"),
        ({"Ticket": "Where is it?", "chosen": "It ships.", "rejected": "It is lost."}, {}, "--prompt_column Ticket"),
        ({"chosen": "Yes.", "rejected": "No."}, {}, "two answers but no prompt"),
        ({"messages": said("q", "c"), "chosen": "a", "rejected": "b"}, {}, "ends with an answer"),
        ({"prompt": "q", "chosen": "a", "rejected": None}, {}, "rejected is null"),
        ({"prompt": "q", "completion": "a"}, {}, "The first row decided that"),
        ({"prompt": "q", "completion": "a", "label": True}, {"objective": "orpo"}, "needs a chosen and a rejected"),
    ],
)
def test_a_bad_pair_is_named_or_left_out_whole(tmp_path, row, flags, cause):
    rows = [{"prompt": "q", "chosen": "a", "rejected": "b"}, row]
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        answers(tmp_path, rows, **flags)
    assert answers(tmp_path, rows, on_bad_rows="skip", **flags) == IN_A_CHAT


def test_rows_that_call_for_different_objectives_are_refused(tmp_path):
    plain, pair = {"prompt": "q", "completion": "a"}, pairs(1)[0]
    with pytest.raises(UserError, match="--objective sft to train on all good answers, or --objective dpo"):
        answers(tmp_path, [plain, pair], on_bad_rows="skip")
    files = [write_jsonl(tmp_path / f"{number}.jsonl", [row]) for number, row in enumerate((plain, pair))]
    with pytest.raises(UserError, match=r"calls for sft, and .* calls for dpo"):
        load(files)
    assert load(files, objective="sft").training.rows == 2
    with pytest.raises(UserError, match="the objective dpo needs"):
        load(files[1], eval_dataset=files[0])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"objective": "sft", "beta": 1}, "no meaning with the objective sft"),
        ({"objective": "kto", "sft_weight": 1}, "no meaning with the objective kto"),
        ({"objective": "dpo", "label_smoothing": 0.1}, "needs --dpo_loss robust"),
        ({"objective": "dpo", "train_on": "all"}, "no meaning"),
        ({"label_smoothing": 0.5}, "below 0.5"),
        ({"chosen_column": "a", "completion_column": "b"}, "contradicts"),
    ],
)
def test_a_flag_without_an_effect_is_refused(flags, cause):
    with pytest.raises(UserError, match=cause):
        Config(**flags)


def test_a_flag_is_refused_if_the_detected_objective_ignores_it(llama, tmp_path, capsys):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": "t"}])
    assert main(["data", f"--model_name={llama}", f"--dataset={path}", "--beta=0.1"]) == 2
    assert "--beta has no meaning with the objective sft" in capsys.readouterr().err


def test_cutting_keeps_both_answers_or_neither(tmp_path):
    rows = [
        {"prompt": "q", "chosen": " a", "rejected": " bbbbbbbb"},
        {"prompt": "qqqqqqqq", "chosen": " a", "rejected": " b"},
        {"prompt": "q", "chosen": " ccccca", "rejected": " cccccb"},
    ]
    assert answers(tmp_path, rows, context_length=6, prompt_format="raw") == [AS_TEXT[0], ("REJECTED", "<s>q", " bbb")]
    stats = load(tmp_path / "rows.jsonl", context_length=6).training.stats
    assert (stats.rows, stats.truncated) == (1, 1)
    assert stats.skipped == {"cut before its targets": 1, "cut before its answers differ": 1}


@pytest.mark.parametrize("flags", [{}, {"packing": True}, {"packing": True, "streaming": True}], ids=str)
def test_no_way_of_dealing_parts_a_pair_and_each_prompt_is_computed_once(tmp_path, flags):
    rows = pairs(23)
    sampler = load(write_jsonl(tmp_path / "rows.jsonl", rows), context_length=64, **flags).training
    decode = shared_tokenizer().decode
    found, tokens = [], 0
    for ranks in dealt(Loader(sampler, 2, 5, 3, True, True), objective="dpo"):
        tokens += ranks[0].tokens
        for batch in (batch for step in ranks for batch in step.micro_batches):
            texts = list(map(decode, np.split(batch.targets, np.cumsum(batch.target_counts, dtype=int))))[:-1]
            found += zip(texts[::2], texts[1::2], strict=True)
            tokens -= len(batch.input_ids) if texts else 0
    assert sorted(found) == sorted((f"{row['chosen']}</s>", f"{row['rejected']}</s>") for row in rows)
    assert tokens == 0
    assert sampler.stats.tokens - sampler.stats.shared_tokens == sum(len("".join(row.values())) + 3 for row in rows)


def test_the_data_command_shows_both_answers(llama, tmp_path, as_json, capsys):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "q", "chosen": " a", "rejected": " b"}] * 2)
    found = as_json("data", model_name=llama, dataset=path, show=1)
    assert (found["objective"], found["rows"]) == ("dpo", 2)
    shown = [(each["answer"], shared_tokenizer().decode(each["input_ids"])) for each in found["examples"]]
    assert shown == [("chosen", "<s>q a</s>"), ("rejected", "<s>q b</s>")]
    assert main(["data", f"--model_name={llama}", f"--dataset={path}"]) == 0
    assert "Example 1, rejected: 5 tokens, 3 targets in [[ ]]\n<s>q[[ b</s>]]" in capsys.readouterr().out


def test_an_answer_that_is_named_alone_is_supervised_and_goes_through_the_template(tmp_path):
    rows = [{"prompt": "q", "chosen": "a", "rejected": "b"}]
    assert answers(tmp_path, rows, completion_column="chosen") == [("NONE", *IN_A_CHAT[0][1:])]


def test_tokens_that_are_marked_bad_are_not_trained_as_good(tmp_path):
    rows = [{"input_ids": [5, 6, token], "label": label} for token, label in ((7, True), (8, False))]
    assert [side for side, *_ in answers(tmp_path, rows)] == ["CHOSEN", "REJECTED"]
    assert len(answers(tmp_path, rows, objective="sft")) == 1


def test_ktos_baseline_never_gives_a_prompt_its_own_other_answer(tmp_path):
    rows = [{"prompt": prompt, "chosen": "+", "rejected": prompt.upper()} for prompt in "pq"]
    sampler = load(write_jsonl(tmp_path / "rows.jsonl", rows), objective="kto", shuffle=False).training
    ((step,),) = dealt(Loader(sampler, 4, 4, 1), objective="kto")
    assert shared_tokenizer().decode(step.mismatched[0].input_ids, skip_special_tokens=True) == "pQpQqPqP"


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("examples", "per_step", "expected"),
    [
        ("pa qb rc", 2, ["pbqa", "ra"]),
        ("pa pb qc qd", 2, ["pcpc", "qaqa"]),
        ("pa pb pc", 1, ["pc", "pa", "pa"]),
    ],
)
def test_ktos_baseline_borrows_an_answer_for_a_step_with_one_prompt(tmp_path, examples, per_step, expected, streaming):
    rows = [{"prompt": prompt, "completion": answer, "label": True} for prompt, answer in examples.split()]
    sampler = load(
        write_jsonl(tmp_path / "rows.jsonl", rows), objective="kto", shuffle=False, streaming=streaming
    ).training

    def mismatches(start):
        loader = Loader(sampler, per_step, per_step, 1)
        steps = dealt(loader, loader.epoch(start), "kto")
        return [shared_tokenizer().decode(step.mismatched[0].input_ids, skip_special_tokens=True) for (step,) in steps]

    assert mismatches(Position()) == expected
    assert mismatches(Position(0, per_step)) == expected[1:]
