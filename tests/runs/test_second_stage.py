"""A chat model is trained as a chat, and a second stage keeps its first stage's base, template and mode."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from fsdpqlora import Config, UserError
from fsdpqlora.cli import main
from fsdpqlora.data.chat.chat_template import ChatTemplate
from fsdpqlora.data.chat.prompt_formats import USER_TURNS, as_chat_template, prompt_format_of
from fsdpqlora.runs.first_stage import with_first_stage
from tests.support import templates, toys

COLOURS = {"sky?": "blue", "grass?": "green", "snow?": "white", "coal?": "black"}
QUESTIONS = [{"question": prompt, "answer": answer} for prompt, answer in COLOURS.items()]
COMPLETIONS = [{"prompt": prompt, "completion": answer} for prompt, answer in COLOURS.items()]
PAIRS = [{"prompt": prompt, "chosen": answer, "rejected": "pink"} for prompt, answer in COLOURS.items()]
ASK = [{"role": "user", "content": "sky?"}]
CHAT = [*ASK, {"role": "assistant", "content": "blue"}]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """Has Qwen3's template, which thinks unless it is told not to."""
    tokenizer = templates.tokenizer_with("qwen3")
    folder = toys.write_model(tmp_path_factory.mktemp("chat"), vocab_size=len(tokenizer), max_position_embeddings=256)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def file_of(tmp_path):
    return lambda rows: toys.write_jsonl(tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl", rows)


@pytest.fixture
def first_prompt(as_json, file_of):
    """The tokens before the first row's first target."""

    def of(rows, **flags):
        first = as_json("data", dataset=file_of(rows), **flags)["examples"][0]
        return first["input_ids"][: [label != -100 for label in first["labels"]].index(True)]

    return of


def served(folder, **kwargs):
    return templates.served(AutoTokenizer.from_pretrained(folder), ASK, **kwargs)


@pytest.mark.parametrize("rows", [COMPLETIONS, PAIRS], ids=["completion", "chosen"])
def test_trls_string_columns_go_through_a_chat_models_template(chat_model, llama, first_prompt, rows):
    raw = AutoTokenizer.from_pretrained(chat_model)("sky?")["input_ids"]
    assert first_prompt(rows, model_name=chat_model) == served(chat_model, enable_thinking=False)
    for prompt_format in ("raw", "trl"):
        assert first_prompt(rows, model_name=chat_model, prompt_format=prompt_format) == raw
    assert first_prompt(rows, model_name=llama) == raw


@pytest.mark.parametrize("columns", [("prompt", "completion"), ("question", "answer")])
def test_rendered_text_is_not_wrapped_again(chat_model, first_prompt, columns):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    prompt = tokenizer.apply_chat_template(ASK, tokenize=False, add_generation_prompt=True)
    rows = [dict(zip(columns, (prompt, "blue<|im_end|>\n"), strict=True))]
    assert first_prompt(rows, model_name=chat_model) == served(chat_model)


def test_rendered_text_gets_back_the_start_token_of_its_template(first_prompt, chat_model, tmp_path):
    (path := tmp_path / "llama.jinja").write_text(
        "{{ bos_token }}[INST] {{ messages[0].content }} [/INST]{{ messages[1].content + eos_token if messages[1] }}"
    )
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    for start in ("", "<s>"):
        rows = [{"prompt": f"{start}[INST] sky? [/INST]", "completion": "blue"}]
        assert (
            tokenizer.decode(first_prompt(rows, model_name=chat_model, chat_template=path)) == "<s>[INST] sky? [/INST]"
        )


@pytest.mark.parametrize("name", templates.NAMES)
def test_every_template_knows_its_own_text_from_a_question_about_it(name):
    tokenizer = templates.tokenizer_with(name)
    template = ChatTemplate("chat", tokenizer.chat_template, tokenizer)
    ask = list(map(template.spell, ASK))
    for thinks in (False, True):
        prompt = template.render(ask, [], template.mode(thinks), prompt=True)
        assert template.has_rendered(f"{prompt}blue")
    assert not template.has_rendered("sky?blue")
    assert not template.has_rendered(f"Is {prompt.partition('sky?')[2]} the right markup? Yes")


@pytest.mark.parametrize("name", USER_TURNS)
def test_a_saved_prompt_format_is_known_again(name):
    marker = 'A "%}\\n:' if name == "response" else ""
    assert prompt_format_of(as_chat_template(name, marker, "<s>", joins_spaces=True)) == (name, marker)


@pytest.mark.slow
def test_dpo_on_string_columns_keeps_what_the_first_stage_learned(train, chat_model, file_of, as_json):
    questions = file_of(QUESTIONS)
    first = train(model_name=chat_model, dataset=questions, lr=1e-2, batch_size=4, max_steps=40)
    second = train(model_name=..., dataset=file_of(PAIRS), init_adapter=first.folder, batch_size=2)
    assert (second.record["base_model"], second.record["prompt_formats"]) == (str(chat_model), ["chat"])
    assert served(second.folder) == served(first.folder) == served(chat_model, enable_thinking=False)
    scores = as_json("eval", second.folder, dataset=questions, device=toys.DEVICE)
    assert '"exact_match": 1.0' in json.dumps(scores), scores


@pytest.mark.parametrize(
    ("first_rows", "second_flags", "thinks"),
    [
        ([row | {"reasoning": "Look."} for row in QUESTIONS], {}, True),
        (QUESTIONS, {"prompt_format": "trl"}, False),
        (QUESTIONS, {"chat_template_kwargs": '{"enable_thinking": true}'}, True),
        ([{"text": "No prompt was trained."}], {}, False),
    ],
    ids=["thinking", "as TRL's commands", "a flag", "after plain text"],
)
@pytest.mark.quick("as TRL's commands")
def test_the_saved_mode_is_the_first_stages(train, chat_model, file_of, first_rows, second_flags, thinks):
    first = train(model_name=chat_model, dataset=file_of(first_rows), **toys.ONE_STEP)
    second = train(model_name=..., dataset=file_of(PAIRS), init_adapter=first.folder, max_steps=1, **second_flags)
    assert served(second.folder) == served(chat_model, enable_thinking=thinks)
    assert "chat" in second.record["prompt_formats"]
    assert second.record["end_tokens"][0] == AutoTokenizer.from_pretrained(chat_model).get_vocab()["<|im_end|>"]


def test_template_variables_of_the_first_stage_apply(train, chat_model, file_of, first_prompt):
    kwargs = '{"enable_thinking": true}'
    first = train(model_name=chat_model, dataset=file_of(QUESTIONS), chat_template_kwargs=kwargs, **toys.ONE_STEP)
    assert first_prompt(PAIRS, init_adapter=first.folder) == served(chat_model, enable_thinking=True)


@pytest.mark.parametrize(
    ("examples", "flags"),
    [
        (COMPLETIONS, {"prompt_format": "raw"}),
        (QUESTIONS, {"prompt_format": "alpaca"}),
        (QUESTIONS, {"prompt_format": "plain"}),
        ([{"text": "sky? A:blue"}], {"response_template": " A:"}),
    ],
    ids=["raw", "alpaca", "plain", "response"],
)
@pytest.mark.quick("plain")
def test_a_first_stages_prompt_format_holds_for_rows_of_any_shape(
    train, chat_model, file_of, first_prompt, examples, flags
):
    first = train(model_name=chat_model, dataset=file_of(examples), **flags, **toys.ONE_STEP)
    for later in (PAIRS, QUESTIONS, [{"messages": CHAT}]):
        assert first_prompt(later, init_adapter=first.folder) == served(first.folder)
    second = train(model_name=..., dataset=file_of(PAIRS), init_adapter=first.folder, max_steps=1)
    assert served(second.folder) == served(first.folder)


def test_a_chat_that_a_prompt_format_cannot_hold_asks_for_a_flag(train, chat_model, file_of, first_prompt, capsys):
    first = train(model_name=chat_model, dataset=file_of(COMPLETIONS), prompt_format="raw", **toys.ONE_STEP)
    rows = [{"messages": CHAT * 2}]
    assert main(["data", f"--dataset={file_of(rows)}", f"--init_adapter={first.folder}"]) == 2
    assert "Pass --prompt_format chat" in capsys.readouterr().err
    asked = first_prompt([{"messages": CHAT}], init_adapter=first.folder, prompt_format="chat")
    assert asked == served(chat_model, enable_thinking=False)


def test_an_adapter_from_peft_names_its_base(adapter, llama, as_json, rows_file, tmp_path):
    assert with_first_stage(Config(init_adapter=adapter)).model_name == str(llama)
    assert with_first_stage(Config(init_adapter=adapter, model_name="other")).model_name == "other"
    flags = {"init_adapter": adapter, "dataset": rows_file, "gpu": "4090", "host_memory": 64}
    assert as_json("plan", **flags) == as_json("plan", model_name=llama, **flags)


def test_the_base_is_quantized_as_the_first_stages_was(train, llama):
    first = train(**toys.ONE_STEP | {"train_type": "hqq_dora", "n_bits": 8})
    configs = [Config(init_adapter=first.folder, **flags) for flags in ({}, {"train_type": "bnb_dora"})]
    found = [(config.train_type, config.n_bits) for config in map(with_first_stage, configs)]
    assert found == [("hqq_dora", 8), ("bnb_dora", 4)]


def test_a_base_on_the_hub_is_pinned_and_one_that_is_gone_is_named(train, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    first = train(model_name=base, **toys.ONE_STEP)
    second = train(model_name=..., init_adapter=first.folder, max_steps=1)
    shutil.rmtree(base)
    with pytest.raises(UserError, match=r"trained on the folder .*base, which is not here. Pass .* --model_name"):
        with_first_stage(Config(init_adapter=first.folder))
    record = first.record | {"base_model": "org/model", "model_commit": "abc"}
    (first.folder / "run.json").write_text(json.dumps(record))
    config = with_first_stage(Config(init_adapter=first.folder))
    assert (config.model_name, config.revision) == ("org/model", "abc")

    shutil.copytree(llama, base)
    shutil.rmtree(first.folder)
    resumed = train(model_name=..., init_adapter=first.folder, max_steps=2, output_dir=second.folder)
    assert "Resuming after step 1," in resumed.output
    with pytest.raises(UserError, match=r"has no adapter_config\.json"):
        with_first_stage(Config(init_adapter=first.folder))


@pytest.mark.parametrize("thinks", [False, True])
def test_a_run_on_rendered_text_is_served_in_the_mode_of_that_text(train, chat_model, file_of, thinks):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    prompt = tokenizer.apply_chat_template(ASK, tokenize=False, add_generation_prompt=True, enable_thinking=thinks)
    run = train(model_name=chat_model, dataset=file_of([{"prompt": prompt, "completion": "blue"}]), **toys.ONE_STEP)
    assert served(run.folder) == served(chat_model, enable_thinking=thinks)
