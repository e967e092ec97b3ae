"""Shows how the data's time and memory grow with its rows: reading, tokenizing, packing and one epoch of batches.

Each case is a process of its own, with an empty cache. The time leaves out imports. Memory is the peak resident size.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

WORDS = "the a of how many each apples trains costs twice half left more than sold buys 3 12 40 250 dollars hours"


def write_rows(path: Path, count: int) -> None:
    chance = random.Random(0)
    words = WORDS.split()
    with path.open("w") as file:
        for _ in range(count):
            prompt, completion = (" ".join(chance.choices(words, k=chance.randint(4, 30))) for _ in range(2))
            print(json.dumps({"prompt": f"{prompt}?", "completion": f" {completion}."}), file=file)


def measure(model: str, path: Path, streaming: bool, cache: str) -> tuple[float, float]:
    from transformers import AutoTokenizer

    from fsdpqlora.config.sections import DataConfig
    from fsdpqlora.data.dataset import open_data
    from fsdpqlora.data.encode import Encoder
    from fsdpqlora.data.loader import Loader

    tokenizer = AutoTokenizer.from_pretrained(model)
    os.environ["XDG_CACHE_HOME"] = cache
    encoder = Encoder(DataConfig(dataset=str(path), packing=True, streaming=streaming), tokenizer, 2048, len(tokenizer))
    started = time.perf_counter()
    loader = Loader(open_data(encoder, count_stream=False).training, 2, 4, 2)
    for _ in map(loader.split_step, loader.epoch()):
        pass
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    print(f"{'':<10}{'rows':>12}{'seconds':>10}{'peak MiB':>10}")
    for streaming in (False, True):
        for count in arguments.rows:
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
            ):
                path = Path(folder, "rows.jsonl")
                write_rows(path, count)
                seconds, peak = pool.submit(measure, arguments.model_name, path, streaming, folder).result()
            print(f"{'streamed' if streaming else 'cached':<10}{count:>12,}{seconds:>10.1f}{peak:>10.0f}", flush=True)


if __name__ == "__main__":
    main()
