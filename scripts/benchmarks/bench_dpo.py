"""Runs DPO in fsdpqlora and in TRL's DPOTrainer with bitsandbytes, on the same model, pairs and settings.

Each run is a process of its own. The clock runs from the first pass of the reference to the end of the last optimizer
step, so it includes the reference however a side computes it. All rows are equally long, so TRL has no padding.
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from scripts.benchmarks.bench_peer import (
    Case,
    compare_speeds,
    import_libraries,
    on_gpu,
    peak_gib,
    peer_model,
    time_optimizer_steps,
    train_in_this_process,
    with_fp32_adapters,
)

Pairs = list[dict[str, str]]
LR = 1e-5
WORDS = ("red", "tide", "stone", "light", "river", "north", "bread", "seven")  # a token each
CASES: dict[str, dict[str, Any]] = {
    "ours-default": {},
    "ours-recompute": {"use_gradient_checkpointing": True},
    "peer-default": {},
    "peer-keep": {"activation_checkpointing": False},
    "peer-keep-precompute": {"activation_checkpointing": False, "precompute_ref_log_probs": True},
}


def train_ours(name: str, rows: Pairs, arguments: argparse.Namespace, folder: Path, start: Callable[[], None]) -> None:
    from fsdpqlora.objectives.dpo import Dpo

    def timed(*given: Any, setup: Any = Dpo.setup) -> None:
        start()
        setup(*given)

    with patch.object(Dpo, "setup", timed):
        flags = {"model_name": arguments.model_name, "rows_per_step": arguments.pairs_per_step, "lr": LR}
        train_in_this_process(rows, folder, **flags, **CASES[name])


def train_peer(name: str, rows: Pairs, arguments: argparse.Namespace, folder: Path, start: Callable[[], None]) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    base = peer_model(arguments.model_name)
    base.get_input_embeddings().register_forward_pre_hook(lambda *_: start())
    settings = DPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=arguments.pairs_per_step,
        num_train_epochs=1,
        learning_rate=LR,
        use_cpu=not on_gpu(),
        bf16=on_gpu(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **CASES[name],
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    with_fp32_adapters(DPOTrainer(base, args=settings, train_dataset=Dataset.from_list(rows), peft_config=lora)).train()


def measure(name: str, rows: Pairs, arguments: argparse.Namespace) -> tuple[float, float]:
    """Returns the pairs a second, and the peak in GiB."""
    side = name.partition("-")[0]
    import_libraries(Case(side, None))

    starts: list[float] = []
    ends = time_optimizer_steps()
    train = train_ours if side == "ours" else train_peer
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        train(name, rows, arguments, Path(folder), lambda: starts.append(time.perf_counter()))
    return len(rows) / (ends[-1] - starts[0]), peak_gib()


def make_pairs(count: int, length: int) -> Pairs:
    chance = random.Random(0)

    def text(words: int) -> str:
        return "".join(f" {word}" for word in chance.choices(WORDS, k=words))

    # An answer also gets the end token.
    return [{"prompt": text(length), "chosen": text(length - 1), "rejected": text(length - 1)} for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", type=int, default=96, help="the tokens of a prompt, and of each answer")
    parser.add_argument("--pairs_per_step", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    arguments = parser.parse_args()
    rows = make_pairs(arguments.steps * arguments.pairs_per_step, arguments.length)
    compare_speeds(arguments.cases, partial(measure, rows=rows, arguments=arguments), "pairs/s")


if __name__ == "__main__":
    main()
