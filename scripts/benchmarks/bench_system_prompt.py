"""Trains on examples with a long common prefix, with and without sharing it, and compares speeds and gradients.

Exits 1 if sharing is less than twice as fast, or if the two runs' gradients differ by more than 1e-4.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import fsdpqlora
from fsdpqlora.planning.workload import CommonPrefix

# After SGD from B = 0, the adapters' Bs are the sum of the gradients, times the learning rate.
FLAGS: dict[str, Any] = {
    "optimizer": "sgd",
    "lr": 0.01,
    "lr_scheduler": "constant",
    "check_divergence": False,
    "world_size": 1,
}


def write_examples(path: Path, count: int, shared: int, own: int) -> None:
    chance = random.Random(0)
    prefix, *tails = (chance.choices(range(100, 20_000), k=length) for length in [shared, *[own] * count])
    rows = ({"input_ids": prefix + tail, "labels": [-100] * shared + tail} for tail in tails)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(folder: Path, shares: bool, **flags: Any) -> tuple[float, torch.Tensor]:
    """Returns the median seconds of a step after the first, and the trained Bs."""
    with nullcontext() if shares else patch.object(CommonPrefix, "of", lambda sampler: None):
        fsdpqlora.train(fsdpqlora.Config(output_dir=str(folder), **FLAGS | flags))
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    adapter = load_file(folder / "adapter_model.safetensors")
    seconds = statistics.median(step["tokens"] / step["tokens_per_second"] for step in steps[1:])
    return seconds, torch.cat([adapter[name].flatten() for name in sorted(adapter) if "lora_B" in name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--shared", type=int, default=500)
    parser.add_argument("--own", type=int, default=200)
    parser.add_argument("--rows_per_step", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)  # so that `train` runs in this process
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "rows.jsonl")
        write_examples(data, arguments.steps * arguments.rows_per_step, arguments.shared, arguments.own)
        flags = {"model_name": arguments.model_name, "dataset": str(data), "rows_per_step": arguments.rows_per_step}
        (slow, expected), (fast, actual) = (train(Path(scratch, str(each)), each, **flags) for each in (False, True))
    error = float((actual - expected).norm() / expected.norm())
    print(f"RESULT a step takes {slow:.1f} s alone and {fast:.1f} s shared: {slow / fast:.2f} times as fast")
    print(f"RESULT the gradients differ by {error:.1e} of their norm")
    sys.exit(not (slow / fast >= 2 and 0 < error <= 1e-4))


if __name__ == "__main__":
    main()
