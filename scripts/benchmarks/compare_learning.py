"""Trains the same model on the same rows with us and with TRL + PEFT + bitsandbytes, and compares what each learns.

Takes a JSONL file of `question` and `answer`, such as GSM8K's. Trains on its first rows and evaluates on its last.
Exits 1 unless our loss falls at least 95% as far as TRL's and PEFT reproduces it from our adapter within 2e-3.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

import fsdpqlora

Rows = list[dict[str, str]]
RANK = 16
ALPHA = 32
LR = 2e-4
ROWS_PER_STEP = 4


def quantized_model(name: str) -> Any:
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="float32"
    )
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4, dtype=torch.float32, device_map="cpu")


@torch.no_grad()
def mean_loss(model: Any, tokenizer: Any, rows: Rows) -> float:
    """Returns the mean over all target tokens, by the model's own forward pass."""
    # Training mode, without dropout: on some CPUs bitsandbytes computes in bf16 otherwise.
    model.train()
    total = 0.0
    targets = 0
    for row in rows:
        ids = torch.tensor([[*tokenizer(row["prompt"] + row["completion"])["input_ids"], tokenizer.eos_token_id]])
        labels = ids.clone()
        labels[0, : len(tokenizer(row["prompt"])["input_ids"])] = -100
        count = int((labels != -100).sum())
        total += count * model(input_ids=ids, labels=labels).loss.item()
        targets += count
    return total / targets


def train_ours(name: str, rows: Rows, held_out: Rows, scratch: Path) -> list[float]:
    for file, content in (("train.jsonl", rows), ("eval.jsonl", held_out)):
        (scratch / file).write_text("".join(json.dumps(row) + "\n" for row in content))
    config = fsdpqlora.Config(
        model_name=name,
        dataset=str(scratch / "train.jsonl"),
        eval_dataset=str(scratch / "eval.jsonl"),
        output_dir=str(scratch / "ours"),
        device="cpu",
        world_size=2,
        sharding_strategy="full_shard",
        batch_size=ROWS_PER_STEP // 2,
        lora_rank=RANK,
        lora_alpha=ALPHA,
        lora_dropout=0,
        lr=LR,
        lr_scheduler="constant",
        adam_beta2=0.999,
        adam_epsilon=1e-8,
        wd=0,
        grad_norm=1,
    )
    fsdpqlora.train(config)
    lines = map(json.loads, (scratch / "ours/metrics.jsonl").read_text().splitlines())
    return [line["eval_loss"] for line in lines if "eval_loss" in line]


def train_trl(name: str, tokenizer: Any, rows: Rows, held_out: Rows, scratch: Path) -> list[float]:
    model = quantized_model(name)
    before = mean_loss(model, tokenizer, held_out)
    settings = SFTConfig(
        output_dir=str(scratch / "trl"),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ROWS_PER_STEP,
        num_train_epochs=1,
        learning_rate=LR,
        lr_scheduler_type="constant",
        weight_decay=0,
        max_grad_norm=1,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    lora = LoraConfig(r=RANK, lora_alpha=ALPHA, lora_dropout=0, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows), peft_config=lora)
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()  # TRL casts a quantized model's adapters to bf16
    trainer.train()
    return [before, mean_loss(trainer.model, tokenizer, held_out)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=64, help="to train on, and as many to evaluate on")
    arguments = parser.parse_args()
    name = arguments.model_name
    tokenizer = AutoTokenizer.from_pretrained(arguments.model_name)
    pairs = [
        {"prompt": f"Question: {row['question']}\nAnswer:", "completion": f" {row['answer']}"}
        for row in map(json.loads, arguments.file.read_text().splitlines())
    ]
    rows = pairs[: arguments.rows]
    held_out = pairs[-arguments.rows :]
    with tempfile.TemporaryDirectory() as folder:
        ours = train_ours(name, rows, held_out, Path(folder))
        in_peft = mean_loss(PeftModel.from_pretrained(quantized_model(name), f"{folder}/ours"), tokenizer, held_out)
        trl = train_trl(name, tokenizer, rows, held_out, Path(folder))
    share = (ours[0] - ours[1]) / (trl[0] - trl[1])
    gap = abs(in_peft - ours[1])
    print(f"ours: {ours[0]:.4f} -> {ours[1]:.4f}\nTRL:  {trl[0]:.4f} -> {trl[1]:.4f}")
    print(f"Ours fell {share:.1%} as far. PEFT gives our adapter {in_peft:.4f}, a difference of {gap:.1e}.")
    sys.exit(share < 0.95 or gap > 2e-3)


if __name__ == "__main__":
    main()
