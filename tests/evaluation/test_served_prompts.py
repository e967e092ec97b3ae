"""`eval` asks what `generate` asks, and what transformers makes of the run's template for a server."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from fsdpqlora.evaluation.questions import read_questions
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.prompts import Prompter
from tests.support import toys
from tests.support.reading import said
from tests.support.templates import served, tokenizer_with
from tests.support.toys import ONE_STEP

MERGES = [("i", "z"), ("i", "i"), ("Ġ", "a"), ("Ġ", "t"), ("Ġ", "Ġ"), (":", "t")]


@pytest.fixture(scope="module")
def merging_base(tmp_path_factory):
    """A base without a template, whose tokens can span the end of a prompt."""
    base = toys.write_model(tmp_path_factory.mktemp("base"), vocab_size=320, max_position_embeddings=512)
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(base)
    return base


def assert_asked_as_served(folder, dataset, prompts, **flags):
    """Returns the expected answers."""
    run = TrainedRun.open(str(folder), None, False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    asked = read_questions(run, dataset and str(dataset), flags).asked
    prompter = Prompter.for_run(run, {})
    assert [question.prompt for question in asked] == [served(tokenizer, said(prompt)) for prompt in prompts]
    assert [question.prompt for question in asked] == [prompter.encode(prompt, None, None) for prompt in prompts]
    return [question.expected and tokenizer.decode(question.expected).removesuffix("</s>") for question in asked]


@pytest.mark.parametrize("prompt_format", ["raw", pytest.param("alpaca", marks=pytest.mark.slow)])
def test_a_prompt_does_not_depend_on_its_answer(train, merging_base, tmp_path, prompt_format):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "x", "completion": "y"}])
    folder = train(model_name=merging_base, dataset=data, prompt_format=prompt_format, **ONE_STEP).folder
    pairs = [("missouri", answer) for answer in (None, "illinois", "tennessee", "zion")]
    pairs += [("in ", None), ("in ", "texas"), ("in ", "ohio"), ("in  ", "texas"), ("hawai", "i"), ("hawa", "ii")]
    rows = [{"prompt": prompt} | ({"completion": answer} if answer else {}) for prompt, answer in pairs]
    dataset = toys.write_jsonl(tmp_path / "asked.jsonl", rows)
    expected = assert_asked_as_served(folder, dataset, [prompt for prompt, _ in pairs])
    assert [text and text.strip() for text in expected] == [answer for _, answer in pairs]


@pytest.mark.parametrize(
    ("answers", "flags"),
    [
        ({"completion": "illinois"}, {}),
        ({"completion": "illinois"}, {"streaming": True}),
        ({"completion": "illinois"}, {"train_on": "all"}),
        ({"chosen": "ohio", "rejected": "illinois"}, {}),
    ],
    ids=["cached", "streamed", "all", "dpo"],
)
@pytest.mark.quick("cached")
def test_nor_does_a_held_out_prompt(train, merging_base, tmp_path, answers, flags):
    data = toys.write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": f"{number} missouri"} | answers for number in range(4)]
    )
    run = train(model_name=merging_base, dataset=data, eval_fraction=0.25, **ONE_STEP | flags)
    assert assert_asked_as_served(run.folder, None, ["0 missouri"]) == [next(iter(answers.values()))]


@pytest.mark.parametrize(
    ("first_row", "flags"),
    [
        ({"prompt": "x", "completion": "y"}, {}),
        ({"instruction": "x", "output": "y"}, {}),
        ({"text": "Q: x\nA: y"}, {"response_template": "\\nA:"}),
        ({"question": "x", "answer": "y"}, {}),
    ],
    ids=["raw", "alpaca", "response", "plain"],
)
@pytest.mark.parametrize("shape", ["strings", "messages"])
@pytest.mark.quick("strings-raw")
def test_a_second_stage_is_asked_as_its_first(train, merging_base, tmp_path, first_row, flags, shape):
    def pair(prompt):
        if shape == "strings":
            return {"prompt": prompt, "chosen": "illinois", "rejected": "ohio"}
        return {"chosen": said(prompt, "illinois"), "rejected": said(prompt, "ohio")}

    data = toys.write_jsonl(tmp_path / "first.jsonl", [first_row])
    first = train(model_name=merging_base, dataset=data, **ONE_STEP | flags).folder
    prompts = [f"{number} missouri" for number in range(4)]
    data = toys.write_jsonl(tmp_path / "pairs.jsonl", list(map(pair, prompts)))
    second = {"model_name": merging_base, "init_adapter": first, "dataset": data} | ONE_STEP
    held_out, named = (train(**second | more).folder for more in ({"eval_fraction": 0.25}, {"eval_dataset": data}))
    assert served(AutoTokenizer.from_pretrained(named), said("q")) == served(
        AutoTokenizer.from_pretrained(first), said("q")
    )
    assert assert_asked_as_served(held_out, None, prompts[:1]) == ["illinois"]
    assert assert_asked_as_served(named, None, prompts) == ["illinois"] * 4
    rows = [pair("a"), {"question": "b"}, {"messages": said("c")}, {"prompt": "d", "completion": "e"}]
    assert_asked_as_served(named, toys.write_jsonl(tmp_path / "asked.jsonl", rows), list("abcd"))


def test_a_dataset_is_asked_as_served_where_the_run_had_several_formats(train, merging_base, tmp_path):
    rows = [{"question": "a", "answer": "b"}, {"instruction": "c", "output": "d"}, {"prompt": "e", "completion": "f"}]
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    folder = train(model_name=merging_base, dataset=data, eval_fraction=0.3, **ONE_STEP).folder
    assert_asked_as_served(folder, data, list("ace"))
    assert_asked_as_served(folder, None, ["a"])
    run = TrainedRun.open(str(folder), None, False)
    as_trained = read_questions(run, str(data), {"prompt_format": "trl"}).asked[-1]
    assert run.spec.pretrained.tokenizer.decode(as_trained.prompt) == "e"


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.quick("True")
def test_a_chat_is_asked_in_the_trained_mode(train, tmp_path, thinks):
    base = toys.write_model(tmp_path / "base", vocab_size=320)
    tokenizer_with("qwen3").save_pretrained(base)
    usual, other = ("<think>Hm.</think>Meow", "Meow")[:: 1 if thinks else -1]
    rows = [{"question": f"q{number}", "answer": usual if number else other} for number in range(4)]
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    folder = train(model_name=base, dataset=data, eval_fraction=0.25, template_tokens="none", **ONE_STEP).folder
    assert_asked_as_served(folder, None, ["q0"])
    dataset = toys.write_jsonl(tmp_path / "asked.jsonl", [*rows[:2], {"question": "q2"}])
    assert_asked_as_served(folder, dataset, ["q0", "q1", "q2"])

    run = TrainedRun.open(str(folder), None, False)
    assert [each.adds_reasoning for each in read_questions(run, str(dataset), {}).asked] == [thinks, False, False]
    typed = {"chat_template_kwargs": f'{{"enable_thinking": {str(not thinks).lower()}}}'}
    assert [each.prompt for each in read_questions(run, str(dataset), typed).asked] == [
        served(AutoTokenizer.from_pretrained(folder), said(f"q{number}"), enable_thinking=not thinks)
        for number in range(3)
    ]
