"""Models' files as people have them."""

import json
import os
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.model.quantization import hqq
from fsdpqlora.weights import lazy, writer
from fsdpqlora.weights.readers import list_tensors
from tests.parity.test_families import FLAT
from tests.support import oracle, toys
from tests.support.oracle import SGD, assert_loss, assert_matches


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def save_in_4_bits(base, folder, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map=toys.DEVICE)
    model.save_pretrained(folder, max_shard_size="100KB")
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "kind", "double_quant", "storage", "skipped"),
    [
        ("llama", "nf4", True, "bfloat16", ()),
        ("llama", "fp4", False, "uint8", ()),
        ("llama", "nf4", False, "float32", ("model.layers.1.mlp",)),
        ("qwen3_moe", "nf4", True, "uint8", ()),  # whose experts transformers leaves in 16 bits
        ("gpt2", "fp4", True, "float16", ()),
    ],
)
@pytest.mark.quick("llama-nf4-True-bfloat16-skipped0")
def test_already_quantized(train, rows, tmp_path, family, kind, double_quant, storage, skipped):
    base = toys.write_model(tmp_path / "base", family, **FLAT.get(family, {}))
    settings = {
        "bnb_4bit_quant_type": kind,
        "bnb_4bit_use_double_quant": double_quant,
        "bnb_4bit_quant_storage": storage,
    }
    small = save_in_4_bits(base, tmp_path / "small", llm_int8_skip_modules=["lm_head", *skipped], **settings)
    start = oracle.write_random_adapter(tmp_path / "start", base, use_dora=bool(skipped))
    run = train(
        3, model_name=small, train_type="bnb_dora" if skipped else "qlora", init_adapter=start, batch_size=4, **SGD
    )
    through = partial(oracle.through_nf4, double_quant=double_quant, kind=kind)
    model = oracle.with_adapter(
        oracle.dequantized_model(base, through=through, unless=lambda name: name.startswith(skipped)), start
    )
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))


@pytest.mark.slow
def test_already_quantized_experts_and_llama_pro(train, rows, rows_file, tmp_path):
    base = toys.write_model(tmp_path / "base", "mixtral", **FLAT["mixtral"])
    small = shutil.copytree(base, tmp_path / "small")
    tensors = load_file(base / "model.safetensors")
    for key in [key for key in tensors if "experts" in key or "_proj" in key]:
        tensors[key], state = quantize_4bit(tensors[key].to(toys.DEVICE), quant_type="nf4", compress_statistics=True)
        tensors |= {f"{key}.{name}": value for name, value in state.as_dict(packed=True).items()}
    save_file(tensors, small / "model.safetensors")
    edit_config(small, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    run = train(toys.TWO, model_name=small, train_type="bnb_llama_pro", eval_dataset=rows_file, max_steps=1, lr=0)
    model = oracle.dequantized_model(base)
    assert_loss(model, rows, run.evaluations[0])
    copy = load_file(run.folder / "llama_pro_blocks.safetensors")["model.layers.2.mlp.experts.gate_up_proj"]
    torch.testing.assert_close(copy, model.model.layers[1].mlp.experts.gate_up_proj.cpu())
    with pytest.raises(UserError, match="already quantized by bitsandbytes, so --train_type hqq_lora"):
        train(model_name=small, train_type="hqq_lora")


@pytest.mark.parametrize("form", ["one file", "sharded"])
@pytest.mark.slow
def test_bin_files(train, rows, rows_file, tmp_path, form):
    base = toys.write_model(tmp_path / "base")
    expected = oracle.mean_loss(oracle.dequantized_model(base), rows).item()
    tensors = load_file(base / "model.safetensors")
    files = {
        key: f"part{index % 2}.bin" if form == "sharded" else "pytorch_model.bin" for index, key in enumerate(tensors)
    }
    for file in set(files.values()):
        part = {key: tensors[key] for key in tensors if files[key] == file}
        torch.save(part, base / file)
    if form == "sharded":
        (base / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (base / "model.safetensors").unlink()
    assert train(toys.TWO, model_name=base, eval_dataset=rows_file, max_steps=1).evaluations[0] == pytest.approx(
        expected, rel=1e-5
    )


def test_a_bin_file_from_before_torch_1_6_is_refused_with_its_fix(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match=r"before 1\.6.*save_pretrained"):
        list_tensors([tmp_path / "old.bin"])


def test_code_in_a_bin_file_is_not_run(train, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    base = toys.write_model(tmp_path / "base")
    (base / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, base / "pytorch_model.bin")
    with pytest.raises(UserError, match="holds code"):
        train(model_name=base)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "gptq"}, "GPTQ"),
        ({"quant_method": "awq"}, "AWQ"),
        ({"quant_method": "modelopt"}, "MODELOPT"),
        ({"quant_method": "compressed-tensors", "config_groups": {"all": {"format": "marlin-24"}}}, "marlin-24"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "8 bits"),
    ],
)
def test_other_quantizations_are_refused_by_name(train, llama, tmp_path, quantization, name):
    edit_config(shutil.copytree(llama, tmp_path / "model"), quantization_config=quantization)
    with pytest.raises(UserError, match=f"{name}.*the model that it was made from"):
        train(model_name=tmp_path / "model")


def test_gguf_and_bare_fp8_are_refused_by_name(train, tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for name in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(UserError, match=r"GGUF.*the model that it was made from"):
            train(model_name=name)
    with pytest.raises(UserError, match="holds FP8"):
        train(model_name=toys.write_model(tmp_path / "fp8", dtype=torch.float8_e4m3fn))


def test_a_tokenizer_from_elsewhere(train, llama, tmp_path):
    base = toys.write_model(tmp_path / "base")
    for path in base.glob("tokenizer*"):
        path.unlink()
    run = train(model_name=base, tokenizer_name=llama, max_steps=1)
    assert AutoTokenizer.from_pretrained(run.folder).eos_token == "</s>"


def train_in_small_parts(config):
    with (
        patch.object(writer, "MAX_SHARD_BYTES", 200_000),
        patch.object(hqq, "SOLVER_CHUNK_NUMEL", 2**13),
        patch.object(lazy, "CHUNK_VALUES", 2**12),
    ):
        return fsdpqlora.train(config)


def test_a_large_model_is_saved_in_several_files(ranks, llama, rows_file, tmp_path):
    flags = {"model_name": llama, "dataset": rows_file, "output_dir": tmp_path, "device": toys.DEVICE}
    ranks.call(toys.TWO, train_in_small_parts, fsdpqlora.Config(train_type="full", lr=0, max_steps=1, **flags))
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert (tmp_path / "generation_config.json").exists()
    torch.testing.assert_close(oracle.plain_model(tmp_path).state_dict(), oracle.plain_model(llama).state_dict())


@pytest.mark.slow
def test_hqq_solves_a_large_tensor_in_parts(ranks, llama, rows, rows_file, tmp_path):
    flags = {"model_name": llama, "dataset": rows_file, "output_dir": tmp_path, "device": toys.DEVICE}
    config = fsdpqlora.Config(train_type="hqq_lora", precision="fp32", eval_dataset=rows_file, max_steps=1, **flags)
    ranks.call(toys.TWO, train_in_small_parts, config)

    def in_parts(weight):
        return torch.cat([oracle.through_hqq(part) for part in weight.view(-1, 64).split(2**7)]).view_as(weight)

    assert_loss(
        oracle.dequantized_model(llama, through=in_parts),
        rows,
        toys.read_jsonl(tmp_path / "metrics.jsonl")[0]["eval_loss"],
    )
