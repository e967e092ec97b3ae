"""A quantizer or an adapter is a class and two table entries, as docs/architecture.md says. This file adds both."""

import pytest
import torch
from safetensors.torch import load_file

import fsdpqlora
from fsdpqlora.cli import main
from fsdpqlora.config.recipes import RECIPES, Recipe
from fsdpqlora.distributed.dtensor import local_tensor
from fsdpqlora.model.adapters.apply import ADAPTERS
from fsdpqlora.model.adapters.lora import Lora
from fsdpqlora.model.quantization.apply import QUANTIZERS
from fsdpqlora.model.quantization.hqq import HqqLinear
from tests.support import oracle, toys


class NovelLinear(HqqLinear):
    @classmethod
    def replacing(cls, linear, config, dtype):
        return cls(linear, 3, dtype)


class Novel(Lora):
    """With a trained gain on each output."""

    peft_switch, peft_names = "use_gain", Lora.peft_names | {"gain": ".gain"}

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gain = torch.nn.Parameter(torch.empty(len(self.b), device="meta"))

    def initialize(self, generator):
        super().initialize(generator)
        local_tensor(self.gain).fill_(1)

    def rescale(self, out, base):
        return out * self.gain

    def merge_into(self, weight, saved):
        super().merge_into(weight, saved)
        weight *= saved["gain"][:, None]


def train_extended(config):
    with pytest.MonkeyPatch.context() as patch:
        extend(patch)
        return fsdpqlora.train(config)


def extend(patch):
    patch.setitem(QUANTIZERS, "novel", NovelLinear)
    patch.setitem(ADAPTERS, "novel", Novel)
    patch.setitem(RECIPES, "custom_qlora", Recipe("novel", "novel"))


@pytest.mark.slow
def test_they_train_resume_and_merge(train, rows, rows_file, tmp_path, monkeypatch):
    flags = {"train_type": "custom_qlora", "eval_dataset": rows_file, "lr": 3e-3, "output_dir": tmp_path / "out"}
    train(2, train_extended, max_steps=1, **flags)
    run = train(2, train_extended, max_steps=2, verbose=True, **flags)
    assert "NovelLinear" in run.output
    gains = [gain for name, gain in load_file(run.folder / "adapter_model.safetensors").items() if "gain" in name]
    assert gains
    assert all((gain != 1).any() for gain in gains)
    extend(monkeypatch)
    assert main(["merge", str(run.folder), f"--output_dir={tmp_path}/merged", f"--device={toys.DEVICE}"]) == 0
    with torch.no_grad():
        loss = oracle.mean_loss(oracle.plain_model(tmp_path / "merged"), rows).item()
    assert loss == pytest.approx(run.evaluations[-1], rel=1e-5)
