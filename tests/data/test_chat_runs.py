"""A model that was trained on chats gives its answers back and stops, here and in transformers."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast, pipeline

from fsdpqlora import Config
from fsdpqlora.cli import main
from fsdpqlora.export.hf_tokenizer import write_models_tokenizer
from fsdpqlora.model.hf.pretrained import Pretrained
from tests.support import toys
from tests.support.templates import FOLDER, tokenizer_with

COLOURS = {"Sky?": "blue", "Grass?": "green"}
SMALL = {"train_type": "lora", "lora_rank": 2, "max_steps": 1}
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
CHATML += "{{ '<|im_start|>assistant:' if add_generation_prompt }}"


def write_base(folder, tokenizer):
    toys.write_model(folder, vocab_size=len(tokenizer), max_position_embeddings=512)
    tokenizer.save_pretrained(folder)
    return folder


def write_chats(path, thinks=False):
    thought = "<think>\nHm.\n</think>\n\n" if thinks else ""
    return toys.write_jsonl(path, [{"conversation": [[ask, thought + answer]]} for ask, answer in COLOURS.items()])


def generate(capsys, folder, *flags):
    assert main(["generate", str(folder), f"--device={toys.DEVICE}", "--max_new_tokens=60", *flags]) == 0
    return capsys.readouterr()


def assert_answers(run, tmp_path, capsys, thinks=False):
    assert main(["merge", str(run.folder), f"--output_dir={tmp_path}/merged", f"--device={toys.DEVICE}"]) == 0
    chat = pipeline("text-generation", str(tmp_path / "merged"), device="cpu")
    capsys.readouterr()
    for ask, answer in COLOURS.items():
        expected = {"text": answer, "stopped": True} | ({"reasoning": "Hm."} if thinks else {})
        assert json.loads(generate(capsys, run.folder, "--prompt", ask, "--json").out) == expected
        (found,) = chat([{"role": "user", "content": ask}], max_new_tokens=60, do_sample=False)
        assert found["generated_text"][-1]["content"].endswith(answer)
        assert ("Hm." in found["generated_text"][-1]["content"]) == thinks
    streamed = generate(capsys, run.folder, "--prompt", "Sky?")
    assert (streamed.out, "Hm." in streamed.err) == ("blue\n", thinks)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4_v10", "deepseek_r1_distill", "gptoss"])
@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.slow
def test_answers_come_back_under_todays_templates(train, tmp_path, capsys, name, thinks):
    base, data = write_base(tmp_path / "base", tokenizer_with(name)), write_chats(tmp_path / "rows.jsonl", thinks)
    run = train(model_name=base, dataset=data, batch_size=2, max_steps=80, lr=1e-2, grad_norm=1, lr_scheduler="linear")
    assert_answers(run, tmp_path, capsys, thinks)


@pytest.fixture
def never_chatted(tmp_path):
    """Its tokenizer has chat tokens and a template, and its rows for them are all alike."""
    tokenizer = tokenizer_with("smollm2")
    tokenizer.chat_template = CHATML
    tokenizer.add_tokens(["<|unused|>"], special_tokens=True)
    base = write_base(tmp_path / "base", tokenizer)
    tensors = load_file(base / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name][258:] = tensors[name][-1]
    save_file(tensors, base / "model.safetensors")
    return base


@pytest.mark.gpu_check
@pytest.mark.slow
def test_tokens_that_a_base_never_saw_are_trained(train, never_chatted, tmp_path, capsys):
    flags = {"model_name": never_chatted, "dataset": write_chats(tmp_path / "rows.jsonl"), "batch_size": 2, "lr": 1e-2}
    first = train(toys.TWO, max_steps=1, **flags)
    run = train(max_steps=60, output_dir=first.folder, **flags)
    assert "Resuming after step 1," in run.output
    assert run.record["config"]["template_tokens"] == ["<|im_end|>", "<|im_start|>"]
    assert_answers(run, tmp_path, capsys)
    further = train(max_steps=1, init_adapter=run.folder, **flags | {"lr": 1e-4})
    assert further.steps[0]["loss"] == pytest.approx(run.steps[-1]["loss"], abs=0.01)
    frozen = train(max_steps=1, template_tokens="none", **flags)
    assert "may never learn to stop" in frozen.output
    assert not json.loads((frozen.folder / "adapter_config.json").read_text())["trainable_token_indices"]


def test_a_borrowed_templates_end_becomes_a_token_and_an_adapter_keeps_its_template(train, tmp_path):
    flags = {"dataset": write_chats(tmp_path / "rows.jsonl"), **SMALL}
    first = train(chat_template=FOLDER / "gemma.jinja", **flags)
    assert (first.record["config"]["template_tokens"], first.record["end_tokens"]) == ("<end_of_turn>", [258, 1])
    second = train(init_adapter=first.folder, **flags)
    assert second.record["data_fingerprint"] == first.record["data_fingerprint"]
    assert AutoTokenizer.from_pretrained(second.folder).chat_template == (FOLDER / "gemma.jinja").read_text()
    shutil.rmtree(first.folder)
    assert train(**flags | {"init_adapter": first.folder, "output_dir": second.folder, "max_steps": 2}).steps[1:]


def test_a_template_that_only_the_processor_has(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert Pretrained.open(Config(model_name=base)).tokenizer.chat_template == CHATML


def test_mistrals_tokenizer_gets_its_corrected_regex(tmp_path):
    """The wrong one parts 'The after its T. transformers fixes only a vocabulary this large."""
    words = ["a", "'", "T", "h", "e", "'T", "'Th", "'The", "he", *(f"w{number}" for number in range(100_000))]
    merges = [("'", "T"), ("'T", "h"), ("'Th", "e"), ("h", "e")]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(r"(?i:'t)|\w+"), "isolated")])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0").save_pretrained(base := tmp_path / "base")
    (base / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": "4.50.0"}))
    assert AutoTokenizer.from_pretrained(base).tokenize("'The") == ["'T", "he"]
    pretrained = Pretrained.open(Config(model_name=base), description_only=True)
    pretrained.shipped_tokenizer.save_pretrained(tmp_path / "saved")
    shutil.copytree(base, tmp_path / "merged", ignore=shutil.ignore_patterns("tokenizer*"))
    write_models_tokenizer(tmp_path / "merged", pretrained, None, [], trust_remote_code=False)
    for tokenizer in (
        pretrained.tokenizer,
        *(AutoTokenizer.from_pretrained(tmp_path / each) for each in ("saved", "merged")),
    ):
        assert tokenizer.tokenize("'The") == ["'The"]
