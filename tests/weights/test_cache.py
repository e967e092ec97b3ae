"""A run from the weight cache has the bits of a run from the model's files, and damage never reaches a run."""

import gc
import os
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.cli import main
from fsdpqlora.model.cache.fill import FillOrder
from fsdpqlora.weights.cache.file import BLOCK_BYTES, CacheFile, CacheFileWriter, DamagedFile
from fsdpqlora.weights.readers import SafeTensor
from tests.parity.test_families import FLAT
from tests.parity.test_moe import write_mixture
from tests.support import toys
from tests.weights.test_model_files import save_in_4_bits
from tests.weights.test_published_layouts import READABLE

TWO_STEPS = {"max_steps": 2, "rows_per_step": 6, "lr": 1e-2, "check_divergence": False}


def without_reading_the_files(config):
    with patch.object(SafeTensor, "read", side_effect=AssertionError("a file of the model was read")):
        return fsdpqlora.train(config)


def result_of(folder):
    (path,) = folder.glob("*.safetensors")
    return load_file(path)


def assert_same_bits(one, other):
    assert [step["loss"] for step in one.steps] == [step["loss"] for step in other.steps]
    torch.testing.assert_close(result_of(one.folder), result_of(other.folder), rtol=0, atol=0)
    facts = ("model_fingerprint", "unquantized_linears", "quantized_experts")
    assert [one.record[name] for name in facts] == [other.record[name] for name in facts]


def in_4_bits(family, **settings):
    def write(path):
        base = toys.write_model(path / "base", family, **FLAT.get(family, {}))
        return save_in_4_bits(base, path / "small", **settings)

    return write


MODELS = {
    "llama": lambda path: toys.write_model(path / "base", shard_size="200KB"),
    "transposed and tied": lambda path: toys.write_model(path / "base", "gpt2", **FLAT["gpt2"]),
    "a vision tower": lambda path: toys.write_model(path / "base", "gemma3", **FLAT["gemma3"]),
    "layers that stay in 16 bits": lambda path: write_mixture(path, "qwen3_5_moe_text"),
    "a layer that bitsandbytes skipped": in_4_bits("llama", llm_int8_skip_modules=["model.layers.1", "lm_head"]),
    "bitsandbytes, transposed": in_4_bits("gpt2"),
    "bitsandbytes, with experts": in_4_bits("qwen3_moe"),
    **READABLE,
}


@pytest.mark.gpu_check
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        *(pytest.param(model, {}, id=model) for model in MODELS),
        pytest.param("llama", {"train_type": "hqq_dora", "n_bits": 3}, id="hqq"),
        pytest.param("llama", {"double_quant": False, "precision": "bf16", "add_tokens": "<x>"}, id="bf16"),
        pytest.param("llama", {"train_type": "bnb_llama_pro"}, id="llama_pro"),
    ],
)
@pytest.mark.quick("llama", "MXFP4")
def test_runs_and_merges_have_the_same_bits(train, tmp_path, weight_cache, model, flags):
    flags = {"model_name": MODELS[model](tmp_path)} | TWO_STEPS | flags
    from_files = train(toys.TWO, weight_cache=False, **flags)
    assert not weight_cache.exists()
    assert "Quantizing the model into" in train(1, weight_cache=True, **flags | {"max_steps": 1}).output
    needs_originals = "llama_pro" in flags.get("train_type", "")
    cached = train(toys.TWO, fsdpqlora.train if needs_originals else without_reading_the_files, **flags)
    assert "Using the weight cache" in cached.output
    assert_same_bits(cached, from_files)
    for run in (from_files, cached):
        assert main(["merge", str(run.folder), f"--device={toys.DEVICE}"]) == 0
    merges = (result_of(run.folder.with_name(f"{run.folder.name}-merged")) for run in (from_files, cached))
    torch.testing.assert_close(*merges, rtol=0, atol=0)
    assert len(list(weight_cache.iterdir())) == 1


@pytest.mark.slow
def test_random_weights_too(train, tmp_path, weight_cache):
    flags = {"model_name": write_mixture(tmp_path, "qwen3_moe"), "random_weights": True}
    assert_same_bits(*(train(weight_cache=each, **flags, **TWO_STEPS) for each in (False, True)))


@pytest.mark.slow
def test_other_settings_get_other_entries(train, weight_cache):
    same = [{}, {"lora_rank": 2}, {"train_type": "bnb_dora"}, {"precision": "bf16"}, {"seed": 1}]
    others = [{"double_quant": False}, {"train_type": "hqq_lora"}, {"train_type": "hqq_lora", "n_bits": 2}]
    for flags in (*same, *others):
        train(weight_cache=True, max_steps=1, **flags)
    assert len(list(weight_cache.iterdir())) == 1 + len(others)


def test_a_file_that_changes_behind_its_date_replaces_its_entry(train, tmp_path, weight_cache):
    path = toys.write_model(tmp_path / "base") / "model.safetensors"
    flags = {"model_name": path.parent} | TWO_STEPS
    train(weight_cache=True, **flags)
    (earlier,) = weight_cache.iterdir()
    status, tensors = path.stat(), load_file(path)
    tensors["model.layers.1.mlp.up_proj.weight"][0] += 1
    save_file(tensors, path, {"format": "pt"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_same_bits(train(weight_cache=True, through=after_collecting, **flags), train(weight_cache=False, **flags))
    assert not earlier.exists()


def after_collecting(config):
    """The ranks outlive a run, whose model holds its entry until it is collected."""
    gc.collect()
    return fsdpqlora.train(config)


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "codes": lambda path: flip(path, 5000),
    "header": lambda path: flip(path, -40),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "another layer's": lambda path: shutil.copyfile(path.with_name("model.layers.0.weights"), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.quick("codes")
def test_a_damaged_file_is_made_again(train, weight_cache, damage):
    first = train(weight_cache=True, **TWO_STEPS)
    (path,) = weight_cache.glob("*/model.layers.1.weights")
    intact, other = path.read_bytes(), path.with_name("model.layers.0.weights").stat()
    DAMAGE[damage](path)
    again = train(**TWO_STEPS)
    assert "model.layers.1 is damaged, and is made again" in again.output
    assert_same_bits(again, first)
    assert path.read_bytes() == intact
    assert path.with_name("model.layers.0.weights").stat().st_mtime_ns == other.st_mtime_ns


def test_a_flipped_bit_anywhere_in_a_file_is_found(tmp_path):
    path, values = tmp_path / "file", torch.randn(BLOCK_BYTES // 2 + 3)
    with path.open("wb") as file:
        writer = CacheFileWriter(file)
        places = [
            writer.add([3], [torch.ones(3, dtype=torch.bfloat16)]),
            writer.add(values.shape, values.split(99_999)),
        ]
        writer.finish({})
    assert CacheFile(path).tensor(places[1]).read(range(7, len(values))).equal(values[7:])
    size = path.stat().st_size
    for offset in (
        0,
        100,
        BLOCK_BYTES - 1,
        BLOCK_BYTES,
        *range(size - 4200, size - 120, 1000),
        *range(size - 120, size),
    ):
        flip(path, offset)
        with pytest.raises(DamagedFile):
            CacheFile(path).verify()
        flip(path, offset)
    CacheFile(path).verify()


def test_scattered_layers_are_filled_in_an_order_that_needs_few_files():
    """As in Qwen3.5's files: the experts' two projections far apart, and all small tensors in the last file."""
    index = {f"layers.{layer}.up": f"{layer * 7 % 20 // 2:02}" for layer in range(20)}
    index |= {f"layers.{layer}.down": f"{10 + layer * 7 % 20 // 2}" for layer in range(20)}
    index |= {f"layers.{layer}.norm": "20" for layer in range(20)}
    assert FillOrder(index, written=set()).peak_bytes(dict.fromkeys(index.values(), 1)) == 4


def test_the_flags_that_contradict_it():
    for flags in ({"train_type": "lora", "weight_cache": True}, {"weight_cache": False, "disk_layers": 1}):
        with pytest.raises(UserError, match=f"--{list(flags)[1]}"):
            fsdpqlora.Config(**flags)
