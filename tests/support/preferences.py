"""Toy preference data, and what TRL's own trainers make of it."""

import copy
import os
import random
import tempfile
from unittest.mock import patch

from datasets import Dataset
from peft import PeftModel

from scripts.support.random_model import byte_tokenizer
from tests.support.toys import DEVICE

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
LR = 0.02


def pairs(count, seed=0):
    chance = random.Random(seed)

    def text(longest):
        return "".join(chance.choices("abcdefgh", k=chance.randint(2, longest)))

    return [{"prompt": f"{text(30)}:", "chosen": f" {text(12)}", "rejected": f" {text(20)}"} for _ in range(count)]


def labelled(count, seed=0):
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": index % 3 != 1}
        for index, pair in enumerate(pairs(count, seed))
    ]


def rows_for(objective, count):
    return labelled(count) if objective == "kto" else pairs(count)


def train_by_trl(model, rows, rows_per_step, objective, **flags):
    """Takes our flags, and makes a step of SGD on each so many rows. Returns the trainer."""
    from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    sft_weight = flags.pop("sft_weight", 0)
    if objective == "dpo":
        losses = {flags.pop("dpo_loss", "sigmoid"): 1} | ({"sft": sft_weight} if sft_weight else {})
        flags |= {"loss_type": list(losses), "loss_weights": list(losses.values())}
    if objective == "simpo":
        flags |= {"loss_type": "simpo", "cpo_alpha": sft_weight}
    configuring, training = {
        "dpo": (DPOConfig, DPOTrainer),
        "kto": (KTOConfig, KTOTrainer),
        "orpo": (ORPOConfig, ORPOTrainer),
        "simpo": (CPOConfig, CPOTrainer),
    }[objective]
    reference = {}
    if objective in ("dpo", "kto"):
        flags["router_aux_loss_coef"] = 0
        reference = {} if isinstance(model, PeftModel) else {"ref_model": copy.deepcopy(model)}
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    in_order = patch.object(Dataset, "shuffle", lambda dataset, **_: dataset)  # KTO's trainer always shuffles
    with tempfile.TemporaryDirectory() as folder, in_order:
        settings = configuring(
            output_dir=folder,
            per_device_train_batch_size=rows_per_step,
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            optim="sgd",
            learning_rate=LR,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            activation_checkpointing=False,
            use_cpu=DEVICE == "cpu",
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **flags,
        )
        trainer = training(
            model=model, args=settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **reference
        )
        trainer.train()
    return trainer
