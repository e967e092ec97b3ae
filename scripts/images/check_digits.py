"""Teaches SmolVLM-256M in 4 bits to read handwritten digits, and checks that it answers from the picture.

    python -m scripts.images.check_digits FOLDER [--gguf q8_0]

Exits 1 unless over 40% of the held-out digits are right, and under 25% with their pictures swapped. With --gguf, a real
llama-server must reach the same, as in `scripts.checks.check_gguf`.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.checks.check_gguf import fsdpqlora, llama_server, printed_command
from scripts.images.digits import IMAGE_TOKENS, MODEL, write_digits

TRAINING = ["--max_image_tokens", IMAGE_TOKENS, "--max_steps", 40, "--rows_per_step", 8, "--lr", 5e-4]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the pictures and the run")
    parser.add_argument("--gguf", help="also serve the merged model as a GGUF file of this type")
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    write_digits(folder)
    run = folder / "run"
    fsdpqlora("train", "--model_name", MODEL, "--dataset", folder / "train.csv", "--output_dir", run, *TRAINING)

    def reads_the_pictures(name: str, *flags: Any) -> bool:
        def score(table: str) -> float:
            files = ["--dataset", folder / f"{table}.csv", "--output_dir", tempfile.mkdtemp(prefix=table, dir=folder)]
            return json.loads(fsdpqlora("eval", *flags, *files, "--json"))["exact_match"]

        right, swapped = score("test"), score("swapped")
        print(f"RESULT {name}: {right:.1%} of the held-out digits, and {swapped:.1%} with the pictures swapped")
        return right > 0.4 and swapped < 0.25

    passed = reads_the_pictures("eval", run)
    if arguments.gguf:
        printed = fsdpqlora("merge", run, "--gguf", arguments.gguf, "--overwrite")
        with llama_server(printed_command(printed, "llama-server")) as address:
            passed &= reads_the_pictures("llama-server", "--endpoint", address)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
