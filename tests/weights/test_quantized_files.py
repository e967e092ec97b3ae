"""FP8, MXFP4 and compressed-tensors files, against the dequantizing of transformers and of compressed-tensors."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from fsdpqlora import UserError
from fsdpqlora.weights.lazy import HeldTensor, read_full
from fsdpqlora.weights.quantized_files import group_quantized_tensors, grouped_keys
from fsdpqlora.weights.readers import list_tensors
from tests.parity.test_moe import merged, random_adapter, write_mixture
from tests.support import oracle, toys
from tests.support.oracle import SGD, assert_loss, assert_matches

FP8 = torch.float8_e4m3fn


def saved_again(base, tensors, **quantization):
    folder = shutil.copytree(base, base.with_name("small"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def in_fp8(base, block):
    tensors = load_file(base / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        weight = tensors[key].float()
        rows, columns = block or weight.shape
        blocks = weight.view(-1, rows, weight.shape[1] // columns, columns)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[key] = (blocks / scales).view_as(weight).to(FP8)
        tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0].contiguous() if block else scales.squeeze()
    return saved_again(base, tensors, quant_method="fp8", weight_block_size=block, activation_scheme="dynamic")


def in_mxfp4(base):
    torch.manual_seed(0)
    tensors = load_file(base / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(119, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return saved_again(base, tensors, quant_method="mxfp4", modules_to_not_convert=["lm_head"])


def by_transformers(folder):
    method = json.loads((folder / "config.json").read_text())["quantization_config"]
    settings = Mxfp4Config(dequantize=True)
    if method["quant_method"] == "fp8":
        settings = FineGrainedFP8Config(weight_block_size=method["weight_block_size"], dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=settings, attn_implementation="eager"
    )
    return model.float().to(toys.DEVICE)


@pytest.mark.gpu_check
@pytest.mark.parametrize(
    ("form", "flags"),
    [
        ("mxfp4", {}),
        ("fp8 by block", {}),
        ("fp8 by tensor", {}),
        ("mxfp4", {"train_type": "lora"}),
        pytest.param("mxfp4", {"kernels": "triton"}, id="mxfp4-triton"),
        pytest.param("fp8 by block", {"kernels": "triton"}, id="fp8-triton"),
    ],
    ids=str,
)
@pytest.mark.quick("fp8 by tensor-{}")
def test_one_step_and_its_merge(train, tmp_path, form, flags):
    base = write_mixture(tmp_path, "gpt_oss" if form == "mxfp4" else "qwen3_moe")
    small = in_mxfp4(base) if form == "mxfp4" else in_fp8(base, [32, 64] if "block" in form else None)
    start = random_adapter(tmp_path, base)
    rows = toys.token_rows([21, 3, 12, 9])
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    run = train(
        toys.TWO,
        model_name=small,
        init_adapter=start,
        dataset=data,
        eval_dataset=data,
        batch_size=4 // toys.TWO,
        **flags,
        **SGD,
    )

    def is_not_rounded_again(name):
        return "train_type" in flags or (form == "mxfp4" and "experts" in name)

    model = oracle.with_adapter(oracle.dequantized_model(by_transformers(small), unless=is_not_rounded_again), start)
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))
    assert_loss(merged(run, tmp_path), rows, run.evaluations[-1])
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    assert load_file(tmp_path / "merged/model.safetensors").keys() == load_file(base / "model.safetensors").keys()


@pytest.mark.parametrize(
    "scales", [torch.rand(2, 3, 2), torch.randint(120, 130, (2, 3, 2), dtype=torch.uint8)], ids=["float", "E8M0"]
)
def test_stacked_fp8_with_partial_blocks_in_any_span(scales):
    codes = torch.randn(2, 10, 7).to(FP8)
    stored = {"up_proj": codes, "up_proj_scale_inv": scales, "up_proj_activation_scale": torch.ones(())}
    settings = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    (source,) = group_quantized_tensors({key: HeldTensor(each) for key, each in stored.items()}, settings).values()
    factors = scales if scales.is_floating_point() else 2.0 ** (scales.float() - 127)
    expected = (codes.float() * torch.kron(factors, torch.ones(1, 4, 4))[:, :10, :7]).flatten()
    for span in (range(140), range(3, 5), range(61, 99)):
        assert source.read(span).equal(expected[span.start : span.stop])


def test_fp8_as_vllm_names_it_and_a_weight_that_only_sounds_like_a_scale():
    stored = {
        "a.weight": torch.ones(2, 2).to(FP8),
        "a.weight_scale": torch.tensor(3.0),
        "a.input_scale": torch.ones(()),
    }
    stored["altup.correct_output_scale"] = torch.ones(2)
    found = group_quantized_tensors({key: HeldTensor(each) for key, each in stored.items()}, {"quant_method": "fp8"})
    assert {key: read_full(source).sum() for key, source in found.items()} == {
        "a.weight": 12,
        "altup.correct_output_scale": 2,
    }


def test_the_card_of_an_fp8_base_loads_the_merged_model(train, tmp_path):
    run = train(model_name=in_fp8(toys.write_model(tmp_path / "base"), None), max_steps=1)
    card = (run.folder / "README.md").read_text()
    assert "once it is merged" in card and "BitsAndBytesConfig" not in card


def test_modelopts_files_are_refused_before_the_download(train, llama, tmp_path):
    (shutil.copytree(llama, tmp_path / "small") / "hf_quant_config.json").write_text("{}")
    with pytest.raises(UserError, match="MODELOPT"):
        train(model_name=tmp_path / "small")


def test_a_missing_or_misshapen_scale_is_refused(train, tmp_path):
    small = in_fp8(toys.write_model(tmp_path / "base", intermediate_size=64), [32, 64])
    tensors = load_file(small / "model.safetensors")
    key = "model.layers.1.mlp.up_proj.weight_scale_inv"
    save_file(tensors | {key: torch.ones(3, 5)}, small / "model.safetensors")
    with pytest.raises(UserError, match=r"up_proj.weight have the shape \(3, 5\)"):
        train(model_name=small)
    del tensors[key]
    save_file(tensors, small / "model.safetensors")
    with pytest.raises(UserError, match=r"up_proj.weight, but no scale"):
        train(model_name=small)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "W8A16", "NVFP4", "MXFP4A16"])
@pytest.mark.quick("W4A16")
def test_compressed_tensors(train, rows, rows_file, tmp_path, scheme):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    torch.manual_seed(0)
    model = oracle.plain_model(toys.write_model(tmp_path / "base", intermediate_size=256)).cpu()
    config = QuantizationConfig(config_groups={"all": preset_name_to_scheme(scheme, ["Linear"])}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("scale"):  # powers of two, which every type of scale holds
            parameter.data = (2.0 ** torch.randint(-7, -4, parameter.shape)).to(parameter.dtype)
        if name.endswith("global_scale"):
            parameter.data.fill_(2)
        if name.endswith("zero_point"):
            parameter.data = torch.zeros(parameter.shape).to(parameter.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    small = shutil.copytree(tmp_path / "base", tmp_path / "small")
    save_file(dict(model.state_dict()), small / "model.safetensors")
    compressor.update_config(small)
    compressor.decompress_model(model)
    expected = oracle.plain_model(tmp_path / "base")
    expected.load_state_dict({name: model.state_dict()[name] for name in expected.state_dict()})

    settings = json.loads((small / "config.json").read_text())["quantization_config"]
    stored = list_tensors([small / "model.safetensors"])
    sources = group_quantized_tensors(stored, settings)
    assert set(grouped_keys(list(stored), settings)) == sources.keys()
    torch.testing.assert_close(
        {name: read_full(source).float() for name, source in sources.items()}, dict(expected.cpu().state_dict())
    )
    run = train(model_name=small, eval_dataset=rows_file, max_steps=1)
    assert_loss(oracle.dequantized_model(expected.to(toys.DEVICE)), rows, run.evaluations[0])
