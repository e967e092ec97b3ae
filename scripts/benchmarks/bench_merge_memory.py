"""Measures the peak resident size of `fsdpqlora merge`, for a QLoRA run on a random bf16 Llama at several depths."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from scripts.support.random_model import write_random_model
from scripts.support.resident_memory import TRAIN, resident_peaks

FLAGS = "--device cpu --dataset dummy --context_length 2 --max_steps 1 --batch_size 1 --precision bf16"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 4])
    arguments = parser.parse_args()
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as scratch:
            write_random_model(Path(scratch), arguments.shape, layers)
            run = f"{scratch}/run"
            resident_peaks([sys.executable, str(TRAIN), "--model_name", scratch, "--output_dir", run, *FLAGS.split()])
            started = time.monotonic()
            merge = ["merge", run, "--output_dir", f"{scratch}/merged", "--device", "cpu"]
            peak = resident_peaks([sys.executable, "-m", "fsdpqlora", *merge]).total
        print(
            f"{layers} layers: peak resident {peak / 2**30:.2f} GiB, in {time.monotonic() - started:.0f} s", flush=True
        )


if __name__ == "__main__":
    main()
