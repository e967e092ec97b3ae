"""Times our generator beside PEFT + bitsandbytes on the same prompts, and compares the answers.

The peer answers in batches of each given size, with the prompts in their order and sorted by length, and its best time
counts. Neither clock includes loading the model.
"""

import argparse
import time
from itertools import product
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from fsdpqlora.config.flags import GENERATION_BATCH_SIZE
from fsdpqlora.evaluation.table_prompts import read_prompt_rows
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.request import Request
from fsdpqlora.launcher.generation import RankFlags, open_scheduler
from scripts.benchmarks.bench_peer import peer_model

Tokens = list[int]


def answer_by_us(run: TrainedRun, prompts: list[Tokens], max_new_tokens: int) -> tuple[float, list[Tokens], Tokens]:
    """Returns the seconds, the answers and the end tokens."""
    flags = RankFlags("auto", 1, "auto", None, None, GENERATION_BATCH_SIZE)
    with open_scheduler(run, flags, max(map(len, prompts)) + max_new_tokens) as scheduler:
        started = time.perf_counter()
        completions = dict(scheduler.complete(Request(prompt, max_new_tokens) for prompt in prompts))
        seconds = time.perf_counter() - started
    return seconds, [completions[index].tokens for index in range(len(prompts))], scheduler.ends


def answer_by_peft(model: Any, prompts: list[Tokens], max_new_tokens: int, ends: Tokens) -> list[Tokens]:
    longest = max(map(len, prompts))
    ids = torch.tensor([[ends[0]] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    options = {"max_new_tokens": max_new_tokens, "do_sample": False, "eos_token_id": ends, "pad_token_id": ends[0]}
    rows = model.generate(input_ids=ids, attention_mask=mask, **options)[:, longest:].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a QLoRA run's folder")
    parser.add_argument("dataset")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--batch_sizes", type=int, nargs="*", default=[32, 64, 100, 200], help="the peer's")
    parser.add_argument("--orders", nargs="+", default=["given", "sorted"], choices=["given", "sorted"])
    arguments = parser.parse_args()
    run = TrainedRun.open(str(arguments.run), None, False)
    rows = read_prompt_rows(run, arguments.dataset, {"eval_samples": arguments.prompts}, None)
    prompts = [row.prompt for row in rows if row.prompt]
    ours, answers, ends = answer_by_us(run, prompts, arguments.max_new_tokens)
    lengths = sorted(map(len, answers))
    print(
        f"RESULT ours: {ours:.1f} s for {len(prompts)} prompts of {sum(map(len, prompts)):,} tokens, and answers of "
        f"{lengths[0]} to {lengths[-1]} tokens (median {lengths[len(lengths) // 2]}, in all {sum(lengths):,})",
        flush=True,
    )
    model = PeftModel.from_pretrained(peer_model(run.record.base_model), arguments.run).eval()
    times = []
    for size, name in product(arguments.batch_sizes, arguments.orders):
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]) if name == "sorted" else index)
        same = 0
        started = time.perf_counter()
        for batch in (order[first : first + size] for first in range(0, len(order), size)):
            theirs = answer_by_peft(model, [prompts[index] for index in batch], arguments.max_new_tokens, ends)
            same += sum(answers[index] == answer for index, answer in zip(batch, theirs, strict=True))
        times.append(time.perf_counter() - started)
        print(f"RESULT PEFT in batches of {size}, {name}: {times[-1]:.1f} s, {same} answers the same", flush=True)
    if times:
        print(f"RESULT {min(times) / ours:.2f} times as fast as PEFT at its best")


if __name__ == "__main__":
    main()
