"""Measures how a run's resident memory grows with the model, against the 4-bit bytes that were added.

Trains one step on a random bf16 Llama at two depths, and samples the summed resident size of the launcher and all
ranks from start to end. Exits 1 if it grows by more than 1.5 times the added bytes.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from scripts.support.random_model import write_random_llama
from scripts.support.resident_memory import TRAIN, resident_peaks

FLAGS = "--device cpu --world_size 2 --dataset dummy --context_length 16 --max_steps 1 --lora_rank 8"
FLAGS += " --batch_size 1 --sharding_strategy full_shard"
LIMIT = 1.5
MIB = 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to train.py.")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, nargs=2, default=[2, 26])
    arguments, extra = parser.parse_known_args()
    sizes = []
    peaks = []
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as scratch:
            sizes.append(write_random_llama(Path(scratch), layers, arguments.width) // 2)
            places = ["--model_name", scratch, "--output_dir", f"{scratch}/run"]
            peaks.append(resident_peaks([sys.executable, str(TRAIN), *places, *FLAGS.split(), *extra]).total)
        print(f"{layers} layers: {sizes[-1] / MIB:,.0f} MiB in 4 bits, peak resident {peaks[-1] / MIB:,.0f} MiB")
    ratio = (peaks[1] - peaks[0]) / (sizes[1] - sizes[0])
    print(f"Resident memory grew by {ratio:.2f} times the added 4-bit bytes (limit {LIMIT})")
    sys.exit(ratio > LIMIT)


if __name__ == "__main__":
    main()
