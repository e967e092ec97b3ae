"""Times three epochs on pictures of digits in fsdpqlora and in TRL's SFTTrainer with PEFT and bitsandbytes.

Each run is a process of its own, timed from loading the model to its last step. fsdpqlora starts with empty caches, so
its time includes the tower's pass over every image. Both sides adapt only the decoder, and get the same image tokens.
"""

import argparse
import csv
import os
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub.constants

from scripts.benchmarks.bench_peer import (
    Case,
    compare_speeds,
    import_libraries,
    on_gpu,
    peak_gib,
    time_optimizer_steps,
    train_in_this_process,
    with_fp32_adapters,
)
from scripts.images.digits import IMAGE_TOKENS, MODEL, write_digits

EPOCHS = 3
ROWS_PER_STEP = 8
LR = 5e-4
CASES: dict[str, dict[str, Any]] = {
    "ours-default": {},
    "ours-uncached": {"image_cache": False},
    "peer-default": {},
    "peer-keep": {"gradient_checkpointing": False},
}


def train_ours(name: str, rows: list[dict[str, str]], folder: Path) -> None:
    flags: dict[str, Any] = {
        "model_name": MODEL,
        "max_image_tokens": IMAGE_TOKENS,
        "rows_per_step": ROWS_PER_STEP,
        "lr": LR,
    }
    train_in_this_process(rows, folder, num_epochs=EPOCHS, **flags, **CASES[name])


def train_peer(name: str, rows: list[dict[str, str]], folder: Path) -> None:
    import PIL.Image
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer

    dtype = torch.bfloat16 if on_gpu() else torch.float32
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=["lm_head", "model.vision_model", "model.connector"],  # as ours, and faster
    )
    place = {"": 0 if on_gpu() else "cpu"}
    base = AutoModelForImageTextToText.from_pretrained(MODEL, quantization_config=nf4, dtype=dtype, device_map=place)
    tile = {"longest_edge": 256}
    processor = AutoProcessor.from_pretrained(
        MODEL, do_image_splitting=False, size=tile, max_image_size=tile, image_seq_len=IMAGE_TOKENS
    )
    examples = [
        {
            "images": [PIL.Image.open(folder / row["image"])],
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in rows
    ]
    settings = SFTConfig(
        output_dir=str(folder / "peer"),
        per_device_train_batch_size=ROWS_PER_STEP,
        num_train_epochs=EPOCHS,
        max_length=None,
        learning_rate=LR,
        use_cpu=not on_gpu(),
        bf16=on_gpu(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **CASES[name],
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj", task_type="CAUSAL_LM")
    dataset = Dataset.from_list(examples)
    trainer = SFTTrainer(base, settings, train_dataset=dataset, processing_class=processor, peft_config=lora)
    with_fp32_adapters(trainer).train()


def measure(name: str, count: int) -> tuple[float, float]:
    """Returns the rows a second over the whole run, and the peak in GiB."""
    side = name.partition("-")[0]
    import_libraries(Case(side, None))
    ends = time_optimizer_steps()
    with tempfile.TemporaryDirectory() as scratch, open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        folder = write_digits(Path(scratch))
        os.environ |= {"XDG_CACHE_HOME": scratch, "HF_HOME": huggingface_hub.constants.HF_HOME}
        rows = list(csv.DictReader((folder / "train.csv").read_text().splitlines()))[:count]
        started = time.perf_counter()
        (train_ours if side == "ours" else train_peer)(name, rows, folder)
    return EPOCHS * len(rows) / (ends[-1] - started), peak_gib()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=160)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    arguments = parser.parse_args()
    compare_speeds(arguments.cases, partial(measure, count=arguments.rows), "rows/s")


if __name__ == "__main__":
    main()
