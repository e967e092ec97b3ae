"""What --eval_fraction holds out, and what is said of evaluation data that was trained."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdpqlora import UserError
from fsdpqlora.data.hold_out import held_out_by_examples, held_out_by_prompts
from fsdpqlora.system.logging import console
from tests.support.reading import load, shared_tokenizer
from tests.support.templates import tokenizer_with
from tests.support.toys import write_jsonl

SEEDED = settings(derandomize=True, database=None, deadline=None)
BOTH_WAYS = pytest.mark.parametrize("streaming", [False, True])


def turns(*contents, **last):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return [*messages[:-1], messages[-1] | last]


# Each makes a row of a prompt and of one of its answers, which are numbered.
SHAPES = {
    "raw": (lambda q, n: {"prompt": q, "completion": f"a{n}"}, {"prompt_format": "raw"}),
    "pair": (lambda q, n: {"question": q, "answer": f"a{n}"}, {}),
    "all tokens trained": (lambda q, n: {"question": q, "answer": f"a{n}"}, {"train_on": "all"}),
    "whole chat": (lambda q, n: {"messages": turns(q, f"a{n}")}, {"train_on": "all_but_prompts"}),
    "later turns": (lambda q, n: {"messages": turns(q, f"a{n}", f"and {n}?", "b")}, {}),
    "two modes": (lambda q, n: {"messages": turns(q, f"a{n}", reasoning="r" * (n % 2))}, {}),
    "greeting": (lambda q, n: {"messages": [{"role": "assistant", "content": "Hello"}, *turns(q, f"a{n}")]}, {}),
    "few-shot": (lambda q, n: {"prompt": turns("x", "y", q), "completion": turns("", f"a{n}")[1:]}, {}),
    "dpo": (lambda q, n: {"question": q, "chosen": f"a{n}", "rejected": f"b{n}"}, {}),
    "whole texts": (lambda q, n: {"chosen": f"Q: {q}\nA: {n} good", "rejected": f"Q: {q}\nA: {n} bad"}, {}),
    "kto of pairs": (lambda q, n: {"question": q, "chosen": f"a{n}", "rejected": f"b{n}"}, {"objective": "kto"}),
    "kto": (lambda q, n: {"question": q, "answer": f"a{n}", "label": bool(n % 2)}, {}),
}


def answered(tmp_path, sizes, shape=SHAPES["pair"][0]):
    """Prompt i is `#i#` and has `sizes[i]` answers, which are not neighbours in the file."""
    rows = [shape(f"#{prompt}#", answer) for prompt, size in enumerate(sizes) for answer in range(size)]
    random.Random(0).shuffle(rows)
    return write_jsonl(tmp_path / "rows.jsonl", rows)


def prompts_in(sampler, tokenizer=None):
    texts = ((tokenizer or shared_tokenizer()).decode(document.tokens[:, 0]) for document in sampler.documents())
    return Counter(text.replace("###", "").split("#")[1] for text in texts if "#" in text)


@BOTH_WAYS
@pytest.mark.parametrize("shape", SHAPES)
def test_the_examples_of_a_prompt_fall_on_one_side(tmp_path, shape, streaming):
    make, flags = SHAPES[shape]
    tokenizer = tokenizer_with("qwen3")
    data = load(answered(tmp_path, [4] * 10, make), tokenizer, eval_fraction=0.2, streaming=streaming, **flags)
    held, kept = prompts_in(data.evaluation, tokenizer), prompts_in(data.training, tokenizer)
    assert (len(held), len(kept), len(held | kept)) == (2, 8, 10)


def test_tokenized_examples_are_grouped_by_the_tokens_before_their_first_target(tmp_path):
    rows = [{"input_ids": [0, q, a], "labels": [-100, -100, a]} for a in range(4) for q in range(10)]
    held = load(write_jsonl(tmp_path / "rows.jsonl", rows), eval_fraction=0.2).evaluation
    assert list(Counter(int(document.tokens[1, 0]) for document in held.documents()).values()) == [4, 4]


@BOTH_WAYS
@pytest.mark.parametrize("sizes", [[50] + [1] * 50, [30, 20, 10] + [2] * 20, [1, 2, 3, 4] * 10], ids=len)
def test_the_share_of_examples_is_near_the_fraction(tmp_path, sizes, streaming):
    assert load(answered(tmp_path, sizes), eval_fraction=0.1, streaming=streaming).evaluation.rows == 10


@pytest.mark.slow
def test_a_stream_is_split_beyond_its_first_pool(tmp_path, monkeypatch):
    monkeypatch.setattr("fsdpqlora.data.packing.POOL_ROWS", 20)
    path = answered(tmp_path, [3] * 200)
    data, shorter = (load(path, eval_fraction=0.25, streaming=True, eval_samples=count) for count in (None, 5))
    held, kept = prompts_in(data.evaluation), prompts_in(data.training)
    assert set(held.values()) == set(kept.values()) == {3} and len(held | kept) == 200
    assert 40 <= len(held) <= 60
    assert (shorter.evaluation.rows, prompts_in(shorter.training)) == (5, kept)


@BOTH_WAYS
@pytest.mark.parametrize("sizes", [[40], [20, 20], [98, 1, 1]], ids=str)
def test_too_few_prompts_offer_the_split_by_examples(tmp_path, sizes, streaming):
    flags = {"eval_fraction": 0.1, "streaming": streaming}
    with pytest.raises(UserError, match=r"too few prompts.* --eval_grouping examples"):
        load(answered(tmp_path, sizes), **flags)
    assert load(answered(tmp_path, sizes), eval_grouping="examples", **flags).evaluation.rows == sum(sizes) // 10


@SEEDED
@given(st.lists(st.integers(0, 200), min_size=1, max_size=300), st.integers(1, 99))
def test_a_held_out_share(keys, percent):
    keys = np.array(keys)
    by_examples, by_prompts = (split(keys, percent / 100) for split in (held_out_by_examples, held_out_by_prompts))
    for is_held in (by_examples, by_prompts):
        assert set(keys[is_held]).isdisjoint(keys[~is_held])
    assert by_examples.any() and abs(len(set(keys[by_examples])) - len(set(keys)) * percent / 100) < 1
    assert abs(by_prompts.sum() - len(keys) * percent / 100) < 1 + np.bincount(keys).max() / 2


@pytest.mark.parametrize("split", [held_out_by_examples, held_out_by_prompts])
def test_distinct_rows_are_held_out_as_format_1_did(split):
    assert np.flatnonzero(split(np.arange(60)[::-1], 0.1)).tolist() == [0, 13, 27, 31, 48, 56]


@pytest.mark.parametrize(
    ("streaming", "fingerprint"), [(False, "5a940388fea95610 held out by rows"), (True, "745104fdc750fbd2")]
)
def test_grouping_by_examples_gives_the_split_that_stored_runs_have(tmp_path, streaming, fingerprint):
    rows = [{"input_ids": [0, n % 2, n % 11], "labels": [-100, -100, n % 11]} for n in range(30)]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    data = load(path, eval_fraction=0.2, eval_grouping="examples", streaming=streaming)
    held = [document.tokens[:, 0].tolist() for document in data.evaluation.documents()]
    assert held == [rows[n]["input_ids"] for n in (0, 8, 12, 16, 22)]
    assert data.training.fingerprint[48:] == fingerprint


@BOTH_WAYS
@pytest.mark.parametrize("grouping", ["prompts", "examples"])
def test_weights_neither_repeat_nor_choose_the_held_out_rows(tmp_path, grouping, streaming):
    sets = [[{"text": f"#{name}{n}#"} for n in range(size)] for name, size in (("a", 20), ("b", 7))]
    paths = [write_jsonl(tmp_path / f"{index}.jsonl", rows + sets[0][:2] * index) for index, rows in enumerate(sets)]
    flags = {"eval_fraction": 0.15, "eval_grouping": grouping, "streaming": streaming}
    plain = load(paths, **flags)
    for weights in ([1, 3], [5, 1]):
        weighted = load(paths, dataset_weights=weights, **flags)
        assert prompts_in(weighted.evaluation) == prompts_in(plain.evaluation)
        assert prompts_in(weighted.training).keys() == prompts_in(plain.training).keys()


def test_a_weighted_stream_may_hold_out_a_whole_dataset(tmp_path):
    sets = [{"text": "#a#"}], [{"text": f"#b{n}#"} for n in range(9)]
    paths = [write_jsonl(tmp_path / f"{index}.jsonl", rows) for index, rows in enumerate(sets)]
    data = load(paths, dataset_weights=[1, 1], eval_fraction=0.1, streaming=True)
    assert (prompts_in(data.evaluation), data.training.rows) == ({"a": 1}, 9)


@BOTH_WAYS
def test_trained_prompts_in_evaluation_data_are_counted(tmp_path, capsys, streaming):
    for split, prompts in (("train", "abcd"), ("validation", "ccdxyz"), ("test", "axy"), ("other/new", "xy")):
        (tmp_path / split).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / f"{split}.jsonl", [{"question": prompt, "answer": split} for prompt in prompts])

    def output(**flags):
        with console(is_main=True, verbose=False):
            load(tmp_path, streaming=streaming, **flags)
        return "".join(capsys.readouterr())

    both = output(eval_split="validation", test_split="test")
    assert "The training data has 2 of the 5 prompts in" in both and "has 1 of the 3 prompts in" in both
    assert "has 2 of the 5 prompts in" in output(eval_dataset=tmp_path / "validation.jsonl")
    assert "The training data has" not in output(eval_dataset=tmp_path / "other/new.jsonl") + output(eval_fraction=0.5)
