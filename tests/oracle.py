"""What plain transformers, PEFT and bitsandbytes compute, a row at a time. It uses none of our code."""

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.toys import DEVICE


def through_nf4(weight, double_quant=True):
    # As one row: on a CPU, bitsandbytes dequantizes some widths wrongly.
    codes, state = quantize_4bit(weight.reshape(1, -1), quant_type="nf4", compress_statistics=double_quant)
    return dequantize_4bit(codes, state).view_as(weight)


def dequantized_model(folder, double_quant=True):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").to(DEVICE)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings():
            module.weight.data = through_nf4(module.weight.data, double_quant)
    return model


def write_random_adapter(folder, base, **settings):
    """With B at zero, as a new adapter has it, A would get no gradient."""
    torch.manual_seed(1)
    config = LoraConfig(
        **{"r": 5, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.05)
    model.save_pretrained(folder)
    return folder


def with_adapter(model, folder):
    return PeftModel.from_pretrained(model, folder, is_trainable=True).eval()


def mean_loss(model, rows):
    total = targets = 0
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]], device=DEVICE)).logits[0, :-1]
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
