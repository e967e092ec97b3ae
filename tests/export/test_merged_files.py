"""`merge` changes only what training changed. scripts/checks/check_merge.py tries the result in other programs."""

import io
import json
import shutil

import pytest
import sentencepiece
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen3_5Config

from fsdpqlora.cli import main
from fsdpqlora.weights.bnb_checkpoint import BnbSettings
from scripts.support.random_model import byte_tokenizer
from tests.support import oracle, toys
from tests.support.templates import FOLDER

SMALL = {"lora_rank": 2, "max_steps": 1, "lr": 1e-2}


def merge(run, tmp_path, *flags):
    assert main(["merge", str(run.folder), f"--output_dir={tmp_path}/merged", "--device=cpu", *flags]) == 0
    return tmp_path / "merged"


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def as_llama_2(tmp_path):
    """With only SentencePiece's model as its tokenizer, and a config as transformers 4 wrote it."""
    base = toys.write_model(tmp_path / "base", vocab_size=300, bos_token_id=1, eos_token_id=2)
    (base / "tokenizer.json").unlink()
    lines = [f"the tide at port {number} is high, and the wind is low" for number in range(99)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    (base / "tokenizer.model").write_bytes(model.getvalue())
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (base / "special_tokens_map.json").write_text(json.dumps(specials))
    (base / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **specials}))
    config = {
        key: value for key, value in read(base / "config.json").items() if key not in ("rope_parameters", "dtype")
    }
    (base / "config.json").write_text(json.dumps(config | {"rope_theta": 1e5, "torch_dtype": "bfloat16"}))
    return base


@pytest.mark.parametrize("flags", [SMALL, {"train_type": "full", "max_steps": 1}], ids=str)
def test_the_tokenizer_and_the_config_are_the_bases_own(train, as_llama_2, tmp_path, flags):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"text": "the tide is high"}])
    merged = merge(train(model_name=as_llama_2, dataset=data, **flags), tmp_path)
    for name in ("tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"):
        assert (merged / name).read_bytes() == (as_llama_2 / name).read_bytes()
    assert not (merged / "tokenizer.json").exists()
    assert read(merged / "config.json") == read(as_llama_2 / "config.json") | {"torch_dtype": "float32"}


@pytest.mark.parametrize("kind", ["sentencepiece", "tokenizers"])
def test_a_borrowed_templates_end_is_the_end_token_in_every_file(train, as_llama_2, llama, tmp_path, kind):
    base, chat = as_llama_2 if kind == "sentencepiece" else llama, [["the tide", "is high"]]
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"conversation": chat}])
    run = train(model_name=base, dataset=data, chat_template=FOLDER / "gemma.jinja", **SMALL)
    merged, end = merge(run, tmp_path), read(base / "config.json")["vocab_size"]
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (run.folder, merged))
    assert (theirs.eos_token, theirs.eos_token_id) == ("<end_of_turn>", end)
    assert read(merged / "config.json").items() >= {"eos_token_id": end, "vocab_size": end + 1}.items()
    assert read(merged / "generation_config.json")["eos_token_id"] == [end, ours.eos_token_id]
    messages = [{"role": "user", "content": "the tide"}, {"role": "assistant", "content": "is high"}]
    assert theirs.apply_chat_template(messages)["input_ids"] == ours.apply_chat_template(messages)["input_ids"]


def test_another_end_token(train, tmp_path):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])
    run = train(dataset=data, add_tokens="<end>", eos_token="<end>", **SMALL)
    assert "target  'b<end>'" in run.output
    assert AutoTokenizer.from_pretrained(merge(run, tmp_path)).eos_token == "<end>"


@pytest.fixture
def qwen3_5(tmp_path):
    text = toys.SIZES | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    text |= {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    }
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(Qwen3_5Config(text_config=text, vision_config=vision))
    model.save_pretrained(base := tmp_path / "base")
    draft = {"mtp.fc.weight": torch.randn(4, 4), "mtp.layers.0.mlp.up_proj.weight": torch.randn(4, 4)}
    save_file(load_file(base / "model.safetensors") | draft, base / "model.safetensors", {"format": "pt"})
    byte_tokenizer().save_pretrained(base)
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        (base / name).write_text('{"patch_size":16}')
    return base


@pytest.mark.parametrize("flags", [{"train_type": "lora", **SMALL}, {"train_type": "full", "max_steps": 1}], ids=str)
@pytest.mark.slow
def test_a_vision_language_base_comes_back_whole(train, qwen3_5, rows, rows_file, tmp_path, flags):
    run = train(model_name=qwen3_5, eval_dataset=rows_file, **flags)
    merged = merge(run, tmp_path)
    before, after = (load_file(folder / "model.safetensors") for folder in (qwen3_5, merged))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert before.keys() == after.keys() and changed
    assert not [name for name in changed if "visual" in name or "mtp" in name]
    assert read(merged / "config.json") == read(qwen3_5 / "config.json")
    assert (merged / "video_preprocessor_config.json").read_text() == '{"patch_size":16}'
    models = [AutoModelForImageTextToText.from_pretrained(merged)]
    if flags["train_type"] == "lora":
        models.append(PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(qwen3_5), run.folder))
        assert "AutoModelForImageTextToText.from_pretrained" in (run.folder / "README.md").read_text()
        further = train(model_name=qwen3_5, eval_dataset=rows_file, init_adapter=run.folder, **flags)
        assert further.evaluations[0] == pytest.approx(run.evaluations[-1], rel=1e-5)
    assert run.evaluations[-1] != pytest.approx(run.evaluations[0], rel=1e-4)
    for model in models:
        oracle.assert_loss(model.to(toys.DEVICE).eval(), rows, run.evaluations[-1])


@pytest.mark.slow
def test_new_layers_go_before_a_draft_head_that_is_stored_as_a_layer(train, tmp_path):
    base = toys.write_model(
        tmp_path / "base",
        "glm4_moe",
        n_routed_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=64,
        num_hidden_layers=46,
        hidden_size=16,
        intermediate_size=16,
        head_dim=8,
        first_k_dense_replace=47,
    )
    draft = torch.randn(4, 4)
    save_file(
        load_file(base / "model.safetensors") | {"model.layers.46.eh_proj.weight": draft}, base / "model.safetensors"
    )
    run = train(model_name=base, train_type="bnb_llama_pro", expansion_rate=0.01, max_steps=1)
    tensors = load_file(merge(run, tmp_path) / "model.safetensors")
    assert tensors["model.layers.47.eh_proj.weight"].equal(draft) and "model.layers.46.mlp.up_proj.weight" in tensors


def test_a_tokenizer_from_elsewhere_is_copied_from_there(train, llama, tmp_path):
    other = shutil.copytree(llama, tmp_path / "other")
    (other / "tokenizer_config.json").write_text(
        json.dumps(read(other / "tokenizer_config.json") | {"model_max_length": 77})
    )
    merged = merge(train(tokenizer_name=other, **SMALL), tmp_path)
    assert (merged / "tokenizer_config.json").read_bytes() == (other / "tokenizer_config.json").read_bytes()


@pytest.mark.parametrize("skipped", ["language_model.model.layers.1.mlp", "model.language_model.layers.1.mlp"])
@pytest.mark.parametrize("prefix", ["model", "model.language_model"])
def test_layers_that_a_4_bit_file_skips_are_known_by_their_older_names(skipped, prefix):
    packing = BnbSettings(True, (skipped, "vision_tower.encoder.layers.0.mlp"))
    assert [packing.covers(f"{prefix}.layers.{index}.mlp.up_proj") for index in (0, 1, 11)] == [True, False, True]
