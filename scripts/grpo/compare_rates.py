"""Trains SmolLM2 by GRPO on two tasks, and prints the held-out reward before and after for each rate and seed."""

import argparse
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import fsdpqlora

EXAMPLES = Path(__file__).parents[2] / "examples"
TASKS: dict[str, dict[str, Any]] = {
    "sums": {"dataset": EXAMPLES / "sums.csv", "eval_dataset": EXAMPLES / "sums_eval.csv"},
    "words": {"dataset": EXAMPLES / "words.csv", "eval_fraction": 0.2},
}
REWARDS = {"sums": "right_sum", "words": "short_sentence"}


def run(task: str, lr: str, seed: int, arguments: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        config = fsdpqlora.Config(
            model_name=arguments.model_name,
            reward=f"{EXAMPLES}/rewards.py:{REWARDS[task]}",
            max_new_tokens=16,
            max_steps=arguments.steps,
            rows_per_step=4,
            lr=None if lr == "default" else float(lr),
            seed=seed,
            eval_steps="never",
            check_divergence=False,
            output_dir=folder,
            **TASKS[task],
        )
        record = fsdpqlora.train(config)
    rewards = f"{record['first_eval_reward']:.2f} -> {record['eval_reward']:.2f}"
    return f"RESULT {task:<6} lr {record['config']['lr']:<8g} seed {seed}  {rewards}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--rates", nargs="+", default=["default"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=15)
    arguments = parser.parse_args()
    for case in product(arguments.tasks, arguments.rates, arguments.seeds):
        print(run(*case, arguments), flush=True)


if __name__ == "__main__":
    main()
