"""A token whose row the model has, but never trained, starts as an appended one does."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from fsdpqlora.cli import main
from scripts.support.random_model import END, VOCABULARY
from tests.generation.support import mean_loss, scheduler_for
from tests.model.test_loading import edit_weights
from tests.support import oracle, toys

TABLES = ("model.embed_tokens.weight", "lm_head.weight")
# The token opens the text, where a row of zeros gives huge gradients.
ROW = {"input_ids": [VOCABULARY, 5, VOCABULARY, END], "labels": [-100, 5, VOCABULARY, END]}


def write_padded(folder, **settings):
    base = toys.write_model(folder / "base", vocab_size=VOCABULARY + 6, **settings)
    edit_weights(base, lambda tensors: [tensors[name][VOCABULARY:].zero_() for name in TABLES if name in tensors])
    return base


@torch.no_grad()
def with_mean_row(model, row):
    for table in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        table[row] = table.mean(0)
    return model


@pytest.mark.parametrize(("train_type", "tied"), [("lora", False), ("lora", True), ("full", False)])
@pytest.mark.quick("full-False")
def test_a_spare_row_starts_at_the_mean(train, tmp_path, train_type, tied):
    base = write_padded(tmp_path, tie_word_embeddings=tied)
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [ROW])
    run = train(toys.TWO, model_name=base, dataset=data, eval_dataset=data, train_type=train_type, add_tokens="<go>")
    oracle.assert_loss(with_mean_row(oracle.plain_model(base), VOCABULARY), [ROW], run.evaluations[0])
    for trained, loss in ((False, run.evaluations[0]), (True, run.evaluations[-1])):
        with scheduler_for(run.folder, trained) as scheduler:
            assert mean_loss(scheduler, [ROW]) == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("train_type", ["qlora", "full"])
def test_a_templates_untrained_token_starts_at_the_mean_and_a_trained_one_stays(train, tmp_path, train_type):
    base = write_padded(tmp_path)
    tokenizer = toys.byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}<turn>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<turn>{% endif %}"
    )
    tokenizer.save_pretrained(base)
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [chat])
    run = train(model_name=base, dataset=data, train_type=train_type, add_tokens="</s>", optimizer="sgd", lr=1e-9)
    assert main(["merge", str(run.folder), f"--output_dir={tmp_path}/merged", f"--device={toys.DEVICE}"]) == 0
    merged = load_file(tmp_path / "merged/model.safetensors")
    expected = with_mean_row(oracle.plain_model(base).cpu(), VOCABULARY).state_dict()
    for name in TABLES:
        torch.testing.assert_close(merged[name], expected[name])


def test_a_token_with_a_space_is_one_token(train):
    first = train(add_tokens=["<my token>"], **toys.ONE_STEP)
    run = train(output_dir=first.folder, **toys.ONE_STEP | {"max_steps": 2})
    tokenizer = AutoTokenizer.from_pretrained(run.folder)
    assert (len(tokenizer), tokenizer.encode("<my token>", add_special_tokens=False)) == (VOCABULARY + 1, [VOCABULARY])
