"""Layouts of published checkpoints that transformers' own tables do not read."""

import base64
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from fsdpqlora import Config, UserError
from fsdpqlora.model.cache.supply import stored_tensors
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.precision import precision_named
from fsdpqlora.model.spec import ModelSpec
from tests.model.test_loading import edit_weights
from tests.parity.test_moe import merged, write_mixture
from tests.support import hub, oracle, toys
from tests.weights.test_quantized_files import in_fp8, in_mxfp4


def one_by_one(base, family):
    """A copy that holds each expert as three linear layers, as quantizers rewrite them."""

    def split(tensors):
        for key in [key for key in tensors if re.search(r"experts\.\w+_proj(_bias)?$", key)]:
            module, _, name = key.rpartition(".")
            kind = "bias" if name.endswith("bias") else "weight"
            for index, values in enumerate(tensors.pop(key)):
                values = values.T if kind == "weight" and family != "gemma4_text" else values
                halves = (values[::2], values[1::2]) if family == "gpt_oss" else values.chunk(2)
                parts = dict(zip(("gate", "up"), halves, strict=True)) if "gate" in name else {"down": values}
                for half, part in parts.items():
                    tensors[f"{module}.{index}.{half}_proj.{kind}"] = part.clone(memory_format=torch.contiguous_format)

    folder = shutil.copytree(base, base.with_name("separate"))
    edit_weights(folder, split)
    assert any(".experts.4.up_proj" in key for key in load_file(folder / "model.safetensors"))
    return folder


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "llama4_text"])
@pytest.mark.slow
def test_experts_stored_one_by_one_train_and_merge_into_fused_ones(train, rows, rows_file, tmp_path, family):
    base = write_mixture(tmp_path, family)
    run = train(model_name=one_by_one(base, family), eval_dataset=rows_file, eval_samples=2, max_steps=1, lr=1e-2)
    oracle.assert_loss(oracle.dequantized_model(base), rows[:2], run.evaluations[0])
    oracle.assert_loss(merged(run, tmp_path), rows[:2], run.evaluations[-1])


def test_a_missing_expert_is_refused(train, tmp_path):
    folder = one_by_one(write_mixture(tmp_path, "gemma4_text"), "gemma4_text")
    edit_weights(folder, lambda tensors: tensors.pop("model.layers.1.experts.3.up_proj.weight"))
    with pytest.raises(UserError, match=r"do not make up model\.layers\.1\.experts\.gate_up_proj"):
        train(model_name=folder)


def from_the_hub(folder, tmp_path):
    """Gives the model an index and fetches it. Returns any error, and whether the weights were downloaded."""
    weights = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(weights), weights.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with hub.serve(folder) as (address, downloaded), hub.client_of(address, tmp_path / "cache"):
        config = Config(model_name="org/toy", tokenizer_name=str(folder))
        try:
            stored_tensors(ModelSpec(config, Pretrained.open(config), None, precision_named("fp32")))
        except UserError as error:
            return str(error), weights.name in downloaded
    return None, weights.name in downloaded


def test_names_without_a_place_are_refused_before_the_download(tmp_path):
    def as_unsloth_has_it(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            tensors |= {f"{key}s.{index}.weight": each.T.contiguous() for index, each in enumerate(tensors.pop(key))}
        for key in [key for key in tensors if ".router." in key]:
            tensors[key.replace(".router.", ".router.linear.")] = tensors.pop(key)

    base = write_mixture(tmp_path, "gpt_oss")
    edit_weights(base, as_unsloth_has_it)
    error, downloaded = from_the_hub(base, tmp_path)
    assert re.search(r"hold model\.layers\.0\.mlp\.experts\.down_projs\.0\.weight.*no place.*made from", error)
    assert not downloaded


def test_a_missing_name_is_refused_before_the_download(tmp_path):
    base = toys.write_model(tmp_path / "base")
    edit_weights(base, lambda tensors: tensors.pop("model.norm.weight"))
    error, downloaded = from_the_hub(base, tmp_path)
    assert ("lack model.norm.weight" in error, downloaded) == (True, False)


def in_4_bits(base):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(base, quantization_config=settings).save_pretrained(base.with_name("small"))
    toys.byte_tokenizer().save_pretrained(base.with_name("small"))
    return base.with_name("small")


READABLE = {
    "separate experts in FP8": lambda path: in_fp8(one_by_one(write_mixture(path, "gemma4_text"), "gemma4_text"), None),
    "experts that the tables join": lambda path: write_mixture(path, "mixtral"),
    "MXFP4": lambda path: in_mxfp4(write_mixture(path, "gpt_oss")),
    "bitsandbytes, tied": lambda path: in_4_bits(toys.write_model(path / "base", tie_word_embeddings=True)),
}


@pytest.mark.parametrize("case", READABLE)
def test_the_index_of_readable_files_passes(tmp_path, case):
    assert from_the_hub(READABLE[case](tmp_path), tmp_path) == (None, True)


def test_a_model_with_only_tekken_json_needs_a_tokenizer_name(train, llama, tmp_path):
    base = toys.write_model(tmp_path / "base", "mistral")
    for path in base.glob("tokenizer*"):
        path.unlink()
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_vocab_size": 259, "default_num_special_tokens": 3, "version": "v13"},
        "vocab": [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])],
    }
    (base / "tekken.json").write_text(json.dumps(tekken))
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"text": "Hi"}])
    with pytest.raises(UserError, match=r"tekken\.json.*--tokenizer_name"):
        train(model_name=base, dataset=data)
    assert train(model_name=base, dataset=data, tokenizer_name=llama).record["status"] == "finished"
