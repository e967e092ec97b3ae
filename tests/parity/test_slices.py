"""`--slice_tokens` changes no result. The rows have up to 120 tokens, so slices end inside documents."""

from dataclasses import replace
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.kernels.dispatch import TORCH_KERNELS
from tests.parity.test_families import FLAT
from tests.support import oracle, toys
from tests.support.flash_attention import flash_attention_on_the_cpu

RECOMPUTE = {"use_gradient_checkpointing": True}
DROPOUT = {"lora_dropout": 0.3, "lora_rank": 4, "lr": 1.0}


@pytest.mark.parametrize(
    ("family", "world_size", "flags"),
    [
        ("llama", toys.TWO, DROPOUT | RECOMPUTE),
        ("llama", 1, DROPOUT | RECOMPUTE | {"reentrant_checkpointing": True, "use_cpu_offload": True}),
        ("llama", 3, DROPOUT | {"use_gradient_checkpointing": False, "use_activation_cpu_offload": True}),
        ("gemma2", 1, DROPOUT | RECOMPUTE),  # whose norms stay whole
        ("llama", 1, DROPOUT | {"train_type": "hqq_dora"}),  # which needs down_proj's output
        ("llama", 1, DROPOUT | {"lora_target_modules": "default"}),
        ("qwen3", toys.TWO, {"train_type": "full", "lr": 0.05} | RECOMPUTE),
        ("llama", toys.TWO, {"train_type": "bnb_llama_pro", "lr": 0.05}),
        ("llama", 1, DROPOUT | {"precision": "fp16_autocast"}),
    ],
    ids=str,
)
@pytest.mark.quick("llama-2-{'lora_dropout': 0.3, 'lora_rank': 4, 'lr': 1.0, 'use_gradient_checkpointing': True}")
@pytest.mark.gpu_check
def test_two_steps_are_those_without_slices(train, rows_file, tmp_path, family, world_size, flags):
    base = toys.write_model(tmp_path / "base", family, **FLAT.get(family, {}))
    flags = flags | {"model_name": base, "optimizer": "sgd", "rows_per_step": 6, "batch_size": 6 // world_size}
    whole, sliced = (train(world_size, slice_tokens=size, eval_dataset=rows_file, **flags) for size in (0, 37))
    assert (whole.record["plan"]["slice_tokens"], sliced.record["plan"]["slice_tokens"]) == (0, 37)
    tolerance = 1e-2 if "precision" in flags else 1e-4
    oracle.assert_same_history(
        sliced, [{key: step[key] for key in ("loss", "grad_norm")} for step in whole.steps], tolerance
    )
    assert sliced.evaluations == pytest.approx(whole.evaluations, rel=tolerance)
    (saved,) = whole.folder.glob("*.safetensors")
    ours = load_file(sliced.folder / saved.name)
    for name, expected in load_file(saved).items():
        assert (ours[name] - expected).norm() <= tolerance * expected.norm(), name


def with_flash_attention(config):
    kernels = replace(TORCH_KERNELS, flash_attention=True)
    with (
        flash_attention_on_the_cpu() as heads,
        patch("fsdpqlora.training.preflight.kernels_for_model", lambda *_: kernels),
        patch("fsdpqlora.model.hf.attention.can_attend", lambda *_: True),
    ):
        return fsdpqlora.train(config) | {"heads": set(heads)}


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU has the real one")
@pytest.mark.parametrize(
    "flags", [{"use_activation_cpu_offload": True}, {"use_gradient_checkpointing": False}], ids=str
)
@pytest.mark.slow
def test_attention_by_heads_takes_the_oracles_step(train, llama, adapter, rows, flags):
    run = train(1, with_flash_attention, init_adapter=adapter, batch_size=12, slice_tokens=37, **oracle.SGD, **flags)
    assert run.record["heads"] == {2}
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    oracle.assert_matches(run, adapter, model, oracle.train(model, [rows], oracle.sgd))


def test_a_model_that_cannot_be_sliced_refuses_the_flag(train, tmp_path):
    base = toys.write_model(tmp_path / "base", "gpt2", **FLAT["gpt2"])
    with pytest.raises(UserError, match="--slice_tokens needs experts or an MLP like Llama's"):
        train(model_name=base, slice_tokens=8)
