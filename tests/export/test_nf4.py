"""`merge --quantize nf4`, against transformers' own quantizing of the plain merge."""

import re

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from fsdpqlora.cli import main
from tests.parity.test_moe import write_mixture
from tests.support import oracle, toys


def merge(run, *flags):
    return main(["merge", str(run.folder), f"--device={toys.DEVICE}", *flags])


@pytest.mark.gpu_check
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@pytest.mark.quick("llama")
def test_transformers_loads_what_it_would_have_made(train, tmp_path, capsys, family):
    base = toys.write_model(tmp_path / "base", family, intermediate_size=192)
    run = train(model_name=base, max_steps=2, lr=3e-3)
    assert merge(run, "--base=original") == merge(run, "--base=original", "--quantize=nf4") == 0
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    place = {"dtype": torch.float32, "device_map": toys.DEVICE}
    ours = AutoModelForCausalLM.from_pretrained(f"{run.folder}-nf4", **place)
    theirs = AutoModelForCausalLM.from_pretrained(f"{run.folder}-merged", quantization_config=nf4, **place)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)

    exact = oracle.text_linears(oracle.plain_model(f"{run.folder}-merged"))
    weights, rounded = [], []
    for name, linear in ours.named_modules():
        if isinstance(linear, Linear4bit):
            weights.append((exact[name].weight.T if family == "gpt2" else exact[name].weight).flatten())
            rounded.append(dequantize_4bit(linear.weight.data, linear.weight.quant_state).flatten())
    error = (torch.cat(rounded) - torch.cat(weights)).norm() / torch.cat(weights).norm()
    shown = re.search(r"moved the weights by ([\d.]+)%", capsys.readouterr().out)[1]
    assert len(weights) == len(exact) and float(shown) == pytest.approx(100 * error.item(), abs=0.01)


def test_a_small_update_is_not_rounded_away_unless_that_is_asked_for(train, capsys):
    run = train(max_steps=2, lr=5e-4)
    assert merge(run, "--quantize=nf4") == 0
    assert 80 < int(re.search(r"(\d+)% of that is kept", capsys.readouterr().out)[1]) <= 100
    assert merge(run, "--quantize=nf4", "--base=dequantized", "--overwrite") == 0
    assert "Much of the training is rounded away" in capsys.readouterr().err


def test_a_mixture_is_refused_before_anything_is_written(train, tmp_path, capsys):
    run = train(model_name=write_mixture(tmp_path, "mixtral"), max_steps=1)
    assert merge(run, "--quantize=nf4") == 2
    assert "--gguf q4_k_m" in capsys.readouterr().err and not list(tmp_path.glob("*-nf4"))
