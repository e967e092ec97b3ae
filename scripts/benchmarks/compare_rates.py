"""Tunes on preferences at several rates and betas, and prints what each run gets on held-out rows.

Takes two CSV files of `text` and `category`, such as Banking77's. A pair is a text's category against another one.
"""

import argparse
import csv
import itertools
import json
import os
import random
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch.distributed as dist

import fsdpqlora


def write_pairs(table: Path, path: Path) -> str:
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    categories = sorted({row["category"] for row in rows})
    chance = random.Random(0)
    with path.open("w") as file:
        for row in rows:
            wrong = chance.choice([category for category in categories if category != row["category"]])
            print(json.dumps({"question": row["text"], "chosen": row["category"], "rejected": wrong}), file=file)
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--objectives", nargs="+", default=["dpo", "orpo", "simpo", "kto"])
    parser.add_argument("--rates", type=float, nargs="+", default=[None], help="Default: the default")
    parser.add_argument("--betas", type=float, nargs="+", default=[None], help="Default: the default")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)  # so it trains in this process
        for objective, lr, beta in itertools.product(arguments.objectives, arguments.rates, arguments.betas):
            config = fsdpqlora.Config(
                model_name=arguments.model_name,
                dataset=write_pairs(arguments.train, Path(folder, "train.jsonl")),
                eval_dataset=write_pairs(arguments.test, Path(folder, "test.jsonl")),
                output_dir=f"{folder}/run",
                overwrite=True,
                device="cpu",
                objective=objective,
                lr=lr,
                beta=beta,
            )
            with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
                used = fsdpqlora.train(config)["config"]
            lines = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
            before, after = (line for line in lines if "eval_loss" in line)
            print(
                f"{objective} lr {used['lr']:g} beta {used['beta']:g}: accuracy {after['eval_reward_accuracy']:.2f}, "
                f"log p(chosen) {before['eval_logprob_chosen']:.1f} to {after['eval_logprob_chosen']:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
