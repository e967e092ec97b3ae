"""Times a GRPO step in fsdpqlora and in TRL's GRPOTrainer with PEFT and bitsandbytes, without vLLM.

Each run is a process of its own, and its first step is not timed. All prompts are equally long, and neither side may
end an answer, so TRL has no padding. Every group has a signal, so fsdpqlora skips no backward pass.
"""

import argparse
import os
import random
import statistics
import tempfile
from contextlib import redirect_stdout
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

from scripts.benchmarks.bench_dpo import WORDS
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

Prompts = list[dict[str, str]]
LR = 1e-6
CASES: dict[str, dict[str, Any]] = {
    "ours-default": {},
    "peer-default": {},
    "peer-keep": {"activation_checkpointing": False},
}
lengths: set[int] = set()  # of the answers in this process


def by_place(completion_ids: list[list[int]], **_: Any) -> list[float]:
    lengths.update(map(len, completion_ids))
    return [float(place % 2) for place in range(len(completion_ids))]


def train_ours(name: str, rows: Prompts, arguments: argparse.Namespace, folder: Path) -> None:
    with patch("fsdpqlora.training.setup.stop_tokens", lambda *_: []):
        train_in_this_process(
            rows,
            folder,
            rewards=[by_place],
            model_name=arguments.model_name,
            prompt_format="raw",
            check_divergence=False,  # it samples before the first step and after the last, which are not timed
            rows_per_step=arguments.prompts_per_step,
            num_generations=arguments.num_generations,
            max_new_tokens=arguments.answer_tokens,
            lr=LR,
            **CASES[name],
        )


def train_peer(name: str, rows: Prompts, arguments: argparse.Namespace, folder: Path) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    settings = GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=arguments.prompts_per_step * arguments.num_generations,
        num_generations=arguments.num_generations,
        max_completion_length=arguments.answer_tokens,
        generation_kwargs={"min_new_tokens": arguments.answer_tokens},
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
    base = peer_model(arguments.model_name)
    trainer = GRPOTrainer(base, by_place, args=settings, train_dataset=Dataset.from_list(rows), peft_config=lora)
    with_fp32_adapters(trainer).train()


def measure(name: str, rows: Prompts, arguments: argparse.Namespace) -> tuple[float, float]:
    """Returns the steps a minute, from the median step, and the peak in GiB."""
    side = name.partition("-")[0]
    import_libraries(Case(side, None))

    ends = time_optimizer_steps()
    train = train_ours if side == "ours" else train_peer
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        train(name, rows, arguments, Path(folder))
    assert lengths == {arguments.answer_tokens}, lengths
    steps = pairwise(ends[-1 - arguments.steps :])  # a GPU's dry run takes optimizer steps too
    return 60 / statistics.median(end - start for start, end in steps), peak_gib()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt_tokens", type=int, default=64)
    parser.add_argument("--answer_tokens", type=int, default=64)
    parser.add_argument("--prompts_per_step", type=int, default=4)
    parser.add_argument("--num_generations", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3, help="the timed steps")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    arguments = parser.parse_args()
    chance = random.Random(0)
    texts = (
        chance.choices(WORDS, k=arguments.prompt_tokens)
        for _ in range((1 + arguments.steps) * arguments.prompts_per_step)
    )
    rows = [{"prompt": "".join(f" {word}" for word in words)} for words in texts]
    compare_speeds(arguments.cases, partial(measure, rows=rows, arguments=arguments), "steps/min")


if __name__ == "__main__":
    main()
