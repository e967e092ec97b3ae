"""A short timed run on a Llama of random weights, once with each set of kernels. Needs no network."""

import argparse
import json
import tempfile
from pathlib import Path

from random_model import write_random_llama

import fsdpqlora


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=1024, help="per rank and step")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--kernels", nargs="+", default=["triton", "torch"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_random_llama(Path(scratch), arguments.layers, arguments.width)
        for kernels in arguments.kernels:
            folder = Path(scratch, kernels)
            config = fsdpqlora.Config(
                model_name=scratch,
                dataset="dummy",
                context_length=arguments.tokens,
                max_steps=arguments.steps,
                logging_steps=arguments.steps,
                lora_rank=16,
                kernels=kernels,
                output_dir=str(folder),
            )
            run = fsdpqlora.train(config)
            last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
            print(
                f"RESULT {kernels} kernels, {run['world_size']} x {run['device_name']}, {run['precision']}, "
                f"{arguments.layers} layers of width {arguments.width}, {arguments.tokens} tokens a rank: "
                f"{run['tokens_per_second']:,.0f} tokens/s, peak {last['peak_memory_gib']:.2f} GiB, "
                f"loaded in {run['load_seconds']:.1f} s, last loss {last['loss']:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
