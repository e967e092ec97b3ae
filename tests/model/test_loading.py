import json
import shlex
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from safetensors.torch import load_file, save_file

import fsdpqlora
from fsdpqlora import Config, UserError
from fsdpqlora.distributed.dtensor import full_tensor, local_tensor
from fsdpqlora.distributed.rendezvous import join_world
from fsdpqlora.engine import set_up_job
from fsdpqlora.kernels.dispatch import TORCH_KERNELS
from fsdpqlora.model import load
from fsdpqlora.model.build import assemble_from_files, parallelize_and_load
from fsdpqlora.model.cache.supply import stored_tensors
from fsdpqlora.model.parallel.memory_policy import MemoryPolicy
from fsdpqlora.weights import lazy
from fsdpqlora.weights.readers import SafeTensor
from tests.support import oracle, toys
from tests.support.patches import spy
from tests.support.toys import ONE_STEP


@pytest.fixture
def model(tmp_path):
    return toys.write_model(tmp_path / "model")


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def load_in_small_pieces(config):
    """One layer's stored bytes, how many of its values this rank read, and how many words it holds."""
    with (
        join_world(config) as world,
        patch.object(lazy, "CHUNK_VALUES", 640),
        patch.object(SafeTensor, "read", autospec=True, side_effect=SafeTensor.read) as read,
    ):
        spec = set_up_job(config, world).spec
        model = assemble_from_files(spec, stored_tensors(spec), TORCH_KERNELS, world)
        parallelize_and_load(model, MemoryPolicy(), world)
        target = next(target for target in model.load_targets if target.name == "model.layers.1.mlp.down_proj.codes")
        stored = [
            full_tensor(part).view(torch.uint8).flatten().tolist()
            for part in (target.module.codes, target.module.scales)
        ]
        values_read = sum(len(call.args[1]) for call in read.call_args_list if call.args[0] == target.source)
        return *stored, values_read, local_tensor(target.module.codes).numel()


@pytest.mark.parametrize("double_quant", [False, True])
@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.gpu_check
def test_each_rank_reads_its_part_and_the_codes_are_those_of_the_whole(ranks, model, world_size, double_quant):
    config = Config(model_name=model, dataset="dummy", device=toys.DEVICE, double_quant=double_quant)
    results = ranks.call(world_size, load_in_small_pieces, config)
    weight = load_file(model / "model.safetensors")["model.layers.1.mlp.down_proj.weight"].to(toys.DEVICE)
    expected, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=double_quant)
    for codes, scales, values_read, words_held in results:
        assert codes == expected.flatten().tolist()
        assert scales == state.absmax.view(torch.uint8).tolist()
        assert values_read == words_held * 8 < weight.numel() / world_size + 64


@pytest.mark.parametrize("precision", ["fp32", "bf16_buffers_autocast"])
@pytest.mark.gpu_check
@pytest.mark.quick("fp32")
def test_codes_that_spell_a_nan_survive_fsdp(train, model, rows, rows_file, precision):
    def fill(tensors):
        # Every code is 15 but each word's first, which varies the NaN's payload.
        weight = tensors["model.layers.0.self_attn.v_proj.weight"]
        weight.fill_(0.05).view(-1, 8)[:, 0].uniform_(-0.05, 0.05)
        assert quantize_4bit(weight, quant_type="nf4")[0].flatten().view(torch.float32).isnan().all()

    if toys.DEVICE == "cuda" and precision != "fp32" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    edit_weights(model, fill)
    run = train(
        toys.TWO, model_name=model, eval_dataset=rows_file, max_steps=1, precision=precision, use_cpu_offload=True
    )
    expected = oracle.mean_loss(oracle.dequantized_model(model), rows).item()
    assert run.evaluations[0] == pytest.approx(expected, rel=1e-5 if precision == "fp32" else 5e-3)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"), "lack model.layers.1.mlp.up_proj.weight"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lack lm_head.weight"),
        (lambda tensors: tensors.update({"model.layers.2.x": torch.ones(1)}), "hold model.layers.2.x"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"norm.weight.*\(3,\), not \(128,\)"),
    ],
    ids=["missing", "missing head", "unexpected", "misshapen"],
)
def test_wrong_tensors_are_refused_by_name(train, model, tmp_path, edit, message):
    edit_weights(model, edit)
    with pytest.raises(UserError, match=message):
        train(2, model_name=model, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_tied_weight_under_either_name_and_old_rotary_tensors(train, tmp_path, rows, rows_file):
    model = toys.write_model(tmp_path / "tied", tie_word_embeddings=True)
    expected = oracle.mean_loss(oracle.dequantized_model(model), rows).item()

    def as_an_old_file(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)

    edit_weights(model, as_an_old_file)
    assert train(model_name=model, eval_dataset=rows_file, max_steps=1).evaluations[0] == pytest.approx(expected)


def test_tied_weights_that_differ_in_the_file(train, tmp_path):
    model = toys.write_model(tmp_path / "tied", tie_word_embeddings=True)
    edit_weights(model, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] * 2}))
    with pytest.raises(UserError, match="Set tie_word_embeddings to false"):
        train(model_name=model)


def test_a_cut_off_weight_file(train, model):
    path = model / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged or incomplete"):
        train(model_name=model)


def test_a_model_without_a_tokenizer(train, model):
    for path in model.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        train(model_name=model)


def test_code_in_the_model_folder_runs_only_when_trusted(train, model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    (model / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n\nclass OwnTokenizer(PreTrainedTokenizerFast):\n    pass\n"
    )
    path = model / "tokenizer_config.json"
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    with pytest.raises(UserError, match="--trust_remote_code"):
        train(model_name=model)
    run = train(model_name=model, trust_remote_code=True, max_steps=1)
    assert "OwnTokenizer" in (run.folder / "tokenizer_config.json").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modules_to_save": ["lm_head"]}, "modules_to_save and holds lm_head.*Merge it"),
        ({"alpha_pattern": {"q_proj": 3}}, "alpha_pattern.*Merge it"),
        ({"init_lora_weights": "pissa"}, "pissa.*Merge it"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.*Merge it"),
        ({"lora_bias": True}, "lora_B.bias.*Merge it"),
        ({"use_dora": True}, "is a DoRA adapter"),
    ],
)
def test_a_starting_adapter_that_is_not_plain_lora(train, llama, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train(init_adapter=oracle.write_random_adapter(tmp_path / "start", llama, **settings))


def test_an_adapter_on_a_router_must_be_merged(train, tmp_path):
    base = toys.write_model(tmp_path / "base", "qwen3_moe", **toys.EXPERTS)
    start = oracle.write_random_adapter(tmp_path / "start", base, target_parameters=["mlp.gate.weight"])
    with pytest.raises(UserError, match=r"adapts model\.layers\.0\.mlp\.gate.*Merge it"):
        train(model_name=base, init_adapter=start)


@pytest.mark.slow
def test_the_printed_merge_gives_a_model_to_train_on(train, rows, rows_file, tmp_path):
    base = toys.write_model(tmp_path / "base", dtype=torch.float32, tie_word_embeddings=True)
    start = tmp_path / "an adapter's folder"
    oracle.write_random_adapter(start, base, rank_pattern={"q_proj": 2}, modules_to_save=["lm_head"])
    weights = oracle.read_adapter(start)
    weights["base_model.model.lm_head.weight"] *= 1.5
    save_file(weights, start / "adapter_model.safetensors")
    with pytest.raises(UserError, match="rank_pattern") as error:
        train(model_name=base, init_adapter=start)
    _, *arguments = shlex.split(error.value.fix.partition("To merge: ")[2])
    subprocess.run([sys.executable, *arguments], check=True)
    run = train(model_name=arguments[-1], train_type="lora", eval_dataset=rows_file, max_steps=1)
    oracle.assert_loss(oracle.with_adapter(oracle.plain_model(base), start), rows, run.evaluations[0])


def test_a_starting_adapter_of_another_model_or_without_weights(train, adapter, tmp_path):
    with pytest.raises(UserError, match="trained on this model"):
        train(model_name=toys.write_model(tmp_path / "other", intermediate_size=64), init_adapter=adapter)
    shutil.copy(adapter / "adapter_config.json", tmp_path)
    with pytest.raises(UserError, match=r"has no adapter_model\.safetensors"):
        train(init_adapter=tmp_path)


def watching_the_readers(config):
    with spy(load, "_read_ahead") as read_ahead:
        record = fsdpqlora.train(config)
    return record | {"readers": (read_ahead.call_args.args[0]._max_workers, read_ahead.call_args.kwargs["depth"])}


def test_reader_threads_and_how_far_they_read_ahead(train):
    lean, eager = (
        train(1, watching_the_readers, loading_workers=3, low_memory=low, **ONE_STEP).record["readers"]
        for low in (True, False)
    )
    assert lean[0] == eager[0] == 3
    assert lean[1] < eager[1]
