"""Trains a Llama of random weights as a user would: through train.py, with only a model and data named.

Exits 1 unless the loss falls and, on a GPU, the Triton kernels ran.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from scripts.support.random_model import write_random_llama

ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        write_random_llama(model, arguments.layers, arguments.width)
        flags = [f"--model_name={model}", f"--dataset={ROOT / 'examples/calendar_train.jsonl'}"]
        environment = os.environ | {"FSDPQLORA_OUTPUT": f"{scratch}/output"}
        if status := subprocess.run([sys.executable, str(ROOT / "train.py"), *flags], env=environment).returncode:
            sys.exit(f"The run exited with status {status}.")
        (folder,) = Path(scratch, "output").iterdir()
        record = json.loads((folder / "run.json").read_text())
        losses = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    first = mean(losses[:5])
    last = mean(losses[-5:])
    print(
        f"RESULT with no flags on {record['world_size']} x {record['device_name']}: {record['kernels']} kernels, "
        f"{record['precision']}, {record['plan']['sharding_strategy']}, loss {first:.2f} to {last:.2f}"
    )
    if not last < 0.9 * first:
        sys.exit("The loss did not fall.")
    if record["device"] != "cpu" and record["kernels"] != "triton":
        sys.exit("The run fell back on the PyTorch kernels.")


if __name__ == "__main__":
    main()
