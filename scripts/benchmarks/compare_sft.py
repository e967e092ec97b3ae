"""Gives one command to `fsdpqlora sft` and, in today's spellings, to TRL's SFT script, and compares their losses.

Takes a JSONL file of `question` and `answer`, such as GSM8K's. Exits 1 if the evaluation losses differ by over 2%.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

EVALUATED_ROWS = 8
TOLERANCE = 0.02
# One epoch: on a CPU with AVX-512 bf16, bitsandbytes repacks its weights to evaluate, and later steps are wrong.
SHARED = (
    "--dataset_text_field=text --per_device_train_batch_size 1 --gradient_accumulation_steps 4 --learning_rate 2e-4 "
    "--lora_r 16 --lora_alpha 32 --lora_target_modules q_proj o_proj --load_in_4bit --use_peft --logging_steps=1 "
    "--report_to wandb --bf16=true --eval_strategy epoch --num_train_epochs 1"
)
OURS = "-m fsdpqlora sft --model_name {model} --max_seq_length 1024 --attn_implementation flash_attention_2"
# Saving by steps, TRL writes its last state before its last evaluation.
THEIRS = (
    "-m trl.scripts.sft --model_name_or_path {model} --max_length 1024 --attn_implementation sdpa --use_cpu "
    "--save_strategy epoch --save_total_limit 1"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=144, help="to train on")
    parser.add_argument("--characters", type=int, default=120, help="of each row, as bf16 is slow on most CPUs")
    arguments = parser.parse_args()
    rows = map(json.loads, arguments.file.read_text().splitlines())
    texts = [f"Q: {row['question']}\nA: {row['answer']}"[: arguments.characters] for row in rows]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        data.mkdir()
        for split, part in (("train", texts[: arguments.rows]), ("test", texts[-EVALUATED_ROWS:])):
            (data / f"{split}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
        for side, command in (("ours", OURS), ("theirs", THEIRS)):
            words = f"{command.format(model=arguments.model_name)} {SHARED}".split()
            places = ["--dataset_name", str(data), "--output_dir", f"{scratch}/{side}"]
            offline = {"WANDB_MODE": "offline", "WANDB_DIR": scratch, "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
            subprocess.run([sys.executable, *words, *places], check=True, env=os.environ | offline)
        record = json.loads(Path(scratch, "ours/run.json").read_text())
        (state,) = Path(scratch, "theirs").glob("checkpoint-*/trainer_state.json")
        progress = json.loads(state.read_text())
    evaluations = {line["step"]: line["eval_loss"] for line in progress["log_history"] if "eval_loss" in line}
    theirs = evaluations[progress["max_steps"]]
    before = record["first_eval_loss"]
    ours = record["eval_loss"]
    print(f"RESULT from {before:.4f}: ours {ours:.4f}, TRL's {theirs:.4f}, {ours / theirs - 1:+.2%}")
    if before / theirs - 1 <= TOLERANCE:
        sys.exit("TRL's loss did not fall by 2%, so this shows nothing. Pass more --rows.")
    sys.exit(abs(ours / theirs - 1) > TOLERANCE)


if __name__ == "__main__":
    main()
