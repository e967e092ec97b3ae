"""What plain transformers, PEFT, bitsandbytes and hqq compute, a row at a time. It uses none of our code."""

import re
from functools import partial

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from hqq.core.quantize import BaseQuantizeConfig, Quantizer
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from tests.support.toys import DEVICE

# So large a step shows the gradient, and may well raise the loss.
SGD = {"optimizer": "sgd", "lr": 1, "check_divergence": False}  # our flags for what `sgd` does


def through_nf4(weight, double_quant=True, kind="nf4"):
    # As one row: on a CPU, bitsandbytes dequantizes some widths wrongly.
    codes, state = quantize_4bit(weight.reshape(1, -1), quant_type=kind, compress_statistics=double_quant)
    return dequantize_4bit(codes, state).view(weight.shape)


def through_hqq(weight, bits=4):
    settings = BaseQuantizeConfig(nbits=bits)["weight_quant_params"]
    codes, meta = Quantizer.quantize(weight.contiguous(), **settings, bitpack=False, device=DEVICE)
    return Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32})


def plain_model(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.to(DEVICE)


def text_linears(model):
    """Those in the decoder's layers."""
    inside = set(model.get_decoder().modules())
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module in inside and re.search(r"\.\d+\.", name)
    }


def expert_weights(model):
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3 and name.endswith("_proj")}


def is_tiny(name):
    """What stays in 16 bits: routers with all inside them, and the gates of a delta net and of a shared expert."""
    return bool(re.search(r"\.(gate|router)(\.|$)|\.(in_proj_(a|b|ba)|shared_expert_gate)$", name))


@torch.no_grad()
def dequantized_model(folder, double_quant=True, through=None, unless=lambda name: False):
    """Takes a model in the place of a folder too."""
    model = folder if isinstance(folder, torch.nn.Module) else plain_model(folder)
    through = through or partial(through_nf4, double_quant=double_quant)
    matrices = [(n, m.weight.T if isinstance(m, Conv1D) else m.weight) for n, m in text_linears(model).items()]
    for name, weight in expert_weights(model).items():
        if getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", True):
            matrices += [(name, expert.T) for expert in weight]
        else:  # each tensor of the files by itself
            matrices += [(name, part) for expert in weight for part in expert.chunk(2 if "gate_up" in name else 1)]
    for name, matrix in matrices:
        if not unless(name) and not is_tiny(name):
            matrix.copy_(through(matrix))
    return model


def write_random_adapter(folder, base, unless=lambda name: False, expert_rank=0, **settings):
    """With B at zero, as a new adapter has it, A would get no gradient."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    linears = {name: linear for name, linear in text_linears(model).items() if not unless(name)}
    defaults = {"r": 5, "lora_alpha": 8, "target_modules": list(linears), "task_type": "CAUSAL_LM"}
    defaults["fan_in_fan_out"] = all(isinstance(linear, Conv1D) for linear in linears.values())
    if expert_rank:
        names = sorted({re.sub(r".*\.\d+\.", "", name) for name in expert_weights(model)})
        defaults |= {"target_parameters": names, "rank_pattern": dict.fromkeys(names, expert_rank)}
    model = get_peft_model(model, LoraConfig(**defaults | settings))
    # PEFT shortens a long list to names that it would then take for a mixture's experts too.
    model.peft_config["default"].target_modules = (defaults | settings)["target_modules"]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.05)
            if "magnitude" in name:
                parameter *= 1 + 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def with_adapter(model, folder):
    return PeftModel.from_pretrained(model, folder, is_trainable=True).eval()


def mean_loss(model, rows):
    total = targets = 0
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]], device=DEVICE), use_cache=False).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:], device=DEVICE)
        total = total + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        targets += int((labels != -100).sum())
    return total / targets


def train(model, steps, make_optimizer, make_schedule=None, clip_at=float("inf")):
    """Takes each step's rows, and returns what `metrics.jsonl` should say of it."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = make_optimizer(parameters)
    schedule = make_schedule and make_schedule(optimizer)
    history = []
    for rows in steps:
        loss = mean_loss(model, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, clip_at)
        history.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": optimizer.param_groups[0]["lr"]})
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
    return history


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1)


def read_adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


def update_error(start, ours, model):
    """How far our adapter is from the oracle's, as a share of the norm of the oracle's update."""
    return relative_distance(read_adapter(start), read_adapter(ours), get_peft_model_state_dict(model))


def relative_distance(start, ours, expected):
    assert ours.keys() == expected.keys()

    def distance(one):
        return torch.cat([(one[key] - expected[key].cpu()).flatten() for key in expected]).norm().item()

    return distance(ours) / distance(start)


def assert_matches(run, start, model, history, tolerance=1e-4):
    ours = {name: torch.as_tensor(tensor) for name, tensor in run.adapter.items()}
    assert relative_distance(read_adapter(start), ours, get_peft_model_state_dict(model)) < tolerance
    assert_same_history(run, history, tolerance)


def assert_same_history(run, history, tolerance=1e-4):
    for ours, expected in zip(run.steps, history, strict=True):
        assert {name: ours[name] for name in expected} == pytest.approx(expected, rel=tolerance)


def assert_loss(model, rows, expected):
    with torch.no_grad():
        assert mean_loss(model, rows).item() == pytest.approx(expected, rel=1e-5)
