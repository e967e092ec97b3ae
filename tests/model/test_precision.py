"""The dtypes of each `--precision`."""

from unittest.mock import patch

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaAttention

import fsdpqlora
from fsdpqlora import Config
from fsdpqlora.model.precision import choose_precision
from fsdpqlora.training.step import TrainStep
from tests.support import toys
from tests.support.patches import pretend_gpus
from tests.support.toys import ONE_STEP


def watching_the_number_formats(config):
    accumulate, attend, seen = TrainStep.accumulate_gradients, LlamaAttention.forward, {}

    def attending(*arguments, **keywords):
        is_on = torch.is_autocast_enabled(toys.DEVICE)
        seen["autocast"] = torch.get_autocast_dtype(toys.DEVICE) if is_on else None
        return attend(*arguments, **keywords)

    def watched(train_step, *arguments):
        decoder = train_step._module.decoder
        seen.update(frozen=decoder.norm.weight.dtype, buffers=decoder.rotary_emb.inv_freq.dtype)
        seen["scaled"] = train_step.grad_scaler.loss_scale > 1
        return accumulate(train_step, *arguments)

    with patch.object(TrainStep, "accumulate_gradients", watched), patch.object(LlamaAttention, "forward", attending):
        return fsdpqlora.train(config) | {"formats": seen}


@pytest.mark.parametrize(
    ("precision", "frozen", "autocast"),
    [
        ("auto", torch.float32, None),
        ("bf16", torch.bfloat16, None),
        ("bf16_autocast", torch.float32, torch.bfloat16),
        ("bf16_buffers_autocast", torch.bfloat16, torch.bfloat16),
        ("fp16_autocast", torch.float32, torch.float16),
    ],
    ids=str,
)
@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU's formats depend on the card")
def test_what_each_precision_keeps_in_fp32(train, precision, frozen, autocast):
    run = train(1, watching_the_number_formats, precision=precision, dataset="dummy", context_length=4, **ONE_STEP)
    expected = {"frozen": frozen, "buffers": torch.float32, "autocast": autocast, "scaled": "fp16" in precision}
    assert run.record["formats"] == expected


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16"), (False, "fp16_autocast")])
def test_a_gpus_own_precision(monkeypatch, has_bf16, expected):
    pretend_gpus(monkeypatch, has_bf16, cuda=1)
    assert choose_precision(Config().precision, torch.device("cuda")).name == expected
