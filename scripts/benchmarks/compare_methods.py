"""Trains a real model briefly by every train type and in every precision, and prints a table of the losses.

Uses the demo's rows. Each adapter is also loaded by PEFT, on a base that the quantizer's own library made, and a full
fine-tune by transformers. Exits 1 if a loss does not fall or is not reproduced.
"""

import argparse
import json
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from hqq.core.quantize import BaseQuantizeConfig, Quantizer
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import fsdpqlora
from fsdpqlora.config.recipes import RECIPES
from scripts.benchmarks.compare_learning import mean_loss, quantized_model

EXAMPLES = Path(__file__).parents[2] / "examples"
PRECISIONS = ("bf16", "bf16_autocast", "bf16_buffers_autocast", "fp16_autocast")
EVAL_ROWS = 6
SETTINGS = {
    "sharding_strategy": "full_shard",
    "batch_size": 1,
    "lr_scheduler": "constant",
    "apply_gradient_clipping": False,
    "adam_epsilon": 1e-5,
    "wd": 0.1,
}


def plain_model(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@cache
def hqq_weights(name: str) -> dict[str, torch.Tensor]:
    settings = BaseQuantizeConfig(nbits=4)["weight_quant_params"]
    weights = plain_model(name).state_dict()
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        codes, meta = Quantizer.quantize(weights[key], **settings, bitpack=False, device="cpu")
        weights[key] = Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32})
    return weights


def reload(name: str, train_type: str, folder: str) -> Any:
    """Always in fp32: under bf16 autocast, transformers' own rounding moves this loss by 0.04."""
    quantizer = RECIPES[train_type].quantizer
    if RECIPES[train_type].trains_all:
        return plain_model(folder)
    model = quantized_model(name) if quantizer == "bnb" else plain_model(name)
    if quantizer == "hqq":
        model.load_state_dict(hqq_weights(name))
    return PeftModel.from_pretrained(model, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--train_types", nargs="*", default=RECIPES, help="to run in fp32")
    parser.add_argument("--precisions", nargs="*", default=PRECISIONS, help="to run qlora in")
    arguments = parser.parse_args()
    name = arguments.model_name
    runs = [(kind, "fp32") for kind in arguments.train_types] + [("qlora", kind) for kind in arguments.precisions]
    held_out = [json.loads(line) for line in (EXAMPLES / "calendar_eval.jsonl").read_text().splitlines()[:EVAL_ROWS]]
    table = []
    sound = True
    for train_type, precision in runs:
        recipe = RECIPES[train_type]
        flags: dict[str, Any] = {"train_type": train_type, "precision": precision, "lr": 1e-4} | SETTINGS
        if recipe.adapter:
            flags |= {"lr": 5e-4}
        with tempfile.TemporaryDirectory() as folder:
            data = {"dataset": EXAMPLES / "calendar_train.jsonl", "eval_dataset": EXAMPLES / "calendar_eval.jsonl"}
            flags |= data | {"dataset_samples": 48, "eval_samples": EVAL_ROWS, "output_dir": folder, "device": "cpu"}
            fsdpqlora.train(fsdpqlora.Config(model_name=name, world_size=2, max_steps=4, **flags))
            lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
            before, after = (line["eval_loss"] for line in lines if "eval_loss" in line)
            gap = None
            if not recipe.adds_layers:
                tokenizer = AutoTokenizer.from_pretrained(folder)
                gap = abs(mean_loss(reload(name, train_type, folder), tokenizer, held_out) - after)
        sound &= after < before and (gap or 0) < (1e-4 if precision == "fp32" else 2e-2)
        table.append(
            f"| `{train_type}` | `{precision}` | {before:.3f} | {after:.3f} | {'' if gap is None else f'{gap:.0e}'} |"
        )
        print(table[-1], flush=True)
    print("| Train type | Precision | Before | After | Reloaded, off by |", "|-|-|-|-|-|", *table, sep="\n")
    sys.exit(not sound)


if __name__ == "__main__":
    main()
